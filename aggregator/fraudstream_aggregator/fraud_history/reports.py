"""Computes features from the frauds that have been reported. Only a value with such a fraud takes any memory."""

import heapq
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fraudstream_aggregator.features.definitions import LabelMeasure, WindowedFeature
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import HISTORY_DAYS_IN_FORCE, FraudReports, ReportWindow
from fraudstream_schemas.time import DAY_MS, to_ms

# A report is a span of time in which a payment was held to be fraud. In a matrix of reports these columns come first,
# and then for each window the key of the payment's value and that value's number of payments.
PAYMENT, PAID, REPORTED, WITHDRAWN, FIRST_KEY = range(5)
NEVER = np.iinfo(np.int64).max
# A fraud rate counts this many more genuine payments, so that one fraud in one payment is not a rate of 1.
PRIOR_PAYMENTS = 5

# A hash index of keys; for each bucket its span of changes and its payments; and the changes, in order of key and
# time, each with its time, the frauds from then on, and when the latest of them was paid.
Timeline = tuple[Array, Array, Array]


class Totals(NamedTuple):
    """For each of some rows: its value's frauds, when the latest was paid, and its payments if it has a fraud."""

    frauds: Array
    last_paid: Array
    payments: Array

    @classmethod
    def of(cls, timelines: list[Timeline], keys: Array, times: Array) -> "Totals":
        totals = np.zeros((3, len(keys)), np.int64)
        for timeline in timelines:
            _add_totals(timeline, keys, times, totals)
        return cls(*totals)

    def values(self, feature: WindowedFeature, times: Array) -> Array:
        if feature.measure is LabelMeasure.FRAUD_COUNT:
            return self.frauds
        if feature.measure is LabelMeasure.FRAUD_RATE:
            return self.frauds / (np.maximum(self.payments, self.frauds) + PRIOR_PAYMENTS)
        return np.where(self.frauds > 0, (times - self.last_paid) / DAY_MS, np.nan)


def build_timeline(reports: Array, position: int, window_ms: int) -> Timeline:
    """Returns each value's frauds over time, for the window at this position in the matrix of reports."""
    keys, payments = reports[:, FIRST_KEY + 2 * position], reports[:, FIRST_KEY + 2 * position + 1]
    # A fraud counts only after its own time, so a payment's label never counts for that payment.
    starts = np.maximum(reports[:, REPORTED], reports[:, PAID] + 1)
    ends = np.minimum(reports[:, WITHDRAWN], reports[:, REPORTED] + window_ms)
    kept = np.flatnonzero((keys != ABSENT) & (starts < ends))
    keys, times = keys[kept], np.concatenate([starts[kept], ends[kept]])
    return _sweep(keys, payments[kept], reports[kept, PAID], times, np.lexsort((times, np.tile(keys, 2))))


@dataclass(frozen=True, eq=False)
class _Level:
    reports: Array
    windows: tuple[ReportWindow, ...]

    @cached_property
    def timelines(self) -> dict[ReportWindow, Timeline]:
        return {each: build_timeline(self.reports, position, each.ms) for position, each in enumerate(self.windows)}


class _Version(NamedTuple):
    """A day's first record, in order of payment, and the changes since. A new report rebuilds only `recent`."""

    from_ms: int
    first: _Level
    recent: _Level

    def changed_by(self, reports: Array) -> "_Version":
        """Returns this version with these reports in the place of all earlier ones of their payments."""
        first, recent, payments = self.first, self.recent.reports, reports[:, PAYMENT]
        known = first.reports[:, PAYMENT]
        if (known.searchsorted(payments) < known.searchsorted(payments, "right")).any():
            first = _Level(first.reports[~np.isin(known, payments)], first.windows)
        recent = np.concatenate([recent[~np.isin(recent[:, PAYMENT], payments)], reports])
        return _Version(self.from_ms, first, _Level(recent, first.windows))


class ReportedFrauds:
    """Holds the reports of the last few days' versions. One thread may change them while another reads."""

    def __init__(self) -> None:
        self._versions: dict[str, _Version] = {}
        self._in_force: tuple[_Version, ...] = ()

    def add(self, record: FraudReports, blob: bytes) -> None:
        reports = np.frombuffer(blob, "<i8").reshape(-1, FIRST_KEY + 2 * len(record.windows))
        if record.number == 0:
            levels = _Level(np.asfortranarray(reports), record.windows), _Level(reports[:0], record.windows)
            self._versions[record.first_key] = _Version(to_ms(record.effective_from), *levels)
        elif (version := self._versions.get(record.first_key)) and version.first.windows == record.windows:
            self._versions[record.first_key] = version.changed_by(reports)

    def remove(self, key: str) -> None:
        self._versions.pop(key, None)

    def prepare(self) -> None:
        """Puts the changes in force, after building the newest version so that no transaction waits for it."""
        kept = sorted(self._versions.items(), key=lambda item: item[1].from_ms)[-HISTORY_DAYS_IN_FORCE:]
        for _, newest in kept[-1:]:
            # Looking nothing up also compiles the kernel.
            nothing = np.empty(0, np.int64)
            Totals.of([*newest.first.timelines.values(), *newest.recent.timelines.values()], nothing, nothing)
        self._versions, self._in_force = dict(kept), tuple(version for _, version in kept)

    def look_up(
        self,
        windows: dict[ReportWindow, dict[int, WindowedFeature]],
        keys_of: dict[Entity, Array],
        times: Array,
        values: Array,
    ) -> Array:
        """Fills in each window's features at their positions in `values`, and returns the rows that lack any."""
        versions, lacking = self._in_force, np.zeros(len(times), bool)
        in_force = np.searchsorted([version.from_ms for version in versions], times, "right")
        for number in np.flatnonzero(np.bincount(in_force)).tolist():
            for window, features in windows.items():
                keys = keys_of[Entity(window.fields)]
                rows = np.flatnonzero((in_force == number) & (keys != ABSENT))
                if not number or window not in (version := versions[number - 1]).first.windows:
                    lacking[rows] = True
                    continue
                timelines, at = [version.first.timelines[window], version.recent.timelines[window]], times[rows]
                totals = Totals.of(timelines, keys[rows], at)
                for position, feature in features.items():
                    values[position, rows] = totals.values(feature, at)
        return lacking


@kernel
def _sweep(keys: Array, payments: Array, paid: Array, times: Array, order: Array) -> Timeline:
    """`times` holds each report's start and then each one's end, and `order` sorts them by key and time."""
    count, size = len(keys), 2
    while size < 2 * count:
        size *= 2
    index, buckets = np.zeros(size, np.int64), np.zeros((size, 3), np.int32)
    changes = np.zeros((len(order), 3), np.int64)
    # The reports that have begun, as a heap with the latest payment on top. An ended one leaves when it gets there.
    frauds, begun = 0, [(0, 0) for _ in range(0)]
    for change, event in enumerate(order):
        report = event % count
        bucket = index_in(index, keys[report])
        if index[bucket] == ABSENT:
            index[bucket], buckets[bucket, 0] = keys[report], change
        buckets[bucket, 1], buckets[bucket, 2] = change + 1, max(buckets[bucket, 2], min(payments[report], 2**31 - 1))
        frauds += 1 if event < count else -1
        if event < count:
            heapq.heappush(begun, (-paid[report], times[count + report]))
        while begun and begun[0][1] <= times[event]:
            heapq.heappop(begun)
        changes[change, 0], changes[change, 1], changes[change, 2] = times[event], frauds, -begun[0][0] if begun else 0
    return index, buckets, changes


@kernel
def _add_totals(timeline: Timeline, keys: Array, times: Array, totals: Array) -> None:
    index, buckets, changes = timeline
    for row, key in enumerate(keys):
        bucket = index_in(index, key)
        if index[bucket] == ABSENT:
            continue
        first, low, high = buckets[bucket, 0], np.int64(buckets[bucket, 0]), np.int64(buckets[bucket, 1])
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if changes[middle, 0] <= times[row] else (low, middle)
        if low > first and changes[low - 1, 1]:
            totals[0, row] += changes[low - 1, 1]
            totals[1, row] = max(totals[1, row], changes[low - 1, 2])
            totals[2, row] = max(totals[2, row], buckets[bucket, 2])
