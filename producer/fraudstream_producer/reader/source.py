"""A file as a header and blocks of cells, before anything is known of their meaning."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from fraudstream_producer.layouts import key
from fraudstream_schemas.columns import Array

HEADER_SEARCH_ROWS = 50
_PYTHON_ROWS = 16_384

Item = TypeVar("Item")


class Block(NamedTuple):
    """`rows` numbers them as an editor or a spreadsheet does. `torn` says why others could not be split."""

    columns: list[pa.Array]
    rows: Array
    torn: Sequence[tuple[int, str]] = ()


@dataclass(frozen=True)
class Source:
    """`blocks` starts from the top each time that it is called."""

    name: str
    headers: list[str]
    blocks: Callable[[], Iterator[Block]]
    # Between semicolons or tabs, 1.234 may be a thousand and more.
    point_is_usual: bool = True


def find_header(rows: Sequence[Sequence[Any]], known: set[str]) -> tuple[tuple[int, int], int]:
    """The merit and the place of the row that is most like a header: by known names, and then by width."""
    names = [{key(cell) for cell in row if isinstance(cell, str)} - {""} for row in rows] or [set()]
    widest = max(map(len, names))
    # A line of an export's details, such as "Date: 1 May", can hold a known name too.
    merits = [(len(row & known) if 2 * len(row) > widest else 0, min(len(row), 3)) for row in names]
    return max(merits), merits.index(max(merits))


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _PYTHON_ROWS)):
        yield chunk


def column_of(values: Sequence[Any]) -> pa.Array:
    """Python's values in their own type if they share one, and else as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {int}, {float}, {bool}, {int, float}):
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass  # A whole number too long for 64 bits, or for a float.
    return pa.array([None if value is None else spell(value) for value in values], pa.string())


def spell(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    # A fourth decimal keeps 1.234 from looking like a thousand and more.
    return f"{value}0" if str(value)[-4:-3] == "." else str(value)
