"""Finds the payments and the frauds behind one payment's features on entities, and computes those features again."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.settings import Settings
from fraudstream_aggregator.entity_windows.windows import EntityWindows
from fraudstream_aggregator.features.definitions import FeatureSet, LabelMeasure, WindowedFeature
from fraudstream_aggregator.features.entities import Entity, EntityKeys
from fraudstream_aggregator.follower.merge import ordering_times
from fraudstream_aggregator.recovery.backfill import history_before
from fraudstream_aggregator.recovery.clock_check import ClockCheck
from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka.records import OutputBatch
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_retrainer.fraud_history.reports import reported_values
from fraudstream_retrainer.store.history import LABEL_ID, LABEL_REACH_MS, History, payment_ids
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.columns import LABELS, TRANSACTIONS, Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.events import Transaction
from fraudstream_schemas.time import DAY_MS

MAX_SHOWN = 1_000
_NONE = pa.RecordBatch.from_pylist([], TRANSACTIONS)


@dataclass(frozen=True)
class EntityHistory:
    """The records with the payment's value of one entity, within its longest windows. The lists hold the latest."""

    value: str | None
    payment_count: int
    earlier_payments: list[Transaction]
    fraud_count: int
    frauds: list[Transaction]


class EntityHistories:
    def __init__(self, kafka: Transport[Settings], history: History, features: FeatureSet, row: pa.RecordBatch) -> None:
        self._kafka, self._history, self._features, self._row = kafka, history, features, row
        self._time_ms = int(times_ms(row)[0])
        self._earlier = self._earlier_payments() if features.entity_features else _NONE

    def windows(self, keys: EntityKeys) -> dict[str, float]:
        windows = EntityWindows(self._features, self._kafka.settings.features.lateness.ms)
        if not windows.features:
            return {}
        values, _ = windows.apply(windows.events(pa.concat_batches([self._earlier, _fields(self._row)]), keys))
        return {each.name: value for each, value in zip(windows.features, values[:, -1].tolist(), strict=True)}

    def reported(self, keys: EntityKeys) -> dict[str, float]:
        """Returns the features on reported frauds, as the archive's labels give them."""
        values = reported_values(self._history, self._features, keys, self._row)[:, 0].tolist()
        return {each.name: value for each, value in zip(self._features.report_features, values, strict=True)}

    def by_entity(self) -> dict[str, EntityHistory]:
        features, result = self._features, {}
        # Finding the frauds takes a search of the archive, which is needless for a value that has none.
        of_frauds = [each for each in features.label_features if self._shows_fraud(each)]
        for name in dict.fromkeys(each.entity for each in (*features.entity_features, *of_frauds)):
            entity, times = features.entities[name], times_ms(self._earlier)
            window_ms = max((each.window.ms for each in features.entity_features if each.entity == name), default=0)
            in_window = (times > self._time_ms - window_ms) & (times <= self._time_ms)
            payments = self._earlier.filter(in_window & self._shares(entity, self._earlier))
            frauds = self._frauds(entity, [each for each in of_frauds if each.entity == name])
            shown = (list(to_structs(Transaction, rows[-MAX_SHOWN:])) for rows in (payments, frauds))
            value = entity.values(self._row)[0].as_py()
            result[name] = EntityHistory(value, len(payments), next(shown), len(frauds), next(shown))
        return result

    def _shows_fraud(self, feature: WindowedFeature) -> bool:
        value = self._row[feature.name][0].as_py() or 0
        return value > 0 and feature.measure not in (LabelMeasure.LABELLED_COUNT, LabelMeasure.DAYS_SINCE_GENUINE)

    def _shares(self, entity: Entity, rows: pa.RecordBatch) -> Array:
        return to_numpy(pc.equal(entity.values(rows), entity.values(self._row)[0]).fill_null(False))

    def _frauds(self, entity: Entity, features: list[WindowedFeature]) -> pa.RecordBatch:
        """Returns the value's payments whose last label by then was fraud, and came within the features' windows."""
        if not features:
            return _NONE
        # Daily outcomes are counted by the payment's day, and end a label delay back.
        lags = (each.window.ms + each.is_daily * (self._history.label_delay_ms + DAY_MS) for each in features)
        since_ms = self._time_ms - max(lags)
        labels = pa.concat_tables([LABELS.empty_table(), *self._history.labels.scan(since_ms, LABELS.names)])
        reported = times_ms(labels, "reported_at")
        labels = labels.filter((reported > since_ms) & (reported <= self._time_ms)).sort_by("reported_at")
        ids, latest = np.unique(fingerprints(labels["transaction_id"])[::-1], return_index=True)
        fraud_ids, found = ids[to_numpy(labels["is_fraud"])[::-1][latest]], [_NONE]
        first_ms = since_ms - (0 if all(each.is_daily for each in features) else LABEL_REACH_MS)
        for day in self._history.transactions.scan(first_ms, [*TRANSACTIONS.names, LABEL_ID]):
            if times_ms(day).min() >= self._time_ms:
                break
            rows = _fields(day.filter(np.isin(payment_ids(day), fraud_ids) & (times_ms(day) < self._time_ms)))
            found.append(rows.filter(self._shares(entity, rows)))
        return _distinct(pa.concat_batches(found).sort_by("event_time"))

    def _earlier_payments(self) -> pa.RecordBatch:
        """Returns the records that can count in the payment's windows, in the order in which workers apply them."""
        kafka, features = self._kafka, self._features
        entities = {features.entities[each.entity] for each in features.entity_features}
        since_ms = self._time_ms - max(each.window.ms for each in features.entity_features)

        def related(rows: pa.RecordBatch) -> Array:
            # A reversal need not repeat the keys of the payment that it names.
            sharing = [to_numpy(rows["original_id"].is_valid()), *(self._shares(each, rows) for each in entities)]
            return np.any(sharing, axis=0) & (times_ms(rows) > since_ms)

        logged, starts = _logged(kafka, related), kafka.offsets(kafka.topics.transactions, end=False)
        older = [batch for source, start in starts.items() for batch in history_before(kafka, source, start)]
        stored = [rows.filter(related(rows)) for rows in map(_fields, older)]
        for day in self._history.transactions.scan(since_ms, TRANSACTIONS.names) if any(starts.values()) else ():
            if times_ms(rows := _fields(day)).min() > self._time_ms:
                break
            stored.append(rows.filter(related(rows) & ~np.isin(_identities(rows), _identities(logged))))
        rows = _distinct(pa.concat_batches([pa.concat_batches([_NONE, *stored]).sort_by("event_time"), logged]))
        own = np.flatnonzero(_identities(rows) == _identities(self._row)[0])
        return rows[: own[0]] if len(own) else rows


def _logged(kafka: Transport[Settings], related: Callable[[pa.RecordBatch], Array]) -> pa.RecordBatch:
    """Returns the related records of the transactions topic, with its partitions merged by event time."""
    batches, orders, watermarks = [_NONE], [np.empty((2, 0), np.int64)], defaultdict[int, int](int)
    for rows, partitions, timestamps in _accepted(kafka):
        times = times_ms(rows).copy()
        for partition in np.unique(partitions).tolist():
            own = partitions == partition
            times[own] = np.maximum(ordering_times(times[own]), watermarks[partition])
            watermarks[partition] = int(times[own][-1])
        batches.append(rows.filter(chosen := related(rows)))
        orders.append(np.stack([timestamps, times])[:, chosen])
    return pa.concat_batches(batches).take(np.lexsort(np.hstack(orders)))


def _accepted(kafka: Transport[Settings]) -> Iterator[tuple[pa.RecordBatch, Array, Array]]:
    clock_check = ClockCheck(recovery) if (recovery := RecoveryLog.if_exists(kafka)) else None
    for batch in kafka.read_batches(kafka.topics.transactions):
        rows = ingest_serde(kafka).transactions(batch)
        rows = clock_check.reject_future(rows, batch, OutputBatch()) if clock_check else rows
        yield _fields(rows.batch), batch.partitions[rows.positions], batch.timestamps_ms[rows.positions]


def _fields(rows: pa.RecordBatch | pa.Table) -> pa.RecordBatch:
    return one_batch(pa.table(rows.select(TRANSACTIONS.names)).cast(TRANSACTIONS))


def _identities(rows: pa.RecordBatch) -> Array:
    """Returns a hash of each row's card and id, which together name a transaction."""
    return fingerprints(pc.binary_join_element_wise(rows["card_id"].fill_null(""), rows["transaction_id"], "\n"))


def _distinct(rows: pa.RecordBatch) -> pa.RecordBatch:
    return rows.take(np.sort(np.unique(_identities(rows), return_index=True)[1]))
