"""The whole fraud history at one time, which is saved beside a bundle for `score` and for a first promotion."""

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import CARD, UNKEYED, Entity, EntityKeys
from fraudstream_core.pan.cipher import TOKEN
from fraudstream_retrainer.fraud_history.outcomes import OutcomeReporter
from fraudstream_retrainer.fraud_history.reports import FraudReporter
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.control import ControlRecord, HistoryRecord


def history_snapshot(history: History, features: FeatureSet, keys: EntityKeys, now_ms: int) -> list[ControlRecord]:
    """Returns the control records from which a worker computes the set's `label_features` from `now_ms` on."""
    reporter = FraudReporter(features.report_windows, keys)
    reporter.add_history(history, now_ms)
    records = [*OutcomeReporter(history, keys).report(features.daily_entities, now_ms), *reporter.report(now_ms)]
    entities = {features.entities[feature.entity] for feature in features.label_features}
    if not (entities.difference(UNKEYED) or (CARD in entities and _has_tokens(history))):
        return records
    check = _key_check(keys)
    return [structs.replace(each, key_check=check) if isinstance(each, HistoryRecord) else each for each in records]


def has_same_key(snapshot: list[ControlRecord], keys: EntityKeys) -> bool:
    """Returns whether `keys` gives values the keys that they have in the snapshot."""
    return all(
        each.key_check == _key_check(keys) for each in snapshot if isinstance(each, HistoryRecord) and each.key_check
    )


def _key_check(keys: EntityKeys) -> str:
    return f"{keys.of_values(Entity(('',)), pa.array(['key check']))[0] & 0xFFFFFFFF:08x}"


def _has_tokens(history: History) -> bool:
    latest = history.transactions.scan(max(history.transactions.days(), default=0), ["card_id"])
    return any(pc.any(pc.match_substring_regex(rows["card_id"], TOKEN.pattern)).as_py() for rows in latest)
