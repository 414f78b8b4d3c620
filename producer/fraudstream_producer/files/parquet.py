"""Reads a Parquet file, or a folder of them as Spark, DuckDB and pandas write one."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import known_keys, name_key, repeats_date
from fraudstream_core.mapping.source import Block, Source
from fraudstream_producer.files.formats import PARQUET_MAGIC, magic_bytes, table_source
from fraudstream_producer.stream import BATCH_ROWS
from fraudstream_schemas.errors import BadFile

_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parquet_source(path: Path) -> Source:
    def batches() -> Iterator[pa.RecordBatch]:
        # Buffered so that a row group of any size is read a piece at a time.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**18, pre_buffer=False) as file:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)

    return table_source(path.name, pyarrow.parquet.read_schema(path), batches)


def folder_source(folder: Path, config: FieldMapping) -> Source:
    """Joins the files as one table, in path order. A folder named `card=7` gives its files that column."""
    if (folder / "_delta_log").exists():
        raise BadFile(f"{folder} is a Delta table, whose files include deleted rows. Export it as plain Parquet.")
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file() and path.stat().st_size)
    parts = {path: _part(folder, path) for path in paths if not any(name[0] in "._" for name in path.parts)}
    if not parts:
        raise BadFile(f"{folder} is a folder with no Parquet files")
    headers = list(dict.fromkeys(name for part in parts.values() for name in part.headers))
    known = known_keys(config.columns)
    for path, part in parts.items():
        if lacking := [name for name in headers if name not in part.headers and name_key(name) in known]:
            raise BadFile(f"{folder / path} lacks the column {lacking[0]!r}, which other files of the folder have")

    def blocks() -> Iterator[Block]:
        above = 0
        for part in parts.values():
            start = above
            for block in part.blocks():
                columns, absent = dict(zip(part.headers, block.columns, strict=True)), pa.nulls(len(block.rows))
                yield Block([columns.get(name, absent) for name in headers], block.rows + start)
                above += len(block.rows)

    return Source(folder.resolve().name, headers, blocks)


def _part(folder: Path, path: Path) -> Source:
    if magic_bytes(folder / path) != PARQUET_MAGIC:
        raise BadFile(f"{folder} is a folder, and {path} in it is not Parquet. Give one file, or Parquet files alone.")
    source, pairs = parquet_source(folder / path), (name.split("=", 1) for name in path.parts[:-1] if "=" in name)
    partitions = {
        name: pa.scalar(None if value == _NO_PARTITION else unquote(value), pa.string())
        for name, value in pairs
        if name not in source.headers and not repeats_date(name, source.headers)
    }

    def blocks() -> Iterator[Block]:
        for block in source.blocks():
            constants = (pa.repeat(value, len(block.rows)) for value in partitions.values())
            yield Block([*block.columns, *constants], block.rows)

    return replace(source, headers=[*source.headers, *partitions], blocks=blocks)
