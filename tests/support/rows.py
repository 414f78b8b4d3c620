"""Small transactions for tests."""

import json

import pyarrow as pa

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_producer.stream import Stream
from fraudstream_schemas.codecs.json import decode_transactions
from fraudstream_schemas.columns import TRANSACTIONS, slices, times_ms
from fraudstream_schemas.time import to_datetime

# Monday 2026-03-02 at noon.
NOON_MS = 1_772_452_800_000
NOW_MS = 2_000_000_000_000
# The columns of simulated rows that a test's file leaves out.
NOT_EXPORTED = ["attributes", "kind", "outcome", "original_id", "bin", "texts", "reported_at"]


def payment(name, seconds=0, amount=10.0, card="c-1", **fields):
    """A transaction so many seconds after noon."""
    event_time = to_datetime(NOON_MS + round(seconds * 1000)).isoformat()
    return {"transaction_id": str(name), "event_time": event_time, "amount": amount, "card_id": card, **fields}


def batch_of(payments):
    decoded = decode_transactions([json.dumps(each).encode() for each in payments], NOW_MS)
    assert not decoded.rejections
    return decoded.batch


def features_by_id(payments, batch_rows=1_000, **feature_settings):
    path = FastPath(Settings(features=feature_settings), precise=True)
    rows = pa.Table.from_batches(path.features(piece) for piece in slices(batch_of(payments), batch_rows))
    return {row["transaction_id"]: row for row in rows.to_pylist()}


def between(stream, start_ms=0, end_ms=NOW_MS):
    rows = stream.whole()
    return Stream.of(stream.name, rows.filter((times_ms(rows) >= start_ms) & (times_ms(rows) < end_ms)))


def transactions_of(stream):
    return stream.whole().select(TRANSACTIONS.names)
