"""Recovery with default settings: `python -m benchmarks.recovery resume|rebuild|memory`."""

import argparse
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from fraudstream.offline.files import FirstModel, train_file
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_retrainer.training.trainer import TrainingPolicy
from tests.faults.infrastructure import Infrastructure
from tests.faults.traffic import send, traffic
from tests.support.detector import Detector, wait_for_log

FUSED = ("aggregator", "scorer")
MILLION = 1_000_000


def resume(infra: Infrastructure, model: FirstModel) -> None:
    """Times a kill at 2,000 transactions a second, until every partition has decided one that was sent after it."""
    for workers, moment in product((1, 2), ("at random", "in a transaction")):
        with _installed(infra, model) as detector:
            seconds = _resume_seconds(detector, workers, moment)
        print(f"killed {moment}, {'restarted' if workers == 1 else 'another takes over'}: {seconds:.1f} s")


def _resume_seconds(detector: Detector, workers: int, moment: str) -> float:
    kafka, topic = detector.kafka, detector.topics.transactions
    records, producer = traffic(1, MILLION, 10_000), kafka.producer()

    def flow_until(condition: Callable[[], bool]) -> None:
        while not condition():
            send(producer, topic, islice(records, 200))
            time.sleep(0.1)

    started = [detector.start_with_failpoints(*FUSED) for _ in range(workers)]
    for worker in started:
        wait_for_log(worker, "works on")
    steady_at, victim = time.monotonic() + 3, started[0]
    flow_until(lambda: time.monotonic() > steady_at)
    if moment == "at random":
        victim.process.send_signal(signal.SIGKILL)
    else:
        victim.failpoint.write_text("outputs-sent SIGKILL")
    flow_until(lambda: not victim.running)
    killed_at, ends = time.monotonic(), kafka.offsets(topic)
    if workers == 1:
        detector.start(*FUSED)
    flow_until(lambda: all(offset > ends[number] for number, offset in kafka.committed("aggregator", topic).items()))
    return time.monotonic() - killed_at


def rebuild(infra: Infrastructure, model: FirstModel) -> None:
    """Times a first run and a rebuild, from the assignment of partitions until Redis holds every transaction."""
    with _installed(infra, model) as detector:
        producer = detector.kafka.producer()
        count = send(producer, detector.topics.transactions, traffic(1, MILLION, 10_000))
        producer.flush()
        for work in ("first scored", "rebuilt into an empty Redis"):
            detector.redis.flushall()
            worker = detector.start(*FUSED)
            wait_for_log(worker, "works on")
            started = time.monotonic()
            detector.checkpointed()
            seconds = time.monotonic() - started
            print(f"{work}: {seconds:.1f} s, {count / seconds:,.0f} a second")
            worker.stop()


def memory(infra: Infrastructure, model: FirstModel) -> None:
    """Prints memory over ten million transactions in two years, from 20,000 cards that keep being replaced."""
    with _installed(infra, model) as detector:
        worker, producer = psutil.Process(detector.start(*FUSED).process.pid), detector.kafka.producer()
        records, redis = traffic(1, 10 * MILLION, 20_000, days=730), detector.redis
        print("transactions | worker MB | Redis MB | cards in Redis")
        for millions in range(1, 11):
            send(producer, detector.topics.transactions, islice(records, MILLION))
            producer.flush()
            detector.checkpointed()
            cards = sum(map(redis.hlen, redis.scan_iter("{*}:cards", count=10_000)))
            used: Any = redis.info("memory")["used_memory"]
            print(
                f"{millions} million | {worker.memory_info().rss / 1e6:.0f} | {used / 1e6:.0f} | {cards:,}", flush=True
            )


@contextmanager
def _installed(infra: Infrastructure, model: FirstModel) -> Iterator[Detector]:
    with redirect_stderr(StringIO()), infra.detector() as detector:
        detector.publish(model.records("first"))
        yield detector


def main() -> None:
    measures = {measure.__name__: measure for measure in (resume, rebuild, memory)}
    parser = argparse.ArgumentParser("python -m benchmarks.recovery")
    parser.add_argument("measure", choices=measures)
    measure = measures[parser.parse_args().measure]
    stream = simulate(Scenario(name="small", cards=300, days=60, fraud=(Fraud(pattern="stolen-cards", incidents=50),)))
    with (
        TemporaryDirectory(prefix="fraudstream-") as folder,
        Infrastructure(Path(folder), short_timeouts=False) as infra,
    ):
        model = train_file(
            stream,
            Settings.model_construct(training=TrainingPolicy(discover=False)),
            Path(folder),
            int(stream.times[-1]),
            lambda rows: None,
        )
        measure(infra, model)


if __name__ == "__main__":
    main()
