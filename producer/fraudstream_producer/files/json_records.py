"""Reads JSON Lines, or one JSON array. A nested value gets a column named by its path, such as `attributes.V1`."""

import io
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.source import Block, Source, bounded_lines, chunks, to_column
from fraudstream_core.serde.flattening import BadRecord, Flattener
from fraudstream_schemas.errors import BadFile

# The parser's own limit.
_TOO_DEEP = "is nested deeper than the limit of 200 levels"


def json_source(name: str, open_text: Callable[[], io.TextIOWrapper], is_array: bool, config: FieldMapping) -> Source:
    flatten = Flattener(config.named_paths())

    def values() -> Iterator[tuple[int, Any]]:
        with open_text() as text:
            if not is_array:
                lines = enumerate(bounded_lines(name, text), 1)
                yield from ((row, _parse(line)) for row, line in lines if not line.isspace())
            elif isinstance(array := _parse(text.read()), ValueError):
                raise BadFile(f"{name} {_TOO_DEEP if _is_too_deep(array) else f'is not JSON: {array}'}")
            else:
                yield from enumerate(array, 1)

    def parts() -> Iterator[tuple[dict[int, Any], list[tuple[int, str]], int]]:
        """Yields the records by row, the malformed rows, and the count of deletes and tombstones."""
        for chunk in chunks((row, _flat(flatten, value)) for row, value in values()):
            records = {row: value for row, value in chunk if isinstance(value, dict)}
            malformed = [(row, _problem(value)) for row, value in chunk if row not in records and value is not None]
            yield records, malformed, len(chunk) - len(records) - len(malformed)

    # A record leaves out the fields that it lacks, so only the whole file tells its columns.
    paths, deletes, first_error = dict[str, None](), 0, ""
    for records, malformed, count in parts():
        paths |= dict.fromkeys(path for path, _ in _columns(list(records.values())))
        deletes += count
        first_error = first_error or next((f" In row {row:,}, {why}." for row, why in malformed), "")
    if not (headers := list(paths)):
        raise BadFile(f"{name} has no JSON record{'' if is_array else ' on a line of its own'}.{first_error}")

    def blocks() -> Iterator[Block]:
        for records, malformed, _ in parts():
            columns = {path: to_column(cells) for path, cells in _columns(list(records.values()))}
            absent = pa.nulls(len(records), pa.string())
            yield Block([columns.get(header, absent) for header in headers], np.array(list(records), int), malformed)

    return Source(name, headers, blocks, notes=[f"{name}: deletes passed over: {deletes:,}."] if deletes else [])


def _parse(text: str) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except ValueError as error:
        return error


def _flat(flatten: Flattener, value: Any) -> Any:
    try:
        return flatten(value) if isinstance(value, dict) else value
    except BadRecord as error:
        return error


def _is_too_deep(value: Any) -> bool:
    return isinstance(value, ValueError) and "recursion limit" in str(value)


def _problem(value: Any) -> str:
    if isinstance(value, BadRecord):
        return str(value)
    if _is_too_deep(value):
        return f"it {_TOO_DEEP}"
    cause = f" ({str(value).replace('line 1 ', '')})" if isinstance(value, ValueError) else ""
    return f"it is not a JSON object{cause}"


def _columns(records: list[dict[str, Any]]) -> Iterator[tuple[str, list[Any]]]:
    for path in dict.fromkeys(chain.from_iterable(records)):
        cells = [record.get(path) for record in records]
        if cells.count(None) < len(cells):
            yield path, cells
