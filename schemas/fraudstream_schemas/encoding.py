"""Columns into JSON events, and into the Arrow messages of the features topic."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_schemas.columns import ATTRIBUTES, TIME

# Under Kafka's default limit of a million bytes, with room for headers.
MAX_MESSAGE_BYTES = 900_000
# The version of the batches that we write, and its key in their schema's metadata. A batch with none is version 1.
BATCH_FORMAT, BATCH_FORMAT_KEY = 1, b"fraudstream.batch_format"

_ENCODER = msgspec.json.Encoder()


def events(kind: type[Any], batch: pa.RecordBatch, **given: Iterable[Any]) -> Iterator[Any]:
    """An event for each row, ready to encode: its times are already text."""
    fields = (given[name] if name in given else _values(batch[name]) for name in kind.__struct_fields__)
    return map(kind, *fields)


def encode(items: Iterable[Any]) -> list[bytes]:
    return list(map(_ENCODER.encode, items))


def record_keys(batch: pa.RecordBatch) -> list[str]:
    """The card, or for data without cards the transaction."""
    cards = batch["card_id"]
    return (pc.coalesce(cards, batch["transaction_id"]) if cards.null_count else cards).to_pylist()


def iso_times(times: pa.Array) -> pa.Array:
    text = times.view(pa.timestamp("ms")).cast(pa.string())
    return pc.binary_replace_slice(pc.binary_replace_slice(text, 10, 11, "T"), 23, 23, "Z")


def _values(column: pa.Array) -> Iterable[Any]:
    if column.null_count == len(column):
        return repeat(None, len(column))
    if column.type == TIME:
        return iso_times(column).to_pylist()
    if column.type == ATTRIBUTES:
        return [dict(entries) if entries else None for entries in column.to_pylist()]
    return column.to_pylist()


def to_arrow(batch: pa.RecordBatch, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def from_arrow(message: bytes) -> pa.RecordBatch:
    batch = pa.ipc.open_stream(message).read_next_batch()
    batch.validate()
    return batch


def arrow_messages(batch: pa.RecordBatch) -> Iterator[bytes]:
    """The batch in messages that Kafka accepts. An empty batch makes one message too."""
    pieces = -(-pa.ipc.get_record_batch_size(batch) // (MAX_MESSAGE_BYTES - 50_000))
    if pieces <= 1 or len(batch) <= 1:
        yield to_arrow(batch.replace_schema_metadata({BATCH_FORMAT_KEY: str(BATCH_FORMAT)}))
        return
    rows = max(1, len(batch) // (pieces + 1))
    for start in range(0, len(batch), rows):
        yield from arrow_messages(batch.slice(start, rows))
