"""Compiles the kernels that every worker uses, which in a new checkout each child process would otherwise do."""

import numpy as np

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.validation import ValidatedBatch
from tests.support.card_numbers import KEY, VISA
from tests.support.rows import batch_of, payment


def compile_kernels(model, folder):
    """Tokenises, aggregates, stores, reloads, scores and explains a few payments."""
    one = batch_of([payment(VISA, card=VISA, merchant_id=f"{VISA}-1", attributes={"risk": 1})])
    one = CardTokens(CardPolicy(key=KEY), folder).tokenise(one)
    path = FastPath(settings := Settings.model_construct())
    path.publish(model.records("first"))
    for batch in (one, batch_of([payment(number, number, amount=1 + number) for number in range(500)])):
        path.decide(path.features(batch)).alerts()

    aggregator = Aggregator(settings.features, path.fraud_history)
    cards = CardCache(aggregator.plan)
    aggregator.aggregate(ValidatedBatch.whole(one), np.array([0]), [(cards, range(1))])
    stored = cards.checkpoint(0, 1).states(0, 1)
    CardCache(aggregator.plan, lambda _: stored).slots(one["card_id"])
    FastPath(Settings.model_construct(features=FeaturePolicy(extra=("merchant_distinct_cards_1h",)))).features(one)
