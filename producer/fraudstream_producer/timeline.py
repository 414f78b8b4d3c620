"""The order of a replay: transactions, labels once they are reported, and the times at which the retrainer acts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import LABELS, TIME, TRANSACTIONS, Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.events import REPLAY_SOURCE
from fraudstream_schemas.time import SIX_HOURS_MS, day_start, six_hour_start


@dataclass(frozen=True)
class Transactions:
    batch: pa.RecordBatch
    # The rows that must wait for the label of an earlier row in the batch.
    waiting: tuple[int, ...] = ()

    def pieces(self) -> Iterator[pa.RecordBatch]:
        """Yields the batch in pieces, so that no row's fraud counts for another row of its own piece."""
        return (self.batch[start:stop] for start, stop in pairwise((0, *self.waiting, len(self.batch))))


@dataclass(frozen=True)
class Labels:
    batch: pa.RecordBatch


@dataclass(frozen=True)
class Boundary:
    """Every transaction and label from before this time has been sent."""

    time_ms: int


Step = Transactions | Labels | Boundary


def timeline(stream: Stream, label_delay_ms: int, cuts: tuple[int, ...] = ()) -> Iterator[Step]:
    """Yields a replay's steps, with a `Boundary` at each midnight and after each six-hour period that had a label.

    No batch spans two such periods or one of the `cuts`. Before each batch come the labels that are reported
    by its last row's time, and those still unreported at the end come last.
    """
    pending, last = _PendingLabels(), six_hour_start(stream.times[0])
    for rows in stream.batches():
        times = times_ms(rows)
        periods = np.flatnonzero(np.diff(times // SIX_HOURS_MS)) + 1
        bounds = np.unique([0, *periods, *np.searchsorted(times, cuts), len(rows)]).astype(int)
        for start, stop in pairwise(bounds.tolist()):
            piece = rows.slice(start, stop - start)
            labelled = _labelled_rows(piece)
            pending.add(labels := labels_of(piece, label_delay_ms))
            yield from pending.reported_by(times[stop - 1])
            period, midnight = six_hour_start(times[start]), day_start(times[start])
            if midnight > last:
                yield Boundary(midnight)
            if period > max(last, midnight) and period - SIX_HOURS_MS in pending.periods_with_labels:
                yield Boundary(period)
            last = period
            waiting = _waiting_rows(times[start:stop], labelled, labels)
            yield Transactions(piece.select(TRANSACTIONS.names), waiting)
    yield from pending.reported_by(np.iinfo(np.int64).max)


def labels_of(rows: pa.RecordBatch, label_delay_ms: int) -> pa.RecordBatch:
    """Returns the labels that a bank would report: every fraud, and a genuine payment only if the row says when."""
    rows = rows.select(["transaction_id", "is_fraud", "reported_at", "event_time"]).filter(_labelled_rows(rows))
    reported_at = pc.coalesce(rows["reported_at"], pa.array(times_ms(rows) + label_delay_ms, TIME))
    columns = [rows["transaction_id"], rows["is_fraud"], reported_at, pa.repeat(REPLAY_SOURCE, len(rows))]
    return pa.RecordBatch.from_arrays(columns, schema=LABELS)


def _labelled_rows(rows: pa.RecordBatch) -> pa.Array:
    dated = pc.and_(rows["is_fraud"].is_valid(), rows["reported_at"].is_valid())
    return pc.or_(rows["is_fraud"].fill_null(False), dated)


def _waiting_rows(times: Array, labelled: pa.Array, labels: pa.RecordBatch) -> tuple[int, ...]:
    """Returns the fewest rows at which to cut a batch so that each fraud is in an earlier piece than its report."""
    is_fraud = to_numpy(labels["is_fraud"])
    frauds = np.flatnonzero(to_numpy(labelled))[is_fraud]
    counted_from = times.searchsorted(np.maximum(times_ms(labels, "reported_at")[is_fraud], times[frauds] + 1))
    cuts = [0]
    for row, fraud in sorted(zip(counted_from.tolist(), frauds.tolist(), strict=True)):
        if row < len(times) and fraud >= cuts[-1]:
            cuts.append(row)
    return tuple(cuts[1:])


class _PendingLabels:
    def __init__(self) -> None:
        self._labels = one_batch(LABELS.empty_table())
        self.periods_with_labels: set[int] = set()

    def add(self, labels: pa.RecordBatch) -> None:
        if len(labels):
            periods = times_ms(labels, "reported_at") // SIX_HOURS_MS * SIX_HOURS_MS
            self.periods_with_labels.update(np.unique(periods).tolist())
            self._labels = pa.concat_batches([self._labels, labels])

    def reported_by(self, time_ms: int) -> Iterator[Labels]:
        due = times_ms(self._labels, "reported_at") <= time_ms
        if due.any():
            reported, self._labels = self._labels.filter(due), self._labels.filter(~due)
            yield Labels(reported.sort_by("reported_at"))
