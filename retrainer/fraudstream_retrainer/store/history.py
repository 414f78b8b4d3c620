"""The archive joined with its labels: what was known of each transaction at a given time."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_retrainer.drift.segments import segment_codes
from fraudstream_retrainer.store.archive import Archive
from fraudstream_schemas.columns import Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.events import ANALYST_SOURCE, REPLAY_SOURCE
from fraudstream_schemas.time import DAY_MS, day_start

UNKNOWN, GENUINE, FRAUD, PRESUMED_FRAUD = range(4)

# Days without a label are a silence, not luck, if this many thefts were expected (about 1 in 8,000).
_SILENT_EXPECTED = 9
# Labels seldom come later than this, so older days are not searched for them.
LABEL_REACH_MS = 200 * DAY_MS
_CACHED_ROWS = 20_000_000
# Where a transaction's id might hold a card number, its labels are kept under this column's id instead.
LABEL_ID = "label_id"


@dataclass(frozen=True)
class DayIndex:
    """One day's transactions in time order, each once. `rows` are their places in the archive's day."""

    rows: Array
    ids: Array
    times: Array
    merchants: Array
    cards: Array
    allowed: Array
    declined: Array
    by_id: Array
    segments: Array


@dataclass(frozen=True)
class _Labels:
    """In order of report, so that a later label overwrites an earlier one."""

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
        self._ledgers: dict[int, tuple[int, DayIndex]] = {}
        self._label_days: dict[int, tuple[int, _Labels]] = {}

    def flush(self, number: int) -> None:
        self.transactions.flush(number)
        self.labels.flush(number)

    def drop_before(self, before_ms: int) -> None:
        """For a run that needs only recent days and keeps nothing."""
        self.transactions.forget_waiting(before_ms)
        self._ledgers = {day: cached for day, cached in self._ledgers.items() if day >= before_ms}

    def days(self, start_ms: int, end_ms: int) -> list[int]:
        return [day for day in self.transactions.days() if day_start(start_ms) <= day < end_ms]

    def day_index(self, day: int) -> DayIndex:
        changes = self.transactions.changes(day)
        if day not in self._ledgers or self._ledgers[day][0] != changes:
            while sum(len(ledger.ids) for _, ledger in self._ledgers.values()) > _CACHED_ROWS:
                del self._ledgers[min(self._ledgers)]
            self._ledgers[day] = changes, _ledger(self.transactions.read(day))
        return self._ledgers[day][1]

    def rows(self, day: int, chosen: Array | None = None) -> pa.RecordBatch:
        """The day's rows in its ledger's order, or those of them that `chosen` picks."""
        places = self.day_index(day).rows
        return one_batch(self.transactions.read(day).take(places if chosen is None else places[chosen]))

    def outcomes(self, start_ms: int, as_of_ms: int) -> dict[int, Array]:
        """For each day from `start_ms`, what was known of each row of its ledger at `as_of_ms`."""
        days = self.days(start_ms, as_of_ms)
        labels = self._labels(days[0] - DAY_MS if days else as_of_ms, as_of_ms)
        matches = {day: _matches(day, self.day_index(day), labels) for day in days}
        outcomes = {day: _labelled(self.day_index(day), labels, *matches[day]) for day in days}
        matured_until = as_of_ms - self.label_delay_ms
        # Verdicts must not hide a silent feed, unless they are all the labels that there have ever been.
        from_feed = ~labels.from_analyst | (labels.from_analyst.all() and not len(self.feed_days(0, as_of_ms)))
        due = [day for day in days if day < matured_until]
        counts = np.array([len(np.unique(rows[from_feed[places]])) for rows, places in map(matches.__getitem__, due)])
        silent = _silent_days(due, counts, np.array([len(outcomes[day]) for day in due]))
        for day, known in outcomes.items():
            ledger = self.day_index(day)
            if day not in silent:
                old = (known == UNKNOWN) & (ledger.times < matured_until)
                # A declined payment brings no chargeback, so its silence says nothing.
                known[old] = np.where(ledger.declined[old], PRESUMED_FRAUD, GENUINE)
            known[ledger.times >= as_of_ms] = UNKNOWN
        return outcomes

    def fraud_reports(self, start_ms: int, as_of_ms: int) -> Iterator[tuple[DayIndex, Array, Array]]:
        """For each day from `start_ms`: its ledger, the rows known to be frauds, and when each was first reported."""
        labels = self._labels(start_ms - DAY_MS, as_of_ms)
        for day in self.days(start_ms, as_of_ms):
            ledger = self.day_index(day)
            rows, places = _matches(day, ledger, labels)
            standing = labels.is_fraud[places] & (_labelled(ledger, labels, rows, places)[rows] == FRAUD)
            frauds, first = np.unique(rows[standing], return_index=True)
            yield ledger, frauds, labels.reported[places[standing][first]]

    def feed_days(self, start_ms: int, as_of_ms: int) -> Array:
        """The whole days on which labels came. Analysts' verdicts do not count, lest they hide a silent feed."""
        days = (day for day in self.labels.days() if start_ms <= day <= as_of_ms - DAY_MS)
        return np.array([day for day in days if not self._label_day(day).from_analyst.all()], np.int64)

    def _label_day(self, day: int) -> _Labels:
        changes = self.labels.changes(day)
        if day not in self._label_days or self._label_days[day][0] != changes:
            self._label_days[day] = changes, _label_day(self.labels.read(day))
        return self._label_days[day][1]

    def _labels(self, start_ms: int, as_of_ms: int) -> _Labels:
        parts = [_Labels(*(np.empty(0, dtype) for dtype in (np.int64, bool, np.int64, bool, bool)))]
        parts += [self._label_day(day) for day in self.labels.days() if start_ms <= day <= as_of_ms]
        columns = [np.concatenate(column) for column in zip(*(vars(part).values() for part in parts), strict=True)]
        reported = np.searchsorted(columns[2], as_of_ms, side="right")
        return _Labels(*(column[:reported] for column in columns))


def _ledger(table: pa.Table) -> DayIndex:
    names = [table[name] for name in (LABEL_ID, "transaction_id") if name in table.schema.names]
    ids, times = fingerprints(pc.coalesce(*names)), times_ms(table)
    # Ordering by id among equal times makes training independent of the order of arrival.
    _, newest = np.unique(ids[::-1], return_index=True)
    rows = len(ids) - 1 - newest
    by_time = np.argsort(times[rows], kind="stable")
    rows, by_id = rows[by_time], np.empty_like(by_time)
    by_id[by_time] = np.arange(len(by_time))
    allowed, declined = decided(table, "allow")[rows], decided(table, "decline")[rows]
    merchants, cards = fingerprints(table["merchant_id"])[rows], card_hashes(table)[rows]
    # Only misses are segmented, and a run without decisions archives too few columns for it.
    segments = segment_codes(table)[:, rows] if allowed.any() else np.empty((0, len(rows)), np.int16)
    return DayIndex(rows, ids[rows], times[rows], merchants, cards, allowed, declined, by_id, segments)


def decided(rows: pa.RecordBatch | pa.Table, *actions: str) -> Array:
    """Which rows got one of these decisions. Those from before the first model got none."""
    if "decision" not in rows.schema.names:
        return np.zeros(len(rows), bool)
    return to_numpy(pc.is_in(rows["decision"], pa.array(actions)))


def card_hashes(rows: pa.RecordBatch | pa.Table) -> Array:
    """A fingerprint of each row's card. A row without one stands alone."""
    return fingerprints(pc.coalesce(rows["card_id"], rows["transaction_id"]))


def _label_day(table: pa.Table) -> _Labels:
    table = table.sort_by("reported_at")
    sources = (to_numpy(pc.equal(table["source"], source)) for source in (REPLAY_SOURCE, ANALYST_SOURCE))
    ids, reported = fingerprints(table["transaction_id"]), times_ms(table, "reported_at")
    return _Labels(ids, to_numpy(table["is_fraud"]), reported, *sources)


def _matches(day: int, ledger: DayIndex, labels: _Labels) -> tuple[Array, Array]:
    """The row of the ledger and the place among the labels of each label that belongs to the day."""
    first, last = np.searchsorted(labels.reported, [day - DAY_MS, day + LABEL_REACH_MS])
    ids = labels.ids[first:last]
    rows = ledger.by_id[np.searchsorted(ledger.ids[ledger.by_id], ids).clip(max=len(ledger.ids) - 1)]
    # A file says what would have happened. Had we declined the payment, nobody would have found out.
    found = (ledger.ids[rows] == ids) & ~(ledger.declined[rows] & labels.from_replay[first:last])
    return rows[found], first + np.flatnonzero(found)


def _labelled(ledger: DayIndex, labels: _Labels, rows: Array, places: Array) -> Array:
    known = np.full(len(ledger.ids), UNKNOWN, np.int8)
    known[rows] = np.where(labels.is_fraud[places], FRAUD, GENUINE)
    return known


def _silent_days(days: list[int], labels: Array, rows: Array) -> set[int]:
    """The runs of days that got no label although the other days' rate says that they should have."""
    if not (heard := labels > 0).any():
        return set(days)
    expected = rows * (labels.sum() / rows.sum())
    # One theft brings many labels, which shows as more spread between days than chance would give.
    usual = rows[heard] * (labels.sum() / rows[heard].sum())
    expected /= max(1, np.mean((labels[heard] - usual) ** 2 / usual))
    run = np.cumsum(heard)
    owed = np.bincount(run, expected * ~heard)[run]
    return set(np.array(days)[~heard & (owed >= _SILENT_EXPECTED)].tolist())
