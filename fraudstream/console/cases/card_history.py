"""A card's recent payments and figures, read from the aggregator's state in Redis."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from confluent_kafka import KafkaException

from fraudstream_aggregator.state import layout
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import REDIS_ERRORS, connect_redis
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import DAY_MS, HOUR_MS

_EVENT = np.dtype([("wide", np.int64, layout.WIDE_FIELDS), ("narrow", np.int32, layout.NARROW_FIELDS)])
_KINDS = {"merchant": layout.MERCHANT, "country": layout.COUNTRY, "device": layout.DEVICE}


@dataclass(frozen=True)
class Payment:
    """The state keeps only fingerprints of names. They still tell what was new to the card."""

    time_ms: int
    amount: float
    fingerprint: int
    new: list[str]


def spent(payments: Sequence[Payment], until_ms: int) -> dict[str, list[float]]:
    """The amounts of the hour and of the day up to a time, that time included. A refund is not spending."""
    return {
        name: [each.amount for each in payments if until_ms - span_ms < each.time_ms <= until_ms and each.amount >= 0]
        for name, span_ms in (("1 h", HOUR_MS), ("24 h", DAY_MS))
    }


class CardReader:
    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self._settings = kafka, kafka.settings
        self._partitions = kafka.partition_count(kafka.topics.transactions)
        # Loads the kernel by which a case finds its alerts among the payments, so that the first case opens fast.
        fingerprints(pa.array([""]))

    def read(self, card_id: str) -> list[Payment] | None:
        """In time order, or None if Redis does not answer. A case can be worked without it."""
        prefix = self._settings.bus.namespace
        with suppress(Unreachable, KafkaException):
            self._partitions = self._kafka.partition_count(self._kafka.topics.transactions)
        try:
            with closing(connect_redis(self._settings)) as redis:
                # Which partition has the card depends on the bank's producer, so each is asked.
                pipeline: Any = redis.pipeline(transaction=False)
                for partition in range(self._partitions):
                    pipeline.hget(f"{{{prefix}:{partition}}}:cards", card_id)
                return _payments(pipeline.execute())
        except (Unreachable, *REDIS_ERRORS):
            return None


def _payments(states: list[bytes | None]) -> list[Payment]:
    events = np.frombuffer(b"".join(state[8 * layout.STORED_FIELDS :] for state in states if state), _EVENT)
    # A card that has moved to another partition took a copy of its payments along.
    events = events[np.sort(np.unique(events["wide"][:, layout.ID], return_index=True)[1])]
    events = events[np.argsort(events["wide"][:, layout.TIME], kind="stable")]
    new: list[list[str]] = [[] for _ in events]
    for kind, column in _KINDS.items():
        for fingerprint, first in zip(*np.unique(events["narrow"][:, column], return_index=True), strict=True):
            if fingerprint and first:
                new[first].append(kind)
    return [
        Payment(wide[layout.TIME], wide[layout.AMOUNT] / layout.AMOUNT_SCALE, wide[layout.ID], kinds)
        for wide, kinds in zip(events["wide"].tolist(), new, strict=True)
    ]
