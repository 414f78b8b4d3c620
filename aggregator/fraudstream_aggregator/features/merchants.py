"""Computes merchant risk features from the daily statistics that the retrainer publishes on the control topic."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.definitions import FeaturePolicy, LabelMeasure, WindowedFeature
from fraudstream_core.control.handler import ControlHandler
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW, MERCHANT_DAYS_IN_FORCE, ControlRecord, MerchantChanges
from fraudstream_schemas.time import DAY_MS, SIX_HOURS_MS, to_ms

# A row of statistics covers one merchant's labelled payments on one day. Its run is the frauds after its last genuine
# payment. The last three fields are times.
STATS_FIELDS = ("merchant", "day", "genuine", "frauds", "run", "run_start", "last_fraud", "last_genuine")
MERCHANT, DAY, GENUINE, FRAUDS, RUN, RUN_START, LAST_FRAUD, LAST_GENUINE = range(len(STATS_FIELDS))

_VERSIONS_IN_FORCE = MERCHANT_DAYS_IN_FORCE * DAY_MS // SIX_HOURS_MS
# For these measures the table holds a time, and the feature is the days from then to the transaction.
_TIME_MEASURES = (LabelMeasure.RUN_DAYS, LabelMeasure.DAYS_SINCE_FRAUD, LabelMeasure.DAYS_SINCE_GENUINE)


def stats_to_batch(stats: Array) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(np.ascontiguousarray(stats.T)), names=STATS_FIELDS)


@dataclass(frozen=True, eq=False)
class _Delta:
    """One control record, with the rows of statistics that it adds or replaces."""

    changes: MerchantChanges
    from_ms: int
    stats: Array


# A version of the table: one delta and the earlier ones that it builds on, newest first.
_Version = tuple[_Delta, ...]
# A hash index of merchants, the row of values for each of its buckets, and those rows. Row 0 is an unknown merchant.
_Table = tuple[Array, Array, Array]


class MerchantRisk:
    """Holds the recent versions of the merchant table. One thread may change them while another reads.

    Records apply in the order of their times and replace one of the same key, so neither the order of their arrival
    nor compaction makes a difference.
    """

    def __init__(self, features: list[WindowedFeature]) -> None:
        self._measures = np.array([feature.measure for feature in features], np.int64)
        self._is_time = np.isin(self._measures, _TIME_MEASURES)
        self._windows_ms = np.array([feature.window.ms for feature in features], np.int64)
        self._deltas: dict[str, _Delta] = {}
        self._versions: tuple[_Version, ...] = ()
        self._table = lru_cache(maxsize=4)(self._build)

    def add(self, changes: MerchantChanges, stats: pa.RecordBatch) -> None:
        rows = np.column_stack([to_numpy(stats[name]) for name in STATS_FIELDS])
        self._deltas[changes.key] = _Delta(changes, to_ms(changes.effective_from), rows)
        self._update_versions()

    def remove(self, key: str) -> None:
        if self._deltas.pop(key, None):
            self._update_versions()

    def prepare(self) -> None:
        """Builds the newest table now, so that no transaction waits for it."""
        if self._versions:
            self._table(self._versions[-1])

    def look_up(self, merchants: Array, times: Array, features: Array) -> pa.Array:
        """Fills in `features` from the version in force at each row's time, and returns those versions' names."""
        versions = self._versions if len(self._measures) else ()
        in_force = np.zeros(len(times), np.int64)
        for number, version in enumerate(versions, start=1):
            in_force[times >= version[0].from_ms] = number
        for number in np.flatnonzero(np.bincount(in_force)).tolist() if len(self._measures) else ():
            table = self._table(versions[number - 1] if number else ())
            _look_up(table, self._is_time, merchants, times, np.flatnonzero(in_force == number), features)
        return pa.array([None, *(version[0].changes.version for version in versions)], pa.string()).take(in_force)

    def _update_versions(self) -> None:
        """Works out the versions in force, and forgets the deltas that none of them needs."""
        deltas = sorted(self._deltas.values(), key=lambda delta: -delta.from_ms)
        deltas = [delta for delta in deltas if not delta.changes.expired(deltas[0].changes)]
        versions = [_version(deltas[first:]) for first in range(min(len(deltas), _VERSIONS_IN_FORCE))]
        self._deltas = {delta.changes.key: delta for version in versions for delta in version}
        self._versions = tuple(reversed(versions))

    def _build(self, version: _Version) -> _Table:
        rows, matured_until = np.empty((0, len(STATS_FIELDS)), np.int64), 0
        if version:
            rows = np.concatenate([delta.stats for delta in version])
            matured_until = to_ms(version[0].changes.matured_until)
        days_back = (rows[:, DAY].max(initial=0) - rows[:, DAY]) // DAY_MS
        newest_first = np.argsort(days_back.clip(max=2**15 - 1).astype(np.int16), kind="stable")
        merchants = pc.count_distinct(rows[:, MERCHANT]).as_py()
        window_starts = matured_until - self._windows_ms
        return _build_table(rows, newest_first, merchants, self._measures, self._is_time, window_starts)


class MerchantControls(ControlHandler):
    BLOB_PREFIXES = ("tallies/",)

    def __init__(self, features: FeaturePolicy) -> None:
        super().__init__()
        self.merchants = MerchantRisk(features.label_features)

    def prepare(self) -> None:
        self.merchants.prepare()

    def _apply(self, record: ControlRecord) -> None:
        if isinstance(record, MerchantChanges):
            self.merchants.add(record, from_arrow(self._take_blob(record.blob)))

    def _remove(self, key: str) -> None:
        self.merchants.remove(key)


def _version(newest_first: list[_Delta]) -> _Version:
    version = newest_first[:1]
    windows_start_ms = to_ms(version[0].changes.matured_until) - MAX_MERCHANT_WINDOW.ms
    for delta in newest_first[1:]:
        if version[-1].changes.whole or delta.from_ms <= windows_start_ms:
            break
        version.append(delta)
    return tuple(version)


@kernel
def _build_table(
    rows: Array, newest_first: Array, merchants: int, measures: Array, is_time: Array, window_starts: Array
) -> _Table:
    """Adds up the daily statistics into each merchant's value of each measure."""
    size = 2
    while size < 2 * merchants:
        size *= 2
    index, table_rows, filled = np.zeros(size, np.int64), np.zeros(size, np.int32), 0
    values = np.zeros((merchants + 1, len(measures)))
    labelled = np.zeros((merchants + 1, len(measures)), np.int32)
    last_day = np.full(merchants + 1, -1)
    run_ended = np.zeros(merchants + 1, np.bool_)
    for row in newest_first:
        bucket = index_in(index, rows[row, MERCHANT])
        if index[bucket] == ABSENT:
            filled += 1
            index[bucket], table_rows[bucket] = rows[row, MERCHANT], filled
        table_row = table_rows[bucket]
        if last_day[table_row] == rows[row, DAY]:
            continue  # A newer delta has replaced this row.
        last_day[table_row] = rows[row, DAY]
        for feature, measure in enumerate(measures):
            if rows[row, DAY] < window_starts[feature]:
                continue
            labelled[table_row, feature] += rows[row, GENUINE] + rows[row, FRAUDS]
            if measure == LabelMeasure.FRAUD_COUNT or measure == LabelMeasure.FRAUD_RATE:
                values[table_row, feature] += rows[row, FRAUDS]
            elif measure == LabelMeasure.DAYS_SINCE_FRAUD:
                values[table_row, feature] = max(values[table_row, feature], rows[row, LAST_FRAUD])
            elif measure == LabelMeasure.DAYS_SINCE_GENUINE:
                values[table_row, feature] = max(values[table_row, feature], rows[row, LAST_GENUINE])
            elif rows[row, RUN] and not run_ended[table_row]:
                if measure == LabelMeasure.FRAUD_RUN:
                    values[table_row, feature] += rows[row, RUN]
                elif measure == LabelMeasure.RUN_DAYS:
                    values[table_row, feature] = rows[row, RUN_START]
        run_ended[table_row] |= rows[row, GENUINE] > 0

    for table_row in range(merchants + 1):
        for feature, measure in enumerate(measures):
            count = labelled[table_row, feature]
            if measure == LabelMeasure.LABELLED_COUNT:
                values[table_row, feature] = count
            elif measure == LabelMeasure.FRAUD_RATE:
                values[table_row, feature] = values[table_row, feature] / count if count else math.nan
            elif is_time[feature] and values[table_row, feature] == 0:
                values[table_row, feature] = math.nan
    return index, table_rows, values


@kernel
def _look_up(table: _Table, is_time: Array, merchants: Array, times: Array, rows: Array, features: Array) -> None:
    index, table_rows, values = table
    for row in rows:
        if merchants[row] != ABSENT:
            table_row = table_rows[index_in(index, merchants[row])]
            for feature in range(len(is_time)):
                value = values[table_row, feature]
                features[feature, row] = (times[row] - value) / DAY_MS if is_time[feature] else value
