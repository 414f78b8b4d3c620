"""Reads a card's recent payments from the aggregator's state in Redis."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.state.redis_store import CardHistory, read_card_history
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import REDIS_ERRORS, connect_redis
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import DAY_MS, HOUR_MS


@dataclass(frozen=True)
class Payment:
    """A past payment. `fingerprint` hashes its id, and `new` says which of merchant, country and device were new."""

    time_ms: int
    amount: float
    fingerprint: int
    new: list[str]


def recent_amounts(payments: Sequence[Payment], until_ms: int) -> dict[str, list[float]]:
    """Returns the amounts of the last hour and the last day up to and including `until_ms`, without refunds."""
    return {
        name: [each.amount for each in payments if until_ms - span_ms < each.time_ms <= until_ms and each.amount >= 0]
        for name, span_ms in (("1 h", HOUR_MS), ("24 h", DAY_MS))
    }


class CardHistoryReader:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self._settings = kafka, kafka.settings
        self._partitions = kafka.partition_count(kafka.topics.transactions)
        # Loads the compiled hash function now, so that the first case opens fast.
        fingerprints(pa.array([""]))

    def read(self, card_id: str) -> list[Payment] | None:
        """Returns the card's payments in time order, or None if Redis does not answer."""
        with suppress(Unreachable):
            self._partitions = self._kafka.partition_count(self._kafka.topics.transactions)
        try:
            with closing(connect_redis(self._settings)) as redis:
                return _payments(read_card_history(redis, self._settings.bus.namespace, self._partitions, card_id))
        except (Unreachable, *REDIS_ERRORS):
            return None


def _payments(history: CardHistory) -> list[Payment]:
    new: list[list[str]] = [[] for _ in history.times_ms]
    for kind, column in (("merchant", history.merchants), ("country", history.countries), ("device", history.devices)):
        for fingerprint, first in zip(*np.unique(column, return_index=True), strict=True):
            if fingerprint and first:
                new[first].append(kind)
    columns = history.times_ms.tolist(), history.amounts.tolist(), history.transaction_ids.tolist()
    return list(map(Payment, *columns, new))
