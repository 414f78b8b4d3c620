"""Latency in an open loop: from when a payment was due to be sent until a reader sees its committed decision."""

import gc
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import numpy as np
import pyarrow as pa
from confluent_kafka import Message, TopicPartition

from benchmarks.streaming.contenders import Contender, Tuning
from benchmarks.streaming.harness import Harness
from benchmarks.streaming.loads import Load, bank_producer, fill, records, send
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import ControlRecord
from fraudstream_schemas.errors import FraudstreamError

LOW_RATE = 1_000
# Above this rate only one partition is read, so that the reader leaves the cores to the contender.
_READ_ALL_RATE = 20_000

# What to publish, by the second of the run.
Swaps = dict[int, list[ControlRecord]]


class Latency:
    """Each payment's wait, and their percentiles, in milliseconds."""

    def __init__(self, waits: Array) -> None:
        self.waits = waits
        self.p50, self.p99, self.p999 = np.percentile(waits, [50, 99, 99.9]).tolist()

    @classmethod
    def pooled(cls, runs: list["Latency"]) -> "Latency":
        """The percentiles of all the runs' payments, which a median of the runs' own would understate."""
        return cls(np.concatenate([each.waits for each in runs]))


class _Decision(msgspec.Struct):
    transaction_id: str
    model: str


def measure_latency(
    harness: Harness, contender: Contender, load: Load, tuning: Tuning | None, rate: int, seconds: float, swapping: bool
) -> Latency:
    """With `swapping`, a new model is made live each second."""
    rows, settling = harness.rows(load), rate * contender.settling_seconds
    warm = min(contender.warm_records, len(rows) // 4)
    paced = rows.slice(warm, settling + int(rate * seconds))
    review = harness.threshold(load, contender.alert_share) if swapping else 0
    swap_seconds = range(contender.settling_seconds, len(paced) // rate) if swapping else ()
    swaps = {second: harness.models.successor_records(second, review) for second in swap_seconds}
    with harness.running(contender, load, tuning, backlog=False) as running:
        kafka = running.kafka
        fill(kafka, rows[:warm])
        running.reach(warm)
        arrivals = _exchange(kafka, paced, rate, swaps, lambda: running.reach(warm + len(paced)))
    decode = msgspec.json.Decoder(_Decision).decode
    decided = [(decode(message.value() or b""), at) for at, messages in arrivals for message in messages]
    if swapping and len({decision.model for decision, _ in decided}) < 2:
        raise FraudstreamError("No new model was in force before the latency run ended")
    places = {name: place for place, name in enumerate(paced["transaction_id"].to_pylist()[settling:], settling)}
    waits = [at - places[each.transaction_id] / rate for each, at in decided if each.transaction_id in places]
    return Latency(1_000 * np.array(waits))


def _exchange(
    kafka: Kafka, rows: pa.RecordBatch, rate: int, swaps: Swaps, drain: Callable[[], None]
) -> list[tuple[float, list[Message]]]:
    """Sends on schedule, and returns the decisions with the seconds from the start at which they were read."""
    topics, (values, keys) = kafka.topics, records(rows)
    producer = bank_producer(kafka, linger_ms=0 if rate <= LOW_RATE else 5)
    producer.list_topics(topics.transactions)
    ends = list(kafka.offsets(topics.decisions).items())[: None if rate <= _READ_ALL_RATE else 1]
    arrivals, sent, drained, quiet_since = [], 0, None, 0.0
    with closing(kafka.consumer()) as reader, ThreadPoolExecutor(2) as background:
        reader.assign([TopicPartition(topics.decisions, *end) for end in ends])
        gc.disable()
        start = time.perf_counter()
        swapped = background.submit(_swap, kafka, swaps, start)
        # It ends once the contender has committed everything, however late, and the reader has had it all.
        while (now := time.perf_counter() - start) < quiet_since + 0.3 or not (drained and drained.done()):
            if (due := min(int(now * rate) + 1, len(values))) > sent:
                send(producer, topics.transactions, values[sent:due], keys[sent:due])
                sent = due
            elif sent == len(values):
                drained = drained or background.submit(drain)
            if messages := reader.consume(50_000, 0.001):
                arrivals.append((time.perf_counter() - start, messages))
            if messages or not (drained and drained.done()):
                quiet_since = now
        gc.enable()
    swapped.result()
    drained.result()
    return arrivals


def _swap(kafka: Kafka, swaps: Swaps, start: float) -> None:
    for second, swap in swaps.items():
        time.sleep(max(0, start + second - time.perf_counter()))
        publish_control(kafka, swap)
