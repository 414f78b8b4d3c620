"""JSON Lines, or one JSON array. A nested value gets a column named by its path, such as `attributes.V1`."""

import io
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from fraudstream_producer.reader.source import Block, Source, chunks, column_of, lines_of
from fraudstream_schemas.errors import BadFile

# The parser's own limit.
_TOO_DEEP = "is nested deeper than the limit of 200 levels"


def json_source(name: str, open_text: Callable[[], io.TextIOWrapper], is_array: bool) -> Source:
    def values() -> Iterator[tuple[int, Any]]:
        with open_text() as text:
            if not is_array:
                yield from (
                    (row, _parse(line)) for row, line in enumerate(lines_of(name, text), 1) if not line.isspace()
                )
            elif isinstance(array := _parse(text.read()), ValueError):
                raise BadFile(f"{name} {_TOO_DEEP if _is_too_deep(array) else f'is not JSON: {array}'}")
            else:
                yield from enumerate(array, 1)

    def parts() -> Iterator[tuple[dict[int, Any], list[tuple[int, str]]]]:
        for chunk in chunks(values()):
            records = {row: value for row, value in chunk if isinstance(value, dict)}
            yield records, [(row, _fault(value)) for row, value in chunk if row not in records]

    # A record leaves out the fields that it lacks, so only the whole file tells its columns.
    headers = list(dict.fromkeys(path for records, _ in parts() for path, _ in _paths(list(records.values()))))
    if not headers:
        faults = (f"row {row:,}: {why}" for _, torn in parts() for row, why in torn)
        fault = next(faults, "")
        if _TOO_DEEP in fault:
            raise BadFile(f"{name}, {fault}")
        raise BadFile(f"{name} has no JSON record{'' if is_array else ' on a line of its own'}")

    def blocks() -> Iterator[Block]:
        for records, torn in parts():
            columns = {path: column_of(cells) for path, cells in _paths(list(records.values()))}
            absent = pa.nulls(len(records), pa.string())
            yield Block([columns.get(header, absent) for header in headers], np.array(list(records), int), torn)

    return Source(name, headers, blocks)


def _parse(text: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        return error


def _is_too_deep(value: Any) -> bool:
    return isinstance(value, ValueError) and "recursion limit" in str(value)


def _fault(value: Any) -> str:
    if _is_too_deep(value):
        return f"it {_TOO_DEEP}"
    cause = f" ({str(value).replace('line 1 ', '')})" if isinstance(value, ValueError) else ""
    return f"it is not a JSON object{cause}"


def _paths(records: list[dict[str, Any]], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name in dict.fromkeys(chain.from_iterable(records)):
        cells = [record.get(name) for record in records]
        if dict in set(map(type, cells)):
            yield from _paths([cell if isinstance(cell, dict) else {} for cell in cells], f"{prefix}{name}.")
            cells = [None if isinstance(cell, dict) else cell for cell in cells]
        if cells.count(None) < len(cells):
            yield prefix + name, cells
