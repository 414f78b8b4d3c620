"""Batches of rows with the records that were rejected from them, and the checks of their times."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array, times_ms
from fraudstream_schemas.limits import LAST_TIME_MS, MAX_AHEAD_MS


class Rejection(NamedTuple):
    """Why the record at a position gets no decision."""

    position: int
    cause: str
    detail: str


@dataclass(frozen=True)
class ValidatedBatch:
    """The valid rows, the position of each among the input records, and the rejections of other records."""

    batch: pa.RecordBatch
    positions: Array
    rejections: list[Rejection]

    @classmethod
    def whole(cls, batch: pa.RecordBatch) -> "ValidatedBatch":
        return cls(batch, np.arange(len(batch)), [])

    @classmethod
    def merged(cls, parts: Iterable[tuple[Array, "ValidatedBatch"]]) -> "ValidatedBatch":
        """Merges batches into input order. Each comes with the positions of the inputs that it was made from."""
        batches, positions, rejections = [], [], []
        for inputs, part in parts:
            batches.append(part.batch)
            positions.append(inputs[part.positions])
            rejections += [each._replace(position=int(inputs[each.position])) for each in part.rejections]
        order = np.argsort(joined := np.concatenate(positions))
        return cls(pa.concat_batches(batches).take(order), joined[order], rejections)

    def dropping(self, unwanted: Array) -> "ValidatedBatch":
        if not unwanted.any():
            return self
        return ValidatedBatch(self.batch.filter(~unwanted), self.positions[~unwanted], self.rejections)

    def rejecting(self, invalid: Array, cause: str, detail: str) -> "ValidatedBatch":
        kept = self.dropping(invalid)
        rejections = [Rejection(position, cause, detail) for position in self.positions[invalid].tolist()]
        return ValidatedBatch(kept.batch, kept.positions, self.rejections + rejections)

    def with_batch(self, batch: pa.RecordBatch) -> "ValidatedBatch":
        """Returns a copy with another batch of the same rows, such as one to which a stage added columns."""
        return ValidatedBatch(batch, self.positions, self.rejections)


def reject_bad_reports(rows: ValidatedBatch) -> ValidatedBatch:
    times = times_ms(rows.batch, "reported_at")
    impossible = (times < 0) | (times > LAST_TIME_MS)
    return rows.rejecting(impossible, "impossible_time", "reported_at is before 1970 or after 3000")


def reject_bad_times(rows: ValidatedBatch, received_ms: Array | int) -> ValidatedBatch:
    """Rejects times before 1970 or far past `received_ms`: each input's Kafka timestamp, or for a file the present."""
    rows = rows.rejecting(times_ms(rows.batch) < 0, "impossible_time", "event_time is before 1970")
    present_ms = received_ms[rows.positions] if isinstance(received_ms, np.ndarray) else received_ms
    return reject_future_times(rows, present_ms)


def reject_future_times(rows: ValidatedBatch, present_ms: Array | int) -> ValidatedBatch:
    """Rejects times more than a day after `present_ms`, which is one time or one for each row."""
    ahead = times_ms(rows.batch) > np.minimum(present_ms, LAST_TIME_MS - MAX_AHEAD_MS) + MAX_AHEAD_MS
    return rows.rejecting(ahead, "future_time", "event_time is more than 24 hours in the future")
