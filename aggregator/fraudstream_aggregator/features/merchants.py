"""Merchant risk: features from the daily tallies that the retrainer publishes."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.definitions import MAX_MERCHANT_WINDOW, MerchantMeasure, WindowedFeature
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.control import MerchantChanges
from fraudstream_schemas.time import DAY_MS, SIX_HOURS_MS, to_ms

# One merchant's known outcomes on one day. Its run is the frauds that no genuine payment followed.
STATS_FIELDS = ("merchant", "day", "genuine", "frauds", "run", "run_start", "last_fraud", "last_genuine")
TALLIES = pa.schema([(name, pa.int64()) for name in STATS_FIELDS])
MERCHANT, DAY, GENUINE, FRAUDS, RUN, RUN_START, LAST_FRAUD, LAST_GENUINE = range(len(STATS_FIELDS))

# A row from before the versions of these last days is scored as if nothing were known of its merchant.
_DAYS_IN_FORCE = 3
_VERSIONS_IN_FORCE = _DAYS_IN_FORCE * DAY_MS // SIX_HOURS_MS


def stats_to_batch(tallies: Array) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(list(np.ascontiguousarray(tallies.T)), schema=TALLIES)


def expired(changes: MerchantChanges, latest: MerchantChanges) -> bool:
    """Whether all its tallies lie before the windows of every version still in force."""
    reach_ms = MAX_MERCHANT_WINDOW.ms + _DAYS_IN_FORCE * DAY_MS
    return to_ms(changes.effective_from) <= to_ms(latest.matured_until) - reach_ms


@dataclass(frozen=True, eq=False)
class _Layer:
    changes: MerchantChanges
    from_ms: int
    tallies: Array


# A record's layer, and all those before it that still count, newest first.
_Version = tuple[_Layer, ...]


class MerchantRisk:
    """The latest versions of the table. One thread may change them while another reads.

    Records count in the order of their times and replace one of the same key, so neither the order of their arrival
    nor compaction makes a difference.
    """

    def __init__(self, features: list[WindowedFeature]) -> None:
        self._measures = np.array([feature.measure for feature in features], np.int64)
        self._windows_ms = np.array([feature.window.ms for feature in features], np.int64)
        self._layers: dict[str, _Layer] = {}
        self._versions: tuple[_Version, ...] = ()
        self._table = lru_cache(maxsize=4)(self._build)

    def add(self, changes: MerchantChanges, tallies: pa.RecordBatch) -> None:
        rows = np.column_stack([to_numpy(tallies[name]) for name in STATS_FIELDS])
        self._layers[changes.key] = _Layer(changes, to_ms(changes.effective_from), rows)
        self._arrange()

    def remove(self, key: str) -> None:
        if self._layers.pop(key, None):
            self._arrange()

    def prepare(self) -> None:
        """Builds the newest table now, so that no transaction waits for it."""
        if self._versions:
            self._table(self._versions[-1])

    def look_up(self, merchants: Array, times: Array, features: Array) -> pa.Array:
        """Fills in the features by the version in force for each row, and returns those versions' names."""
        versions = self._versions if len(self._measures) else ()
        chosen = np.zeros(len(times), np.int64)
        for number, version in enumerate(versions, start=1):
            chosen[times >= version[0].from_ms] = number
        for number in np.flatnonzero(np.bincount(chosen)).tolist() if len(self._measures) else ():
            table = self._table(versions[number - 1] if number else ())
            _look_up(*table, self._measures, merchants, times, np.flatnonzero(chosen == number), features)
        return pa.array([None, *(version[0].changes.version for version in versions)], pa.string()).take(chosen)

    def _arrange(self) -> None:
        """Works out the versions in force, and forgets the layers that none of them needs."""
        layers = sorted(self._layers.values(), key=lambda layer: -layer.from_ms)
        layers = [layer for layer in layers if not expired(layer.changes, layers[0].changes)]
        versions = [_version(layers[first:]) for first in range(min(len(layers), _VERSIONS_IN_FORCE))]
        self._layers = {layer.changes.key: layer for version in versions for layer in version}
        self._versions = tuple(reversed(versions))

    def _build(self, version: _Version) -> tuple[Array, Array, Array]:
        rows, matured_until = np.empty((0, len(STATS_FIELDS)), np.int64), 0
        if version:
            rows = np.concatenate([layer.tallies for layer in version])
            matured_until = to_ms(version[0].changes.matured_until)
        days_back = (rows[:, DAY].max(initial=0) - rows[:, DAY]) // DAY_MS
        newest_first = np.argsort(days_back.clip(max=2**15 - 1).astype(np.int16), kind="stable")
        merchants = pc.count_distinct(rows[:, MERCHANT]).as_py()
        return _fold(rows, newest_first, merchants, self._measures, matured_until - self._windows_ms)


def _version(newest_first: list[_Layer]) -> _Version:
    version = newest_first[:1]
    windows_start_ms = to_ms(version[0].changes.matured_until) - MAX_MERCHANT_WINDOW.ms
    for layer in newest_first[1:]:
        if version[-1].changes.whole or layer.from_ms <= windows_start_ms:
            break
        version.append(layer)
    return tuple(version)


@kernel
def _fold(
    rows: Array, newest_first: Array, merchants: int, measures: Array, window_starts: Array
) -> tuple[Array, Array, Array]:
    """An index of merchants, and a row of values for each. Row 0 is the merchant that nobody knows."""
    size = 2
    while size < 2 * merchants:
        size *= 2
    index, entries, taken = np.zeros(size, np.int64), np.zeros(size, np.int32), 0
    values = np.zeros((merchants + 1, len(measures)))
    known = np.zeros((merchants + 1, len(measures)), np.int32)
    last_day = np.full(merchants + 1, -1)
    run_ended = np.zeros(merchants + 1, np.bool_)
    for row in newest_first:
        place = index_in(index, rows[row, MERCHANT])
        if index[place] == ABSENT:
            taken += 1
            index[place], entries[place] = rows[row, MERCHANT], taken
        entry = entries[place]
        if last_day[entry] == rows[row, DAY]:
            continue  # A newer version has replaced this tally.
        last_day[entry] = rows[row, DAY]
        for feature, measure in enumerate(measures):
            if rows[row, DAY] < window_starts[feature]:
                continue
            known[entry, feature] += rows[row, GENUINE] + rows[row, FRAUDS]
            if measure == MerchantMeasure.FRAUD_COUNT or measure == MerchantMeasure.FRAUD_RATE:
                values[entry, feature] += rows[row, FRAUDS]
            elif measure == MerchantMeasure.DAYS_SINCE_FRAUD:
                values[entry, feature] = max(values[entry, feature], rows[row, LAST_FRAUD])
            elif measure == MerchantMeasure.DAYS_SINCE_GENUINE:
                values[entry, feature] = max(values[entry, feature], rows[row, LAST_GENUINE])
            elif rows[row, RUN] and not run_ended[entry]:
                if measure == MerchantMeasure.FRAUD_RUN:
                    values[entry, feature] += rows[row, RUN]
                elif measure == MerchantMeasure.RUN_DAYS:
                    values[entry, feature] = rows[row, RUN_START]
        run_ended[entry] |= rows[row, GENUINE] > 0

    for entry in range(merchants + 1):
        for feature, measure in enumerate(measures):
            count = known[entry, feature]
            if measure == MerchantMeasure.COUNT:
                values[entry, feature] = count
            elif measure == MerchantMeasure.FRAUD_RATE:
                values[entry, feature] = values[entry, feature] / count if count else math.nan
            elif measure >= MerchantMeasure.RUN_DAYS and values[entry, feature] == 0:
                values[entry, feature] = math.nan
    return index, entries, values


@kernel
def _look_up(
    index: Array,
    entries: Array,
    values: Array,
    measures: Array,
    merchants: Array,
    times: Array,
    rows: Array,
    features: Array,
) -> None:
    for row in rows:
        if merchants[row] != ABSENT:
            entry = entries[index_in(index, merchants[row])]
            for feature, measure in enumerate(measures):
                value = values[entry, feature]
                is_time = measure >= MerchantMeasure.RUN_DAYS
                features[feature, row] = (times[row] - value) / DAY_MS if is_time else value
