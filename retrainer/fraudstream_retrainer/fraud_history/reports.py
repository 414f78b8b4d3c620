"""Joins labels to their payments as either comes, and publishes each reported or withdrawn fraud at once."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import Entity, EntityKeys
from fraudstream_aggregator.fraud_history import reports
from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_core.kernels import kernel
from fraudstream_retrainer.fraud_history.sorted_runs import KEY, TIME, SortedRuns
from fraudstream_retrainer.store.history import LABEL_ID, LABEL_REACH_MS, History, decided, is_reversal, payment_ids
from fraudstream_schemas.columns import LABELS, Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.control import ControlRecord, FraudReports, ReportWindow, to_chunks
from fraudstream_schemas.events import REPLAY_SOURCE
from fraudstream_schemas.time import DAY_MS, day_start, to_datetime, to_ms

# After this many changes in a day, all its reports are published again, so that the topic can drop those records.
MAX_CHANGES = 5_000

# The columns after a payment's or a label's id and time. A payment's keys follow, one for each entity.
_DECLINED, _FIRST_KEY = 2, 3
_IS_FRAUD, _FROM_REPLAY = 2, 3


class FraudReporter:
    """Indexes payments and labels by id, and payments by each entity's key, so that no label needs a scan.

    A repeated payment or label changes nothing, and neither does the order in which the two come.
    """

    def __init__(self, windows: tuple[ReportWindow, ...], keys: EntityKeys, folder: Path | None = None) -> None:
        """Large indexes go to temporary files in `folder`."""
        self.windows, self._keys = windows, keys
        self._entities = list(dict.fromkeys(Entity(window.fields) for window in windows))
        self._payments, self._labels = SortedRuns(_FIRST_KEY + len(self._entities), folder), SortedRuns(4, folder)
        self._by_key = [SortedRuns(2, folder) for _ in self._entities]
        self._longest_ms = max((window.ms for window in windows), default=0)
        # The last record, and the ids of the payments whose reports have changed since.
        self._last: FraudReports | None = None
        self._changed: list[Array] = []

    def add_history(self, history: History, from_ms: int = 0) -> None:
        """Adds all that the archive holds for the rows from this time on."""
        start_ms = self._reach_ms(from_ms)
        columns = {"transaction_id", LABEL_ID, "event_time", "kind", "decision"}
        columns.update(*(entity.columns for entity in self._entities))
        for rows in history.transactions.scan(start_ms, columns) if self.windows else ():
            self.add_payments(one_batch(rows))
        for labels in history.labels.scan(start_ms, LABELS.names) if self.windows else ():
            self.add_labels(labels)

    def add_payments(self, batch: pa.RecordBatch) -> None:
        if not self.windows or (reversals := is_reversal(batch)).all():
            return
        keys = self._keys.of_entities(self._entities, batch).values()
        rows = np.column_stack([payment_ids(batch), times_ms(batch), decided(batch, "decline"), *keys])[~reversals]
        # As in the archive, an id names one payment on each day.
        first_day, last_day = day_start(rows[:, TIME].min()), day_start(rows[:, TIME].max())
        ids = np.unique(rows[:, KEY])
        known = self._payments.find(ids, first_day, last_day + DAY_MS)
        both = np.concatenate([known[:, :2], rows[:, :2]])
        first = np.unique(both[:, KEY] + both[:, TIME] // DAY_MS, return_index=True)[1] - len(known)
        self._payments.add(rows := rows[first[first >= 0]])
        for column, by_key in enumerate(self._by_key, _FIRST_KEY):
            by_key.add(np.column_stack([rows[:, column], rows[:, TIME]])[rows[:, column] != ABSENT])
        if self._last and len(early := self._labels.find(ids, first_day - DAY_MS)):
            self._changed.append(np.intersect1d(early[early[:, _IS_FRAUD] != 0, KEY], rows[:, KEY]))

    def add_labels(self, labels: pa.RecordBatch | pa.Table) -> None:
        if not (self.windows and len(labels)):
            return
        ids, from_replay = fingerprints(labels["transaction_id"]), pc.equal(labels["source"], REPLAY_SOURCE)
        flags = to_numpy(labels["is_fraud"]), to_numpy(from_replay)
        rows, ids = np.column_stack([ids, times_ms(labels, "reported_at"), *flags]), np.unique(ids)
        before = self._spans(ids)[0] if self._last else None
        self._labels.add(rows)
        if before is not None:
            after = self._spans(ids)[0]
            self._changed.append(after[~np.isin(_as_items(after), _as_items(before)), reports.PAYMENT])

    def report(self, now_ms: int) -> list[ControlRecord]:
        """Returns the records of what has changed. The first for each day has all the reports that still count."""
        day_ms, last, changed, self._changed = day_start(now_ms), self._last, self._changed, []
        records: list[ControlRecord] = []
        folding = bool(last and last.number >= MAX_CHANGES)
        same_day = bool(last and to_ms(last.effective_from) == day_ms)
        # A day that has just ended gets its last changes too, for late payments.
        if last and any(map(len, changed)) and not (folding and same_day):
            records += self._records(np.unique(np.concatenate(changed)), to_ms(last.effective_from), last.number + 1)
        if self.windows and (folding or not same_day):
            for index in (self._payments, self._labels):
                index.drop_before(self._reach_ms(day_ms))
            for index in self._by_key:
                index.drop_before(day_ms - self._longest_ms)
            records += self._records(self._labels.keys_where(_IS_FRAUD, day_ms - self._longest_ms), day_ms, 0)
        return records

    def values(self, features: FeatureSet, rows: pa.RecordBatch) -> Array:
        """Returns `values[feature, row]` of the set's `report_features`, each as a worker has it at the row's time."""
        times, values = times_ms(rows), np.full((len(features.report_features), len(rows)), np.nan)
        known = self._reports(self._labels.keys_where(_IS_FRAUD, 0), None)
        keys_of = self._keys.of_entities(self._entities, rows)
        for position, window in enumerate(self.windows):
            keys = keys_of[Entity(window.fields)]
            totals = reports.Totals.of([reports.build_timeline(known, position, window.ms)], keys, times)
            marked = np.flatnonzero(totals.frauds)
            totals.payments[marked] = self._count_payments(window, keys[marked], times[marked] // DAY_MS * DAY_MS)
            for row, feature in enumerate(features.report_features):
                if features.report_window(feature) == window:
                    values[row] = np.where(keys == ABSENT, np.nan, totals.values(feature, times))
        return values

    def _records(self, ids: Array, day_ms: int, number: int) -> list[ControlRecord]:
        if not len(rows := self._reports(ids, day_ms)) and number:
            return []
        record = self._last = FraudReports(to_datetime(day_ms), number, self.windows)
        return [*to_chunks(record.blob, rows.astype("<i8", copy=False).tobytes()), record]

    def _reach_ms(self, time_ms: int) -> int:
        """Returns the first day whose payments and labels can count at this time."""
        return day_start(time_ms - self._longest_ms - LABEL_REACH_MS) - DAY_MS

    def _spans(self, ids: Array) -> tuple[Array, Array]:
        """Returns the first columns of these payments' reports, and the keys of each."""
        labels = self._labels.find(ids)
        payments = self._payments.find(np.unique(labels[labels[:, _IS_FRAUD] != 0, KEY]))
        spans, rows = _fraud_spans(payments, labels, LABEL_REACH_MS)
        return spans, payments[rows, _FIRST_KEY:]

    def _reports(self, ids: Array, day_ms: int | None) -> Array:
        """Returns the matrix of these payments' reports, with their values' payments before this midnight, if any."""
        spans, keys = self._spans(ids)
        rows = np.zeros((len(spans), reports.FIRST_KEY + 2 * len(self.windows)), np.int64)
        rows[:, : reports.FIRST_KEY] = spans
        for position, window in enumerate(self.windows):
            column = reports.FIRST_KEY + 2 * position
            rows[:, column] = keys[:, self._entities.index(Entity(window.fields))]
            if day_ms is not None:
                distinct, inverse = np.unique(rows[:, column], return_inverse=True)
                rows[:, column + 1] = self._count_payments(window, distinct, np.full(len(distinct), day_ms))[inverse]
        return rows

    def _count_payments(self, window: ReportWindow, keys: Array, midnights: Array) -> Array:
        return self._by_key[self._entities.index(Entity(window.fields))].count(keys, midnights - window.ms, midnights)


def reported_values(history: History, features: FeatureSet, keys: EntityKeys, rows: pa.RecordBatch) -> Array:
    """Returns `values[feature, row]` of the set's `report_features` for any rows, each as of its own time."""
    reporter = FraudReporter(features.report_windows, keys)
    reporter.add_history(history, int(times_ms(rows).min()) if len(rows) else 0)
    return reporter.values(features, rows)


def _as_items(rows: Array) -> Array:
    """Returns each row as one item, by which rows can be compared."""
    return rows.view(f"V{rows.itemsize * rows.shape[1]}").ravel()


@kernel
def _fraud_spans(payments: Array, labels: Array, reach_ms: int) -> tuple[Array, Array]:
    """Returns each span of time in which a payment was held to be fraud, and its row in `payments`.

    Both are in order of id and time. A label counts for a payment under the same conditions as in training.
    """
    spans, first = [(0, 0, 0) for _ in range(0)], 0
    for row in range(len(payments)):
        while first < len(labels) and labels[first, KEY] < payments[row, KEY]:
            first += 1
        day, label, is_fraud = payments[row, TIME] // DAY_MS * DAY_MS, first, False
        while label < len(labels) and labels[label, KEY] == payments[row, KEY]:
            time_ms = labels[label, TIME]
            ignored = payments[row, _DECLINED] and labels[label, _FROM_REPLAY]
            if day - DAY_MS <= time_ms < day + reach_ms and not ignored and bool(labels[label, _IS_FRAUD]) != is_fraud:
                is_fraud = not is_fraud
                spans.append((row, time_ms, reports.NEVER) if is_fraud else (row, spans.pop()[1], time_ms))
            label += 1
    result, rows = np.empty((len(spans), reports.FIRST_KEY), np.int64), np.empty(len(spans), np.int64)
    for span, (row, reported, withdrawn) in enumerate(spans):
        rows[span] = row
        result[span, reports.PAYMENT], result[span, reports.PAID] = payments[row, KEY], payments[row, TIME]
        result[span, reports.REPORTED], result[span, reports.WITHDRAWN] = reported, withdrawn
    return result, rows
