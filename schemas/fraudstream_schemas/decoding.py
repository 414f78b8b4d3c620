"""JSON records into columns. A record that cannot be read is refused alone."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import LABELS, TRANSACTIONS, Array, times_ms
from fraudstream_schemas.events import Label, Transaction
from fraudstream_schemas.limits import LAST_TIME_MS, MAX_AHEAD_MS, MAX_NESTING, MAX_RECORD_BYTES

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_ROWS_AT_ONCE = 1_000
_TRANSACTION = msgspec.json.Decoder(Transaction)
_LABEL = msgspec.json.Decoder(Label)
_OBJECT = msgspec.json.Decoder(dict[str, Any])


class Refusal(NamedTuple):
    """Why the record at a position gets no decision."""

    position: int
    cause: str
    detail: str


@dataclass(frozen=True)
class Sifted:
    """The rows that go on, where each stood among the inputs, and the inputs that were refused."""

    batch: pa.RecordBatch
    positions: Array
    refusals: list[Refusal]

    @classmethod
    def whole(cls, batch: pa.RecordBatch) -> "Sifted":
        return cls(batch, np.arange(len(batch)), [])

    @classmethod
    def merged(cls, parts: Iterable[tuple[Array, "Sifted"]]) -> "Sifted":
        """Each part was made of the inputs at its places."""
        batches, positions, refusals = [], [], []
        for places, part in parts:
            batches.append(part.batch)
            positions.append(places[part.positions])
            refusals += [each._replace(position=int(places[each.position])) for each in part.refusals]
        order = np.argsort(joined := np.concatenate(positions))
        return cls(pa.concat_batches(batches).take(order), joined[order], refusals)

    def dropping(self, unwanted: Array) -> "Sifted":
        if not unwanted.any():
            return self
        return Sifted(self.batch.filter(~unwanted), self.positions[~unwanted], self.refusals)

    def refusing(self, faulty: Array, cause: str, detail: str) -> "Sifted":
        kept = self.dropping(faulty)
        refusals = [Refusal(position, cause, detail) for position in self.positions[faulty].tolist()]
        return Sifted(kept.batch, kept.positions, self.refusals + refusals)

    def holding(self, batch: pa.RecordBatch) -> "Sifted":
        """The same rows, with the columns that a stage added."""
        return Sifted(batch, self.positions, self.refusals)


def decode_transactions(values: Sequence[bytes | None], received_ms: Array | int) -> Sifted:
    return refuse_impossible_times(_decode(values, _TRANSACTION, TRANSACTIONS), received_ms)


def decode_labels(values: Sequence[bytes | None]) -> Sifted:
    return refuse_impossible_reports(_decode(values, _LABEL, LABELS))


def decode_objects(values: Sequence[bytes | None]) -> tuple[list[dict[str, Any]], Array, list[Refusal]]:
    """JSON objects of any layout, with their positions, and the inputs that are none."""
    return _one_by_one(values, _OBJECT)


def refuse_impossible_reports(rows: Sifted) -> Sifted:
    times = times_ms(rows.batch, "reported_at")
    impossible = (times < 0) | (times > LAST_TIME_MS)
    return rows.refusing(impossible, "impossible_time", "reported_at is before 1970 or after 3000")


def refuse_impossible_times(rows: Sifted, received_ms: Array | int) -> Sifted:
    """`received_ms` is each input's Kafka timestamp, or for a file the present."""
    rows = rows.refusing(times_ms(rows.batch) < 0, "impossible_time", "event_time is before 1970")
    return refuse_future_times(
        rows, received_ms[rows.positions] if isinstance(received_ms, np.ndarray) else received_ms
    )


def refuse_future_times(rows: Sifted, present_ms: Array | int) -> Sifted:
    """`present_ms` is one time, or one for each row."""
    ahead = times_ms(rows.batch) > np.minimum(present_ms, LAST_TIME_MS - MAX_AHEAD_MS) + MAX_AHEAD_MS
    return rows.refusing(ahead, "future_time", "event_time is more than 24 hours in the future")


def _decode(values: Sequence[Any], decoder: msgspec.json.Decoder[Any], schema: pa.Schema) -> Sifted:
    try:
        # A short record cannot pass a limit, so the usual batch needs no look at each one.
        if max(map(len, values), default=0) <= MAX_NESTING:
            return Sifted.whole(_to_columns(map(decoder.decode, values), schema))
    except (ValueError, TypeError, msgspec.DecodeError):
        pass
    events, positions, refusals = _one_by_one(values, decoder)
    return Sifted(_to_columns(events, schema), positions, refusals)


def _one_by_one(values: Sequence[Any], decoder: msgspec.json.Decoder[Any]) -> tuple[list[Any], Array, list[Refusal]]:
    events, positions, refusals = [], [], []
    for position, value in enumerate(values):
        if limit := _limit_passed(value or b""):
            refusals.append(Refusal(position, "too_large", limit))
            continue
        try:
            events.append(decoder.decode(value or b""))
            positions.append(position)
        except (ValueError, msgspec.DecodeError) as error:
            refusals.append(Refusal(position, "malformed", str(error)))
    return events, np.array(positions, np.int64), refusals


def _limit_passed(value: bytes) -> str | None:
    if len(value) > MAX_RECORD_BYTES:
        return f"the record has {len(value):,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
    if len(value) > MAX_NESTING and value.count(b"[") + value.count(b"{") > MAX_NESTING:
        marks = np.frombuffer(_STRING.sub(b"", value) + b" ", np.uint8)
        steps = np.isin(marks, list(b"[{")).astype(np.int32) - np.isin(marks, list(b"]}"))
        if steps.cumsum().max() > MAX_NESTING:
            return f"the record is nested more than {MAX_NESTING} deep"
    return None


def _to_columns(events: Iterable[Any], schema: pa.Schema) -> pa.RecordBatch:
    """The schema's columns are the event's fields, in the same order."""
    rows, kind = map(msgspec.structs.astuple, events), pa.struct(schema)
    # A few at a time, so that the Python objects are gone before they leave the processor's cache.
    parts = [pa.array(part, kind, from_pandas=False) for part in iter(lambda: list(islice(rows, _ROWS_AT_ONCE)), [])]
    return pa.RecordBatch.from_struct_array(
        parts[0] if len(parts) == 1 else pa.concat_arrays([pa.array([], kind), *parts])
    )
