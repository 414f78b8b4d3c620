"""Reads any table of transactions into a `Stream`, in memory that hardly grows with the table."""

import csv
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import SecretStr

from fraudstream_core.mapping.layouts import declared_absent
from fraudstream_core.mapping.source import Source
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.masking import masked
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files import ids
from fraudstream_producer.files.attributes import drop_attributes
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.formats import open_source, table_source
from fraudstream_producer.files.rows import RowReader
from fraudstream_producer.files.spool import Spool, in_time_order
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import times_ms, with_column
from fraudstream_schemas.errors import BadFile


def read_file(
    path: Path, now_ms: int, use_labels: bool = True, config: FileFormat | None = None, tokens: CardTokens | None = None
) -> Stream:
    """Reads and checks every row before it returns, so that a command never stops halfway through a file.

    Card numbers become `tokens`, or without them tokens that hold for this process alone.
    """
    config = config or FileFormat()
    try:
        with _masked_errors():
            return _read(open_source(path, config), now_ms, use_labels, config, tokens)
    except UnicodeError as error:
        raise BadFile(
            f"{path.name} is neither a table in {config.encoding} nor Parquet or a workbook. "
            "If it is text, name its encoding, such as --encoding cp1252 or --encoding utf-16."
        ) from error
    except (OSError, pa.ArrowException, csv.Error) as error:
        raise BadFile(masked(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}")) from None


def read_table(
    name: str,
    table: pa.Table,
    now_ms: int,
    use_labels: bool = True,
    config: FileFormat | None = None,
    tokens: CardTokens | None = None,
) -> Stream:
    with _masked_errors():
        source = table_source(name, table.schema, table.to_batches)
        return _read(source, now_ms, use_labels, config or FileFormat(), tokens)


@contextmanager
def _masked_errors() -> Iterator[None]:
    """Masks card numbers in errors, since a row of data may have been quoted as the header."""
    try:
        yield
    except BadFile as error:
        raise BadFile(masked(str(error))) from None


@cache
def _temporary_tokens() -> CardTokens:
    return CardTokens(CardPolicy(key=SecretStr(secrets.token_hex(32))), Path())


def _read(source: Source, now_ms: int, use_labels: bool, config: FileFormat, tokens: CardTokens | None) -> Stream:
    reader, spool = RowReader(source, config, now_ms, use_labels), Spool()
    needs_ids = "transaction_id" not in reader.layout.fields
    time_parts, content_parts, labelled = [np.empty(0, np.int64)], [np.empty(0, np.int64)], False
    for rows in map((tokens or _temporary_tokens()).tokenise, reader.batches()):
        spool.add(rows)
        time_parts.append(times_ms(rows).copy())
        labelled |= rows["is_fraud"].null_count < len(rows)
        if needs_ids:
            content_parts.append(ids.content_hashes(rows))
    times = np.concatenate(time_parts)
    if not len(times) and not reader.skipped.count:
        raise BadFile(f"{source.name} has no rows")
    in_file_order = ids.with_ids(spool.batches, np.concatenate(content_parts)) if needs_ids else spool.batches
    del time_parts, content_parts
    ordered, times = in_time_order(in_file_order, times, spool.size)
    # Arrow keeps what it has freed, and what comes next mostly allocates through NumPy.
    pa.default_memory_pool().release_unused()
    leaking = {
        "attributes": [column.name for column in reader.attributes if column.number_leakage.leaks()],
        "texts": [column.name for column in reader.attributes if column.text_leakage.leaks()],
    }
    leaking["texts"] += leaking["attributes"]
    unused = [field for field, column in reader.choices.items() if not column.is_used]

    def batches() -> Iterator[pa.RecordBatch]:
        for rows in ordered():
            for name, unwanted in leaking.items():
                rows = drop_attributes(rows, name, unwanted)
            for field in unused:
                rows = with_column(rows, field, pa.nulls(len(rows), pa.string()))
            yield rows

    reasons = [(column, column.why_left_out()) for column in reader.attributes]
    used = {column.index for column, why in reasons if not why}
    left_out = reader.layout.left_out | {each.name: why for each, why in reasons if why and each.index not in used}
    return Stream(
        source.name,
        times,
        batches,
        labelled,
        {masked(name): why for name, why in left_out.items()},
        reader.skipped,
        list(map(masked, reader.notes())),
        masked(reader.why_unlabelled()),
        declared_absent(config.columns, config.ignore),
        frozenset(reader.layout.fields).difference(unused),
        reader.layout.sources(source.headers),
        config.time_zone,
    )
