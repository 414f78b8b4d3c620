"""Computes features from the known outcomes of each value's payments, which the retrainer counts by day."""

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.definitions import LabelMeasure, WindowedFeature
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.control import DEFAULT_ENTITIES, HISTORY_DAYS_IN_FORCE, MAX_DAILY_WINDOW, OutcomeChanges
from fraudstream_schemas.time import DAY_MS, SIX_HOURS_MS, to_ms

# A row of statistics covers one value's labelled payments on one day. Its run is the frauds after its last genuine
# payment. The last three fields are times. The first is any entity's key, under the name that stored records have.
STATS_FIELDS = ("merchant", "day", "genuine", "frauds", "run", "run_start", "last_fraud", "last_genuine")
KEY, DAY, GENUINE, FRAUDS, RUN, RUN_START, LAST_FRAUD, LAST_GENUINE = range(len(STATS_FIELDS))

_VERSIONS_IN_FORCE = HISTORY_DAYS_IN_FORCE * DAY_MS // SIX_HOURS_MS
_CACHED_TABLES = 4
# For these measures the table holds a time, and the feature is the days from then to the transaction.
_TIME_MEASURES = (LabelMeasure.RUN_DAYS, LabelMeasure.DAYS_SINCE_FRAUD, LabelMeasure.DAYS_SINCE_GENUINE)


def stats_to_batch(*stats: Array) -> pa.RecordBatch:
    """Joins the statistics of a record's entities, which are given in the record's order."""
    entities = np.repeat(np.arange(len(stats), dtype=np.int8), [len(each) for each in stats])
    columns = [*np.ascontiguousarray(np.concatenate(stats).T), entities]
    return pa.RecordBatch.from_arrays(columns, names=[*STATS_FIELDS, "entity"])


@dataclass(frozen=True, eq=False)
class _Delta:
    """One control record, with each entity's rows of statistics that it adds or replaces."""

    changes: OutcomeChanges
    from_ms: int
    stats: dict[Entity, Array]


# A version of the statistics: one delta and the earlier ones that it builds on, newest first.
_Version = tuple[_Delta, ...]
# A hash index of keys, the row of values for each of its buckets, and those rows. Row 0 is for an unknown key.
_Table = tuple[Array, Array, Array]


@dataclass(frozen=True, eq=False)
class _Plan:
    """One entity's features, with their positions among all, and its tables of the versions that were last used."""

    entity: Entity
    positions: Array
    measures: Array
    is_time: Array
    windows_ms: Array
    tables: dict[_Version, _Table] = field(default_factory=dict)

    @classmethod
    def of(cls, entity: Entity, features: dict[int, WindowedFeature]) -> "_Plan":
        measures = np.array([feature.measure for feature in features.values()], np.int64)
        windows_ms = np.array([feature.window.ms for feature in features.values()], np.int64)
        return cls(entity, np.array(list(features)), measures, np.isin(measures, _TIME_MEASURES), windows_ms)

    def table(self, version: _Version) -> _Table | None:
        """Returns None if the version has nothing on this entity."""
        if self.entity.fields not in (version[0].changes.entities if version else DEFAULT_ENTITIES):
            return None
        if (table := self.tables.get(version)) is None:
            table = self.tables[version] = self._build(version)
            for old in list(self.tables)[:-_CACHED_TABLES]:
                self.tables.pop(old, None)
        return table

    def _build(self, version: _Version) -> _Table:
        none = np.empty((0, len(STATS_FIELDS)), np.int64)
        rows = np.concatenate([none, *(delta.stats.get(self.entity, none) for delta in version)])
        window_starts = (to_ms(version[0].changes.matured_until) if version else 0) - self.windows_ms
        days_back = (rows[:, DAY].max(initial=0) - rows[:, DAY]) // DAY_MS
        newest_first = np.argsort(days_back.clip(max=2**15 - 1).astype(np.int16), kind="stable")
        keys = pc.count_distinct(rows[:, KEY]).as_py()
        return _build_table(rows, newest_first, keys, self.measures, self.is_time, window_starts)


class DailyOutcomes:
    """Holds the recent versions of the daily statistics. One thread may change them while another reads.

    Records apply in the order of their times and replace one of the same key, so neither the order of their arrival
    nor compaction makes a difference.
    """

    def __init__(self) -> None:
        self._plans: list[_Plan] = []
        self._deltas: dict[str, _Delta] = {}
        self._versions: tuple[_Version, ...] = ()

    def use(self, features: dict[Entity, dict[int, WindowedFeature]]) -> None:
        """Computes these features, which are given by entity and by their position in the values of `look_up`."""
        self._plans = [_Plan.of(entity, each) for entity, each in features.items()]

    def add(self, changes: OutcomeChanges, stats: pa.RecordBatch) -> None:
        rows = np.column_stack([to_numpy(stats[name]) for name in STATS_FIELDS])
        numbers = to_numpy(stats["entity"]) if "entity" in stats.schema.names else np.zeros(len(rows))
        by_entity = {Entity(fields): rows[numbers == number] for number, fields in enumerate(changes.entities)}
        self._deltas[changes.key] = _Delta(changes, to_ms(changes.effective_from), by_entity)
        self._update_versions()

    def remove(self, key: str) -> None:
        if self._deltas.pop(key, None):
            self._update_versions()

    def prepare(self) -> None:
        """Builds the newest tables now, so that no transaction waits for them."""
        for plan in self._plans if self._versions else ():
            plan.table(self._versions[-1])

    def look_up(self, keys_of: dict[Entity, Array], times: Array, values: Array, lacking: Array) -> pa.Array:
        """Fills in `values` from the version in force at each row's time, and returns those versions' names.

        It marks in `lacking` the rows whose version has nothing on one of their entities.
        """
        versions = self._versions if self._plans else ()
        in_force = np.zeros(len(times), np.int64)
        for number, version in enumerate(versions, start=1):
            in_force[times >= version[0].from_ms] = number
        for number in np.flatnonzero(np.bincount(in_force)).tolist() if self._plans else ():
            rows = np.flatnonzero(in_force == number)
            for plan in self._plans:
                keys = keys_of[plan.entity]
                if table := plan.table(versions[number - 1] if number else ()):
                    _look_up(table, plan.is_time, plan.positions, keys, times, rows, values)
                else:
                    lacking[rows] |= keys[rows] != ABSENT
        return pa.array([None, *(version[0].changes.version for version in versions)], pa.string()).take(in_force)

    def _update_versions(self) -> None:
        """Works out the versions in force, and forgets the deltas that none of them needs."""
        deltas = sorted(self._deltas.values(), key=lambda delta: -delta.from_ms)
        deltas = [delta for delta in deltas if not delta.changes.expired(deltas[0].changes)]
        versions = [_version(deltas[first:]) for first in range(min(len(deltas), _VERSIONS_IN_FORCE))]
        self._deltas = {delta.changes.key: delta for version in versions for delta in version}
        self._versions = tuple(reversed(versions))


def _version(newest_first: list[_Delta]) -> _Version:
    version = newest_first[:1]
    windows_start_ms = to_ms(version[0].changes.matured_until) - MAX_DAILY_WINDOW.ms
    for delta in newest_first[1:]:
        if version[-1].changes.whole or delta.from_ms <= windows_start_ms:
            break
        version.append(delta)
    return tuple(version)


@kernel
def _build_table(
    rows: Array, newest_first: Array, keys: int, measures: Array, is_time: Array, window_starts: Array
) -> _Table:
    """Adds up the daily statistics into each measure of each key."""
    size = 2
    while size < 2 * keys:
        size *= 2
    index, table_rows, filled = np.zeros(size, np.int64), np.zeros(size, np.int32), 0
    values = np.zeros((keys + 1, len(measures)))
    labelled = np.zeros((keys + 1, len(measures)), np.int32)
    last_day = np.full(keys + 1, -1)
    run_ended = np.zeros(keys + 1, np.bool_)
    for row in newest_first:
        bucket = index_in(index, rows[row, KEY])
        if index[bucket] == ABSENT:
            filled += 1
            index[bucket], table_rows[bucket] = rows[row, KEY], filled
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

    for table_row in range(keys + 1):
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
def _look_up(
    table: _Table, is_time: Array, positions: Array, keys: Array, times: Array, rows: Array, features: Array
) -> None:
    index, table_rows, values = table
    for row in rows:
        if keys[row] != ABSENT:
            table_row = table_rows[index_in(index, keys[row])]
            for feature in range(len(is_time)):
                value = values[table_row, feature]
                features[positions[feature], row] = (times[row] - value) / DAY_MS if is_time[feature] else value
