"""The servers, the filled topics, and one contender at a time running on them."""

import json
import logging
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow as pa
from confluent_kafka import TopicPartition

from benchmarks.streaming import peers
from benchmarks.streaming.contenders import BARE, COLUMNAR, STREAMS, WITHOUT_REDIS, Contender, Tuning
from benchmarks.streaming.loads import Load, fill
from benchmarks.streaming.models import Models
from fraudstream.run.roles import start_roles
from fraudstream.sandbox.processes import Child
from fraudstream.sandbox.servers import Sandbox, kafka_server, redis_server
from fraudstream.settings import load_settings
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.topics import Topics

log = logging.getLogger(__name__)

_STALL_SECONDS = 180
_BROKER = {
    # The Java client's back-to-back transactions are retried in the broker, by default after 20 ms.
    "add.partitions.to.txn.retry.backoff.ms": 1,
    # A finished run's output goes at once, and is not written to disk during the next run.
    "log.segment.delete.delay.ms": 0,
}


@dataclass(frozen=True)
class Running:
    contender: Contender
    kafka: Kafka
    children: list[Child]
    # Those whose CPU and memory count as the contender's.
    processes: list[psutil.Process]

    def progress(self) -> Iterator[int]:
        """The number of records committed, 50 times a second. Offsets cost far less to watch than outputs."""
        last, moved_at = 0, time.monotonic()
        while all(each.running for each in self.children) and time.monotonic() - moved_at < _STALL_SECONDS:
            committed = sum(self.kafka.committed("aggregator", self.kafka.topics.transactions).values())
            if committed != last:
                last, moved_at = committed, time.monotonic()
            yield committed
            time.sleep(0.02)
        logs = "\n".join(each.log.read_text()[-3_000:] for each in self.children)
        raise FraudstreamError(f"{self.contender.title} has stopped:\n{logs}")

    def reach(self, records: int) -> None:
        next(committed for committed in self.progress() if committed >= records)


@contextmanager
def open_harness(models: Models) -> Iterator["Harness"]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="fraudstream-")))
        servers = Sandbox(kafka_server(folder, properties=_BROKER), redis_server(folder))
        for server in (servers.kafka, servers.redis):
            server.start()
            stack.callback(server.kill)
        yield Harness(servers, models, folder)


class Harness:
    def __init__(self, servers: Sandbox, models: Models, folder: Path) -> None:
        self.models, self.broker = models, psutil.Process(servers.kafka.child.process.pid)
        self.rows: Callable[[Load], pa.RecordBatch] = cache(Load.rows)
        self.threshold, self._filled = cache(self._threshold), cache(self._fill)
        self._servers, self._folder, self._numbers = servers, folder, count()
        self._model_file = folder / "model.json"
        self._model_file.write_bytes(models.common.model)

    @contextmanager
    def running(
        self, contender: Contender, load: Load, tuning: Tuning | None, backlog: bool = True, features: bool = False
    ) -> Iterator[Running]:
        """A new installation. Its input holds the whole load if `backlog`, and else nothing yet."""
        name = f"run-{next(self._numbers):03}"
        kafka = self._installation(name, contender, {"transactions": self._filled(load)} if backlog else {})
        with closing(kafka.consumer()) as consumer:
            # This waits for a new broker's group coordinator, which the admin client does not.
            consumer.committed([TopicPartition(kafka.topics.transactions, 0)], _STALL_SECONDS)
        # A new Redis, so that the last run's memory does not count.
        self._servers.redis.kill()
        self._servers.redis.start()
        with ExitStack() as stack:
            children = []
            for number in range(contender.processes):
                children.append(self._start(contender, kafka, load, tuning, backlog, features, f"{name}-{number}"))
                stack.callback(children[-1].stop, grace_seconds=0)
            counted = children if contender in WITHOUT_REDIS else [*children, self._servers.redis.child]
            yield Running(contender, kafka, children, [psutil.Process(each.process.pid) for each in counted])
        own = [topic for topic in kafka.admin.list_topics().topics if name in topic]
        for deleted in kafka.admin.delete_topics(own).values():
            deleted.result()

    def _start(
        self,
        contender: Contender,
        kafka: Kafka,
        load: Load,
        tuning: Tuning | None,
        backlog: bool,
        features: bool,
        name: str,
    ) -> Child:
        settings, models = kafka.settings, self.models
        output = self._folder / f"{name}.log"
        if contender in (BARE, COLUMNAR):
            loop = f"benchmarks.streaming.{contender.name}_loop"
            return Child([sys.executable, "-m", loop], output, settings.environment())
        if tuning is None:
            share = contender.alert_share
            review = self.threshold(load, share) if share else None
            publish_control(kafka, models.common_records() if review is None else models.default_records(review))
            return start_roles(settings, output, "aggregator", "scorer")
        job = asdict(tuning) | {
            "kafka": settings.kafka,
            "group": kafka.group("aggregator"),
            "transactions": kafka.topics.transactions,
            "decisions": kafka.topics.decisions,
            "model_file": str(self._model_file),
            "model": models.common.version,
            "state": str(self._folder / f"{name}-state"),
            "with_features": features,
        }
        if contender != STREAMS:
            return Child([*peers.quix_command(), json.dumps(job)], output)
        collector = "-XX:+UseParallelGC" if backlog else "-XX:+UseG1GC"
        return Child([*peers.streams_command(), collector, "peer.Job", json.dumps(job)], output)

    def _installation(self, name: str, contender: Contender, shared: dict[str, str]) -> Kafka:
        topics = {field: f"{name}.{field}" for field in Topics.model_fields} | shared
        features = {"extra": contender.extra_features}
        if not contender.alert_share:
            features["base"] = tuple(self.models.common.manifest.inputs.features)
        names = {"home": self._folder / name, "topics": topics, "bus": {"namespace": name}}
        if contender.extra_features:
            names |= {"entities": {"email": ["email"]}, "cards": {"key": secrets.token_hex(16)}}
        kafka = Kafka(load_settings(**self._servers.addresses, **names, features=features))
        create_topics(kafka)
        return kafka

    def _fill(self, load: Load) -> str:
        rows, kafka = self.rows(load), self._installation(f"load-{load.name}", BARE, {})
        log.info("%s: sending %s payments of %s cards", load.title, len(rows), len(rows["card_id"].unique()))
        fill(kafka, rows)
        return kafka.topics.transactions

    def _threshold(self, load: Load, alert_share: float) -> float:
        return 0.0 if alert_share == 1 else self.models.threshold(self.rows(load), alert_share)
