"""A file as a header and blocks of cells, before anything is known of their meaning."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from fraudstream_core.pan.masking import masked
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadFile

MAX_LINE_LENGTH = 4 * 2**20
_PYTHON_ROWS = 16_384

Item = TypeVar("Item")


class Block(NamedTuple):
    """`rows` numbers them as an editor or a spreadsheet does. `torn` says why others could not be split."""

    columns: list[pa.Array]
    rows: Array
    torn: Sequence[tuple[int, str]] = ()


_NAMED_ROWS = 5


@dataclass(frozen=True)
class Source:
    """`blocks` starts from the top each time that it is called."""

    name: str
    headers: list[str]
    blocks: Callable[[], Iterator[Block]]
    # Between semicolons or tabs, 1.234 may be a thousand and more.
    point_is_usual: bool = True
    notes: Sequence[str] = ()


def lines_of(file: str, text: io.TextIOWrapper) -> Iterator[str]:
    """Never holds more of a line than the limit."""
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise BadFile(f"{file}, line {number:,}: it is longer than the limit of {MAX_LINE_LENGTH:,} characters")
        yield line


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


@dataclass
class SetAside:
    """How many rows of a file are not in its stream, and why for the first few."""

    count: int = 0
    reasons: list[str] = field(default_factory=list)

    def add(self, count: int, reasons: Iterable[str]) -> None:
        self.count += count
        self.reasons += islice(map(masked, reasons), _NAMED_ROWS - len(self.reasons))
