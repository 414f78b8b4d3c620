"""Writes and reads batches as Arrow IPC streams, the form that they have on our internal topics."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import TRANSACTIONS, times_ms, with_new_fields
from fraudstream_schemas.errors import require_format
from fraudstream_schemas.limits import LAST_TIME_MS

# Under Kafka's default limit of a million bytes, with room for headers.
MAX_MESSAGE_BYTES = 900_000
# The version of the batches that we write, and its key in their schema's metadata. A batch with none is version 1.
BATCH_FORMAT, BATCH_FORMAT_KEY = 2, b"fraudstream.batch_format"
_REQUIRED = ("transaction_id", "event_time", "amount")
# The transaction's fields with which a batch of each format begins. A new field needs a new format.
FIELDS_BY_FORMAT: dict[int, tuple[str, ...]] = {
    1: (
        *_REQUIRED,
        *("card_id", "merchant_id", "category", "channel", "country", "currency", "device_id"),
        *("lat", "lon", "attributes"),
    ),
}
FIELDS_BY_FORMAT[2] = (*FIELDS_BY_FORMAT[1], "kind", "outcome", "original_id", "bin", "texts")


class InvalidBatch(Exception):
    """The message is not a batch of transactions."""


def read_batch(value: bytes | None) -> pa.RecordBatch:
    """Decodes and fully validates a message of `arrow_messages`. Fields newer than its format are added as nulls.

    A batch of a later release raises `NewerFormat`, which stops its reader at the last commit, so that it is not lost.
    """
    try:
        stream = pa.ipc.open_stream(value or b"")
        version = int((stream.schema.metadata or {}).get(BATCH_FORMAT_KEY, 1))
        require_format("A batch of features", version, BATCH_FORMAT)
        batch = stream.read_next_batch().replace_schema_metadata()
        batch.validate(full=True)
        batch = with_new_fields(batch, FIELDS_BY_FORMAT.get(version, TRANSACTIONS.names))
        names = batch.schema.names
    except (ValueError, OSError, StopIteration, pa.ArrowException) as error:
        raise InvalidBatch(f"not an Arrow batch: {error}") from error
    if len(set(names)) < len(names) or list(batch.schema)[: len(TRANSACTIONS)] != list(TRANSACTIONS):
        raise InvalidBatch("its columns are not those of transactions")
    if any(batch[name].null_count for name in _REQUIRED):
        raise InvalidBatch(f"a row lacks one of {', '.join(_REQUIRED)}")
    if np.any((times_ms(batch) < 0) | (times_ms(batch) > LAST_TIME_MS)):
        raise InvalidBatch("a row has an impossible event_time")
    return batch


def to_arrow(batch: pa.RecordBatch, compression: str | None = None) -> bytes:
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def from_arrow(message: bytes) -> pa.RecordBatch:
    """Decodes any batch that `to_arrow` wrote, with only a quick check of its structure."""
    batch = pa.ipc.open_stream(message).read_next_batch()
    batch.validate()
    return batch


def arrow_messages(batch: pa.RecordBatch) -> Iterator[bytes]:
    """Encodes the batch, stamped with its format, in messages that Kafka accepts. An empty batch makes one too."""
    pieces = -(-pa.ipc.get_record_batch_size(batch) // (MAX_MESSAGE_BYTES - 50_000))
    if pieces <= 1 or len(batch) <= 1:
        yield to_arrow(batch.replace_schema_metadata({BATCH_FORMAT_KEY: str(BATCH_FORMAT)}))
        return
    rows = max(1, len(batch) // (pieces + 1))
    for start in range(0, len(batch), rows):
        yield from arrow_messages(batch.slice(start, rows))
