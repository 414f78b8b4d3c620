"""Detects a file's format from its first bytes and opens it as a `Source`. A new file format is added here."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.source import Block, Source
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.delimited import delimited_source
from fraudstream_producer.files.json_records import json_source
from fraudstream_producer.stream import BATCH_ROWS
from fraudstream_schemas.columns import slices
from fraudstream_schemas.errors import BadFile

_GZIP, PARQUET_MAGIC, _WORKBOOKS = b"\x1f\x8b", b"PAR1", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_HEAD_CHARACTERS = 2**17


def open_source(path: Path, config: FileFormat) -> Source:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise BadFile(f"{path} is a pipe or a device; give one saved file")
    if path.is_dir() or (magic := magic_bytes(path)) == PARQUET_MAGIC:
        from fraudstream_producer.files.parquet import folder_source, parquet_source

        return folder_source(path, config) if path.is_dir() else parquet_source(path)
    if magic in _WORKBOOKS:
        from fraudstream_producer.files.workbooks import workbook_source

        return workbook_source(path, config)
    open_bytes = partial(pa.input_stream, path, compression="gzip" if magic.startswith(_GZIP) else None)

    def open_text() -> io.TextIOWrapper:
        encoding = "utf-8-sig" if config.encoding == "utf-8" else config.encoding
        return io.TextIOWrapper(open_bytes(), encoding, newline="")

    with open_text() as text:
        head = text.read(_HEAD_CHARACTERS)
    if not head.strip():
        raise BadFile(f"{path.name} is empty")
    if "\0" in head[:4]:
        raise UnicodeError("not text")
    # The second line counts too, so that a stray first line is named as such.
    if re.match(r'\s*(\[\s*)?(\{|\[\s*\[)|[^\n]*\n\{"[^"]+":', head):
        return json_source(path.name, open_text, head.lstrip().startswith("["), config)
    if len(head) == _HEAD_CHARACTERS:
        head = head[: max(head.rfind("\n"), head.rfind("\r")) + 1]
        if not head:
            raise BadFile(f"{path.name}, line 1: it is longer than a header's limit of {_HEAD_CHARACTERS:,} characters")
    return delimited_source(path.name, head, open_bytes, open_text, config)


def magic_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def table_source(name: str, schema: pa.Schema, batches: Callable[[], Iterable[pa.RecordBatch]]) -> Source:
    """Returns Arrow batches as a table, in which a struct or a map becomes a column for each name in it."""
    keys: dict[str, dict[str, None]] = {field.name: {} for field in schema if pa.types.is_map(field.type)}
    for batch in batches() if keys else ():
        for column, names in keys.items():
            names.update(dict.fromkeys(batch[column].keys.unique().to_pylist()))

    def flat(header: str, column: pa.Array) -> Iterator[tuple[str, pa.Array]]:
        if pa.types.is_struct(column.type):
            for field, child in zip(column.type, column.flatten(), strict=True):
                yield from flat(f"{header}.{field.name}", child)
        elif header in keys:
            for entry in keys[header]:
                yield f"{header}.{entry}", pc.map_lookup(column, pa.scalar(entry, column.type.key_type), "last")
        else:
            yield header, column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

    def blocks() -> Iterator[Block]:
        first = 1
        for batch in (piece for whole in batches() for piece in slices(whole, BATCH_ROWS)):
            columns = [leaf for pair in zip(schema.names, batch.columns, strict=True) for _, leaf in flat(*pair)]
            yield Block(columns, np.arange(first, first + len(batch)))
            first += len(batch)

    return Source(name, [path for field in schema for path, _ in flat(field.name, pa.nulls(0, field.type))], blocks)
