"""Gives archived rows the features that nothing had asked for when they were scored."""

import secrets
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import SecretStr

from fraudstream.console.errors import TooLarge
from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_retrainer.fraud_history.outcomes import OutcomeReporter
from fraudstream_retrainer.fraud_history.reports import FraudReporter
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import TRANSACTIONS, with_columns

# The most payments before the first day that are read to fill the windows.
MAX_EARLIER_ROWS = 10_000_000


def lacking_features(history: History, first_day: int, names: tuple[str, ...]) -> list[str]:
    """Returns the features that some row from this day on was archived without."""
    lacking: set[str] = set()
    for rows in history.transactions.scan(first_day, names) if names else ():
        lacking |= {name for name in names if name not in rows.schema.names or rows[name].null_count}
    return sorted(lacking)


def rows_with(settings: Settings, history: History, days: list[int], features: FeatureSet) -> Iterator[pa.RecordBatch]:
    """Yields the rows of each day, oldest first, with these features computed wherever they are lacking."""
    if not features.names:
        yield from map(history.rows, days)
        return
    reported = [each.name for each in features.report_features]
    replayed = features.with_names(name for name in features.names if name not in reported)
    # Nothing that is hashed here is stored, so any key will do, and a preview must not make the detector's.
    own = {"features": settings.features.with_features(list(replayed.names)), "entities": features.request().entities}
    path = FastPath(settings.model_copy(update=own | {"cards": CardPolicy(key=SecretStr(secrets.token_hex()))}))
    outcomes, reports = OutcomeReporter(history, path.keys), FraudReporter(features.report_windows, path.keys)
    reports.add_history(history, days[0])
    for day in _earlier_days(history, days[0], replayed):
        path.features(history.rows(day).select(TRANSACTIONS.names))
    for day in days:
        rows = history.rows(day)
        path.publish(outcomes.report(replayed.daily_entities, day))
        computed = path.features(rows.select(TRANSACTIONS.names))
        positions = pc.index_in(rows["transaction_id"], computed["transaction_id"])
        columns = {name: computed[name].take(positions) for name in replayed.names}
        if reported:
            columns |= zip(reported, map(pa.array, reports.values(features, rows).astype(np.float32)), strict=True)
        recorded = [name for name in columns if name in rows.schema.names]
        columns |= {name: pc.coalesce(rows[name].cast(columns[name].type), columns[name]) for name in recorded}
        yield with_columns(rows.drop_columns(recorded), columns)


def _earlier_days(history: History, first_day: int, features: FeatureSet) -> list[int]:
    if not (windows := features.card_features + features.entity_features):
        return []
    longest = max(windows, key=lambda each: each.reach_ms)
    days, rows = history.days(first_day - longest.reach_ms, first_day), 0
    for day in days:
        if (rows := rows + len(history.day_index(day).ids)) > MAX_EARLIER_ROWS:
            raise TooLarge(
                f"This cannot be previewed. The archive lacks {longest.name}, and its window has over "
                f"{MAX_EARLIER_ROWS:,} payments. Run the rule in shadow to count its hits."
            )
    return days
