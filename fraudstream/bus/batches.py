"""Arrow batches as they are read back from our own topics, where anyone might have written anything."""

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import TRANSACTIONS, times_ms
from fraudstream_schemas.encoding import BATCH_FORMAT, BATCH_FORMAT_KEY
from fraudstream_schemas.errors import require_format
from fraudstream_schemas.limits import LAST_TIME_MS

_REQUIRED = ("transaction_id", "event_time", "amount")
# The transaction's fields with which a batch of each format begins. A new field needs a new format.
FIELDS_BY_FORMAT = {
    1: (
        *_REQUIRED,
        *("card_id", "merchant_id", "category", "channel", "country", "currency", "device_id"),
        *("lat", "lon", "attributes"),
    ),
}


class NotABatch(Exception):
    pass


def read_batch(value: bytes | None) -> pa.RecordBatch:
    """Transactions with today's fields, and whatever columns the stages have added to them.

    A batch of a later release raises `NewerFormat`, which stops its reader at the last commit, so that it is not lost.
    """
    try:
        stream = pa.ipc.open_stream(value or b"")
        version = int((stream.schema.metadata or {}).get(BATCH_FORMAT_KEY, 1))
        require_format("A batch of features", version, BATCH_FORMAT)
        batch = stream.read_next_batch().replace_schema_metadata()
        batch.validate(full=True)
        names = batch.schema.names
    except (ValueError, OSError, StopIteration, pa.ArrowException) as error:
        raise NotABatch(f"not an Arrow batch: {error}") from error
    for index, field in enumerate(TRANSACTIONS):
        if field.name not in FIELDS_BY_FORMAT.get(version, TRANSACTIONS.names) and index <= batch.num_columns:
            batch = batch.add_column(index, field, pa.nulls(len(batch), field.type))
    if len(set(names)) < len(names) or list(batch.schema)[: len(TRANSACTIONS)] != list(TRANSACTIONS):
        raise NotABatch("its columns are not those of transactions")
    if any(batch[name].null_count for name in _REQUIRED):
        raise NotABatch(f"a row lacks one of {', '.join(_REQUIRED)}")
    if np.any((times_ms(batch) < 0) | (times_ms(batch) > LAST_TIME_MS)):
        raise NotABatch("a row has an impossible event_time")
    return batch
