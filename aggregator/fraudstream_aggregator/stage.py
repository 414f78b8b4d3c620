"""The aggregator stage: it takes a batch of transactions, and returns the same rows with their features."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from fraudstream_aggregator.features import windows
from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet, WindowedFeature
from fraudstream_aggregator.features.entities import MERCHANT
from fraudstream_aggregator.features.transaction import transaction_features
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_schemas.columns import Array, with_columns
from fraudstream_schemas.validation import ValidatedBatch


class EntityValues(NamedTuple):
    """The entity windows of a batch, as `values[feature, row]`, and the rows whose windows may lack payments."""

    features: list[WindowedFeature]
    values: Array
    partial: Array


class Aggregator:
    """Adds features to transactions. They are float32, as models take them, except money or if `precise` is set."""

    def __init__(self, policy: FeaturePolicy, history: FraudHistory, precise: bool = False) -> None:
        self.policy, self.repeats = policy, 0
        self._history = history
        self._dtype = np.float64 if precise else np.float32
        self.use(policy.built_in)

    def use(self, features: FeatureSet) -> None:
        """Computes these features from now on, except for card windows that are longer than what a card keeps."""
        self.features = features
        self._history.use(features)
        self._card_features = [each for each in features.card_features if each.reach_ms <= self.policy.horizon_ms]
        self.plan = windows.Plan.of(self.policy, self._card_features)

    def aggregate(
        self,
        rows: ValidatedBatch,
        offsets: Array,
        partitions: Iterable[tuple[CardCache, range]],
        silent: Array | None = None,
        split_cards: Callable[[], Collection[str]] = frozenset,
        entities: EntityValues | None = None,
    ) -> ValidatedBatch:
        """Returns the rows with their features, after applying each range of them to its partition's cards.

        Repeats are dropped, and a reused id is rejected. `silent` rows only fill the windows. The cards that
        `split_cards` returns have history on another partition, so their rows are flagged `partial_history`.
        """
        batch, of_transaction = rows.batch, self.features.transaction_features
        events, card_ids = layout.Events.of(batch), batch["card_id"]
        windowed = self._card_features + self.features.label_features + (entities.features if entities else [])
        features = np.full((len(of_transaction) + len(windowed), len(batch)), np.nan)
        bounds = np.cumsum([len(of_transaction), len(self._card_features), len(self.features.label_features)])
        transaction_values, card_values, label_values, entity_values = np.split(features, bounds)
        slots, outcomes = np.empty(len(batch), np.int64), np.empty(len(batch), np.int8)
        for cards, span in partitions:
            slots[span.start : span.stop] = cards.slots(card_ids[span.start : span.stop])
            cards.apply(self.plan, events, slots, offsets, span, card_values, outcomes)
        if silent is not None:
            outcomes[silent] = windows.ALREADY_APPLIED

        times = events.wide[layout.TIME]
        if of_transaction:
            transaction_values[:] = transaction_features(batch, of_transaction, self.features.time_zone or "UTC")
        partial, versions = self._history.look_up(batch, times, {MERCHANT: events.merchants}, label_values)
        partial |= outcomes == windows.PARTIAL
        if split := split_cards():
            partial |= np.fromiter(map(split.__contains__, card_ids.to_pylist()), bool, len(batch))
        if entities:
            entity_values[:] = entities.values
            partial |= entities.partial
        names = of_transaction + [each.name for each in windowed]
        columns = dict(zip(names, features.astype(self._dtype, copy=False), strict=True))
        columns |= {each.name: features[row] for row, each in enumerate(windowed, len(of_transaction)) if each.is_money}
        rows = rows.with_batch(with_columns(batch, columns | {"partial_history": partial, "merchant_risk": versions}))

        self.repeats += int(np.count_nonzero(outcomes == windows.REPEAT))
        conflicts = outcomes == windows.CONFLICT
        rows = rows.rejecting(conflicts, "id_reused", "this card has an earlier, different transaction of this id")
        return rows.dropping(outcomes[~conflicts] > windows.PARTIAL)
