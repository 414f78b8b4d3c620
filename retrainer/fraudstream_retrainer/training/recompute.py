"""Computes from the archive the entity features that rows lack, because no worker was asked for them at the time."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.entity_windows.windows import EntityWindows
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_core.hashing import fingerprints
from fraudstream_retrainer.fraud_history.reports import reported_values
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import TRANSACTIONS, Array, one_batch, times_ms, to_numpy, with_columns
from fraudstream_schemas.time import DAY_MS


def with_features(rows: pa.RecordBatch, features: FeatureSet, history: History, keys: EntityKeys) -> pa.RecordBatch:
    """Returns archived rows with all the set's entity windows and reported fraud, each as of the row's own time.

    In the archive a missing value is NaN, and a feature that was not computed is null or has no column.
    """
    stored = set(rows.schema.names)
    wanted = (each.name for each in features.report_features + features.entity_features)
    lacking = features.with_names(name for name in wanted if name not in stored or rows[name].null_count)
    if not (lacking.names and len(rows)):
        return rows
    values = [*reported_values(history, lacking, keys, rows), *_window_values(rows, lacking, history, keys)]
    columns = {}
    for feature, column in zip(lacking.report_features + lacking.entity_features, values, strict=True):
        if feature.name in stored:
            column = np.where(to_numpy(rows[feature.name].is_null()), column, to_numpy(rows[feature.name]))
        columns[feature.name] = column.astype(np.float32)
    return with_columns(rows.drop_columns(list(stored.intersection(columns))), columns)


def archived_payments(history: History, features: FeatureSet, from_ms: int) -> Iterator[pa.RecordBatch]:
    """Yields, a day at a time and in time order, the payments that the set's entity windows need from this time on."""
    reach_ms = max(each.window.ms for each in features.entity_features)
    for day in history.transactions.scan(from_ms - reach_ms, TRANSACTIONS.names):
        yield one_batch(day.sort_by("event_time") if (np.diff(times_ms(day)) < 0).any() else day)


def _window_values(rows: pa.RecordBatch, features: FeatureSet, history: History, keys: EntityKeys) -> Array:
    values = np.full((len(features.entity_features), len(rows)), np.nan, np.float32)
    if not len(values):
        return values
    windows, days, ids = EntityWindows(features, lateness_ms=0), times_ms(rows) // DAY_MS, _identities(rows)
    for payments in archived_payments(history, features, int(times_ms(rows).min())):
        if (day := times_ms(payments)[0] // DAY_MS) > days.max():
            break
        computed, wanted = windows.apply(windows.events(payments, keys))[0], np.flatnonzero(days == day)
        values[:, wanted] = computed[:, to_numpy(pc.index_in(ids[wanted], pa.array(_identities(payments))))]
    return values


def _identities(rows: pa.RecordBatch) -> Array:
    return fingerprints(rows["transaction_id"]) * 3 + fingerprints(rows["card_id"]) + times_ms(rows)
