"""The traffic that contenders are given: simulated payments, each card's in time order."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import Producer

from fraudstream_core.kafka.cluster import Kafka
from fraudstream_producer.simulator.scenario_schema import Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.columns import TIME, TRANSACTIONS, pack_texts, slices, times_ms, to_numpy
from fraudstream_schemas.events import Transaction
from fraudstream_schemas.time import DAY_MS

# The models learn from these days, and every load begins after them.
TRAINING = Scenario(name="training", cards=5_000, days=56)
_REFUND_SHARE = 0.01
# Flattens the top of the skewed mix, so that the busiest card stays under `features.max_card_events`.
_ZIPF_OFFSET = 20


@dataclass(frozen=True)
class Load:
    name: str
    title: str
    cards: int
    days: int
    skewed: bool = False
    # Whether every payment has a device and an e-mail address.
    with_keys: bool = False

    def shrunk(self, times: int) -> "Load":
        return replace(self, cards=self.cards // times)

    def rows(self) -> pa.RecordBatch:
        rows = simulate(Scenario(name=self.name, cards=self.cards, days=self.days)).whole()
        rng, amounts = np.random.default_rng(0), to_numpy(rows["amount"])
        changed = {
            "event_time": pa.array(times_ms(rows) + TRAINING.days * DAY_MS, TIME),
            "amount": np.where(rng.random(len(rows)) < _REFUND_SHARE, -amounts, amounts),
        }
        if self.skewed:
            weights = 1 / (np.arange(self.cards) + _ZIPF_OFFSET)
            cards = rng.choice(self.cards, len(rows), p=weights / weights.sum())
            changed["card_id"] = pc.binary_join_element_wise("c", pc.cast(cards, pa.string()), "-")
        if self.with_keys:
            changed["device_id"] = pc.coalesce(
                rows["device_id"], pc.binary_join_element_wise("d", rows["card_id"], "-")
            )
            emails = pc.binary_join_element_wise(rows["card_id"], "example.com", "@")
            changed["texts"] = pack_texts({"email": emails}, len(rows))
        return pa.record_batch([changed.get(name, rows[name]) for name in TRANSACTIONS.names], schema=TRANSACTIONS)


FEW = Load("5k", "5,000 cards", 5_000, 400)
# Three cards in four pay on a given day, so a million of these are seen.
MILLION = Load("1m", "A million cards", 1_330_000, 1)
SKEWED = Load("skewed", "Skewed mix", 100_000, 13, skewed=True)
# Long enough for the 30-day windows to fill.
BANK = Load("100k", "100,000 cards", 100_000, 33)
LOADS = (FEW, MILLION, SKEWED, BANK)
CHECKED = Load("checked", "The check", 2_000, 8, skewed=True)


def records(rows: pa.RecordBatch) -> tuple[list[bytes], list[str]]:
    """The values and keys."""
    return encode(to_structs(Transaction, rows)), rows["card_id"].to_pylist()


def send(producer: Producer, topic: str, values: list[bytes], keys: list[str]) -> None:
    deque(map(producer.produce, repeat(topic), values, keys), maxlen=0)


def bank_producer(kafka: Kafka, linger_ms: int = 5) -> Producer:
    """It compresses nothing, as is the default of Kafka's clients."""
    return kafka.producer(**{"compression.type": "none", "linger.ms": linger_ms})


def fill(kafka: Kafka, rows: pa.RecordBatch) -> None:
    producer, topic = bank_producer(kafka), kafka.topics.transactions
    for part in slices(rows, 100_000):
        encoded = records(part)
        producer.flush()
        send(producer, topic, *encoded)
    producer.flush()
