"""A table as headers and blocks of raw cells, whatever the format of its file."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadFile

MAX_LINE_LENGTH = 4 * 2**20
_PYTHON_ROWS = 16_384

Item = TypeVar("Item")


class Block(NamedTuple):
    """Some rows of a table. `rows` numbers them as an editor does, and `malformed` has those that gave no cells."""

    columns: list[pa.Array]
    rows: Array
    malformed: Sequence[tuple[int, str]] = ()


@dataclass(frozen=True)
class Source:
    """A table that can be read many times: `blocks` starts from the top at each call."""

    name: str
    headers: list[str]
    blocks: Callable[[], Iterator[Block]]
    # Between semicolons or tabs, 1.234 may be a thousand and more.
    point_is_usual: bool = True
    notes: Sequence[str] = ()


# The parsers settle an ambiguity in a file by looking at its other rows. A record on a topic has none.
NO_FILE, NO_BLOCK = Source("the record", [], lambda: iter(())), Block([], np.empty(0, np.int64))


def bounded_lines(file: str, text: io.TextIOWrapper) -> Iterator[str]:
    """Yields the lines, and raises at one that is too long without reading all of it."""
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
        if len(line) > MAX_LINE_LENGTH:
            raise BadFile(f"{file}, line {number:,}: it is longer than the limit of {MAX_LINE_LENGTH:,} characters")
        yield line


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _PYTHON_ROWS)):
        yield chunk


def to_column(values: Sequence[Any]) -> pa.Array:
    """Makes a column of Python values: in their own type if they share one, and else as text."""
    kinds = set(map(type, values)) - {type(None)}
    if kinds in ({str}, {int}, {float}, {bool}, {int, float}):
        try:
            return pa.array(values)
        except (OverflowError, pa.ArrowInvalid):
            pass  # A whole number too long for 64 bits, or for a float.
    return pa.array([None if value is None else format_value(value) for value in values], pa.string())


def format_value(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) <= 2**53:
        return str(int(value))
    # A fourth decimal keeps 1.234 from looking like a thousand and more.
    return f"{value}0" if str(value)[-4:-3] == "." else str(value)
