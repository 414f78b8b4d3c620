"""Runs every kernel once. Compiling takes seconds, which a worker spends before it is given partitions."""

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.cards import Cards
from fraudstream_aggregator.stage import Aggregator
from fraudstream_schemas.decoding import decode_transactions
from fraudstream_scorer.releases import Releases

_PAYMENT = b'{"transaction_id":"t","event_time":"1970-01-01T00:00:00Z","amount":1,"card_id":"c","attributes":{"a":1}}'


def compile_aggregator(aggregator: Aggregator) -> None:
    cards = Cards(aggregator.plan)
    aggregator.aggregate(decode_transactions([_PAYMENT], 0), np.zeros(1, np.int64), [(cards, range(1))])
    states = cards.checkpoint(0, 1).states(0, 1)
    Cards(aggregator.plan, lambda _: states).slots(pa.array(["c"]))


def compile_scorer(releases: Releases) -> None:
    """Loading a model has scored its check rows, which leaves the reasons."""
    if latest := releases.latest():
        latest.model.contributions(latest.model.check_matrix)
