"""The archived transactions joined with their labels: what was known of each at a given time."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_retrainer.drift.segments import segment_codes
from fraudstream_retrainer.store.archive import Archive
from fraudstream_schemas.columns import REVERSAL, Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.events import ANALYST_SOURCE, KINDS, REPLAY_SOURCE
from fraudstream_schemas.time import DAY_MS, day_start

UNKNOWN, GENUINE, FRAUD, PRESUMED_FRAUD = range(4)

# Days without labels are a feed outage if this many incidents were expected. Chance gives that 1 time in 8,000.
_SILENT_EXPECTED = 9
# Labels seldom come later than this, so older days are not searched for them.
LABEL_REACH_MS = 200 * DAY_MS
_CACHED_ROWS = 20_000_000
# Where a transaction's id might hold a card number, its labels are kept under this column's id instead.
LABEL_ID = "label_id"


class DayIndex(NamedTuple):
    """Key columns of one day's transactions, deduplicated and in time order. `rows` are their archive positions."""

    rows: Array
    ids: Array
    times: Array
    merchants: Array
    cards: Array
    allowed: Array
    declined: Array
    # The order that sorts `ids`.
    by_id: Array
    segments: Array
    reversals: Array


class _Labels(NamedTuple):
    """Labels as arrays, in order of report, so that a later label overwrites an earlier one."""

    ids: Array
    is_fraud: Array
    reported: Array
    from_replay: Array
    from_analyst: Array


class History:
    def __init__(self, folder: Path, label_delay_ms: int, flushed: int | None = None) -> None:
        self.label_delay_ms = label_delay_ms
        self.transactions = Archive(folder / "transactions", "event_time", flushed)
        self.labels = Archive(folder / "labels", "reported_at", flushed)
        # The attributes that split traffic into segments, besides the fields that always do.
        self.categories: tuple[str, ...] = ()
        self._indexes: dict[int, tuple[int, DayIndex]] = {}
        self._label_days: dict[int, tuple[int, _Labels]] = {}

    def segment_by(self, categories: tuple[str, ...]) -> None:
        if categories != self.categories:
            self.categories, self._indexes = categories, {}

    def flush(self, number: int) -> None:
        self.transactions.flush(number)
        self.labels.flush(number)

    def add_archive(self, folder: Path) -> None:
        """Adds all rows of another archive. Adding them twice is harmless, since reading drops duplicates."""
        other = History(folder, self.label_delay_ms)
        for source, target in ((other.transactions, self.transactions), (other.labels, self.labels)):
            for day in source.days():
                target.add(source.read(day))

    def drop_before(self, before_ms: int) -> None:
        """Frees the unflushed transactions of earlier days, for an offline run that never flushes."""
        self.transactions.drop_buffered(before_ms)
        self._indexes = {day: cached for day, cached in self._indexes.items() if day >= before_ms}

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        return [day for day in self.transactions.days() if day_start(start_ms) <= day < end_ms]

    def day_index(self, day: int) -> DayIndex:
        revision = self.transactions.revision(day)
        if day not in self._indexes or self._indexes[day][0] != revision:
            while sum(len(index.ids) for _, index in self._indexes.values()) > _CACHED_ROWS:
                del self._indexes[min(self._indexes)]
            self._indexes[day] = revision, _index_day(self.transactions.read(day), self.categories)
        return self._indexes[day][1]

    def rows(self, day: int, chosen: Array | None = None) -> pa.RecordBatch:
        """Returns the day's rows in the order of its `DayIndex`, or those of them that `chosen` picks."""
        positions = self.day_index(day).rows
        return one_batch(self.transactions.read(day).take(positions if chosen is None else positions[chosen]))

    def outcomes(self, start_ms: int, as_of_ms: int) -> dict[int, Array]:
        """Returns, for each day from `start_ms`, the outcome known at `as_of_ms` of each row of its `DayIndex`.

        An unlabelled row matures after the label delay, unless the label feed was down for its day. A reversal is no
        payment, and has no outcome.
        """
        days = self.days(start_ms, as_of_ms)
        labels = self._labels(days[0] - DAY_MS if days else as_of_ms, as_of_ms)
        matches = {day: _join_labels(day, self.day_index(day), labels) for day in days}
        outcomes = {day: _latest_labels(self.day_index(day), labels, *matches[day]) for day in days}
        matured_until = as_of_ms - self.label_delay_ms
        # Analysts' labels must not hide an outage of the label feed, unless there has never been a feed.
        from_feed = ~labels.from_analyst | (labels.from_analyst.all() and not len(self.feed_days(0, as_of_ms)))
        due = [day for day in days if day < matured_until]
        counts = [len(np.unique(rows[from_feed[positions]])) for rows, positions in map(matches.__getitem__, due)]
        silent = _silent_days(due, np.array(counts), np.array([len(outcomes[day]) for day in due]))
        for day, known in outcomes.items():
            index = self.day_index(day)
            if day not in silent:
                old = (known == UNKNOWN) & (index.times < matured_until)
                # A declined payment brings no chargeback, so its lack of a label does not make it genuine.
                known[old] = np.where(index.declined[old], PRESUMED_FRAUD, GENUINE)
            known[(index.times >= as_of_ms) | index.reversals] = UNKNOWN
        return outcomes

    def fraud_reports(self, start_ms: int, as_of_ms: int) -> Iterator[tuple[DayIndex, Array, Array]]:
        """Yields for each day its index, the rows known to be frauds, and when each was first reported."""
        labels = self._labels(start_ms - DAY_MS, as_of_ms)
        for day in self.days(start_ms, as_of_ms):
            index = self.day_index(day)
            rows, positions = _join_labels(day, index, labels)
            still_fraud = labels.is_fraud[positions] & (_latest_labels(index, labels, rows, positions)[rows] == FRAUD)
            frauds, first = np.unique(rows[still_fraud], return_index=True)
            yield index, frauds, labels.reported[positions[still_fraud][first]]

    def feed_days(self, start_ms: int, as_of_ms: int) -> Array:
        """Returns the complete days on which the label feed sent anything. Analysts' labels do not count."""
        days = (day for day in self.labels.days() if start_ms <= day <= as_of_ms - DAY_MS)
        return np.array([day for day in days if not self._label_day(day).from_analyst.all()], np.int64)

    def _label_day(self, day: int) -> _Labels:
        revision = self.labels.revision(day)
        if day not in self._label_days or self._label_days[day][0] != revision:
            table = self.labels.read(day).sort_by("reported_at")
            sources = (to_numpy(pc.equal(table["source"], source)) for source in (REPLAY_SOURCE, ANALYST_SOURCE))
            ids, reported = fingerprints(table["transaction_id"]), times_ms(table, "reported_at")
            self._label_days[day] = revision, _Labels(ids, to_numpy(table["is_fraud"]), reported, *sources)
        return self._label_days[day][1]

    def _labels(self, start_ms: int, as_of_ms: int) -> _Labels:
        parts = [_Labels(*(np.empty(0, dtype) for dtype in (np.int64, bool, np.int64, bool, bool)))]
        parts += [self._label_day(day) for day in self.labels.days() if start_ms <= day <= as_of_ms]
        columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
        reported = np.searchsorted(columns[2], as_of_ms, side="right")
        return _Labels(*(column[:reported] for column in columns))


def _index_day(table: pa.Table, categories: tuple[str, ...]) -> DayIndex:
    ids, times = payment_ids(table), times_ms(table)
    # Ordering by id among equal times makes training independent of the order of arrival.
    _, newest = np.unique(ids[::-1], return_index=True)
    rows = len(ids) - 1 - newest
    by_time = np.argsort(times[rows], kind="stable")
    rows, by_id = rows[by_time], np.empty_like(by_time)
    by_id[by_time] = np.arange(len(by_time))
    allowed, declined = decided(table, "allow")[rows], decided(table, "decline")[rows]
    merchants, cards = fingerprints(table["merchant_id"])[rows], card_hashes(table)[rows]
    # Only misses are segmented, and a run without decisions archives too few columns for it.
    segments = segment_codes(table, categories)[:, rows] if allowed.any() else np.empty((0, len(rows)), np.int16)
    reversals = is_reversal(table)[rows]
    return DayIndex(rows, ids[rows], times[rows], merchants, cards, allowed, declined, by_id, segments, reversals)


def payment_ids(rows: pa.RecordBatch | pa.Table) -> Array:
    """Returns a hash of the id under which each row's labels are kept."""
    names = (name for name in (LABEL_ID, "transaction_id") if name in rows.schema.names)
    return fingerprints(pc.coalesce(*(rows[name] for name in names)))


def is_reversal(rows: pa.RecordBatch | pa.Table) -> Array:
    if "kind" not in rows.schema.names:
        return np.zeros(len(rows), bool)
    return to_numpy(pc.is_in(rows["kind"], pa.array([KINDS[REVERSAL]])))


def decided(rows: pa.RecordBatch | pa.Table, *actions: str) -> Array:
    """Returns which rows got one of these decisions. Rows from before the first model got none."""
    if "decision" not in rows.schema.names:
        return np.zeros(len(rows), bool)
    return to_numpy(pc.is_in(rows["decision"], pa.array(actions)))


def card_hashes(rows: pa.RecordBatch | pa.Table) -> Array:
    """Returns a hash of each row's card id, or of its transaction id if it has no card."""
    return fingerprints(pc.coalesce(rows["card_id"], rows["transaction_id"]))


def _join_labels(day: int, index: DayIndex, labels: _Labels) -> tuple[Array, Array]:
    """Returns, for each label of this day's transactions, its row in the index and its position in `labels`."""
    first, last = np.searchsorted(labels.reported, [day - DAY_MS, day + LABEL_REACH_MS])
    ids = labels.ids[first:last]
    rows = index.by_id[np.searchsorted(index.ids[index.by_id], ids).clip(max=len(index.ids) - 1)]
    # A replay's label is ignored for a payment that we declined, which in life would bring no chargeback.
    found = (index.ids[rows] == ids) & ~(index.declined[rows] & labels.from_replay[first:last])
    return rows[found], first + np.flatnonzero(found)


def _latest_labels(index: DayIndex, labels: _Labels, rows: Array, positions: Array) -> Array:
    known = np.full(len(index.ids), UNKNOWN, np.int8)
    known[rows] = np.where(labels.is_fraud[positions], FRAUD, GENUINE)
    return known


def _silent_days(days: list[int], labels: Array, rows: Array) -> set[int]:
    """Returns the days in runs that got no labels, where the other days' rate makes chance an unlikely cause."""
    if not (has_labels := labels > 0).any():
        return set(days)
    expected = rows * (labels.sum() / rows.sum())
    # One theft brings many labels, which shows as more spread between days than chance would give.
    usual = rows[has_labels] * (labels.sum() / rows[has_labels].sum())
    expected /= max(1, np.mean((labels[has_labels] - usual) ** 2 / usual))
    run = np.cumsum(has_labels)
    expected_in_run = np.bincount(run, expected * ~has_labels)[run]
    return set(np.array(days)[~has_labels & (expected_in_run >= _SILENT_EXPECTED)].tolist())
