"""What HTTP adds to a decision's latency over Kafka, at 200 a second: `python -m benchmarks.http_decision`.

The two ways take turns against the same worker and console. Latency counts from when a payment was due to be sent.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import msgspec
import numpy as np
from confluent_kafka import TopicPartition

from benchmarks.small_detector import running_console
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.events import Transaction

RATE, TURN_SECONDS, WARM_UP_TURNS, TURNS = 200, 5, 3, 5


def _when_due(payments: list[Transaction]) -> Iterator[tuple[float, Transaction]]:
    start = time.perf_counter() + 0.3
    for number, payment in enumerate(payments):
        due = start + number / RATE
        time.sleep(max(0, due - time.perf_counter()))
        yield due, payment


def _over_kafka(kafka: Kafka, payments: list[Transaction]) -> list[float]:
    producer, topic, due_times = kafka.producer(**{"linger.ms": 0}), kafka.topics.decisions, {}
    producer.list_topics(kafka.topics.transactions)

    def latency() -> float:
        message = consumer.poll(30)
        return time.perf_counter() - due_times[msgspec.json.decode(message.value())["transaction_id"]]

    with closing(kafka.consumer()) as consumer, ThreadPoolExecutor(1) as pool:
        consumer.assign([TopicPartition(topic, *end) for end in kafka.offsets(topic).items()])
        latencies = pool.submit(lambda: [latency() for _ in payments])
        for due, payment in _when_due(payments):
            due_times[payment.transaction_id] = due
            producer.produce(kafka.topics.transactions, msgspec.json.encode(payment), payment.card_id)
        return latencies.result()


def _over_http(address: str, token: str, payments: list[Transaction]) -> list[float]:
    thread = threading.local()

    def latency(due: float, payment: Transaction) -> float:
        headers = {"Authorization": f"Bearer {token}"}
        thread.client.request("POST", "/v1/decisions?deadline_ms=30000", msgspec.json.encode(payment), headers)
        response = thread.client.getresponse()
        assert response.read() and response.status == 200
        return time.perf_counter() - due

    with ThreadPoolExecutor(64, initializer=lambda: setattr(thread, "client", HTTPConnection(address))) as pool:
        answers = [pool.submit(latency, *each) for each in _when_due(payments)]
    return [answer.result() for answer in answers]


def main() -> None:
    with running_console() as (kafka, token, rest):
        payments = to_structs(Transaction, rest.whole())
        ways = {"Kafka": partial(_over_kafka, kafka), "HTTP": partial(_over_http, kafka.settings.listen, token)}
        latencies: dict[str, list[float]] = {name: [] for name in ways}
        for turn in range(WARM_UP_TURNS + TURNS):
            for name, way in ways.items():
                measured = way([next(payments) for _ in range(RATE * TURN_SECONDS)])
                latencies[name] += measured if turn >= WARM_UP_TURNS else []
    rows = {name: 1000 * np.percentile(seconds, [50, 90, 99]) for name, seconds in latencies.items()}
    print(f"{len(latencies['HTTP']):,} payments each way.\n\n| Way | p50 | p90 | p99 |\n|---|---|---|---|")
    for name, figures in (rows | {"Added": rows["HTTP"] - rows["Kafka"]}).items():
        print(f"| {name} | {' | '.join(f'{figure:.1f} ms' for figure in figures)} |")


if __name__ == "__main__":
    main()
