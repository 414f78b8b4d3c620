"""A detector on real servers, driven as its users drive it."""

import json
import secrets
import sys
import time
from concurrent.futures import wait
from contextlib import ExitStack

import pyarrow as pa
from confluent_kafka import TopicPartition

from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.topics import Topics
from tests.support.processes import run_module, start_module


def eventually(check, seconds=120):
    """Waits until the check gives something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


def wait_for_log(child, words):
    """Waits until the words are in its log. A child that has ended without them will never say them."""
    eventually(lambda: not child.running or words in child.log.read_text())
    assert words in child.log.read_text()


def cli(*arguments, environment=None, fork=True):
    """Runs a command to its end, in a new interpreter unless `fork`."""
    return run_module(["fraudstream", *arguments], environment, fork)


def isolated_settings(servers, folder, bus=None, **others):
    """Settings, as plain values, under which an installation has topics, groups and Redis keys of its own."""
    name = f"test-{secrets.token_hex(4)}"
    topics = {field: f"{name}.{field}" for field in Topics.model_fields}
    bus = {"namespace": name, "partitions": 3} | (bus or {})
    return servers | {"home": str(folder / "home"), "topics": topics, "bus": bus} | others


def isolated_detector(servers, folder, bus=None, **others):
    """A detector with its own topics. They are deleted at the end, since each one slows every client's start."""
    detector = Detector(Settings(**isolated_settings(servers, folder, bus, **others)), folder)
    admin, topics = detector.kafka.admin, [plan.name for plan in detector.kafka.plans.values()]
    detector.callback(lambda: wait(admin.delete_topics(topics, request_timeout=5).values()))
    return detector


class Detector(ExitStack):
    def __init__(self, settings, folder, with_topics=True):
        super().__init__()
        self.settings, self.folder, self.children = settings, folder, []
        self.kafka, self.topics = Kafka(settings), settings.topics
        if with_topics:
            create_topics(self.kafka)

    @property
    def redis(self):
        return connect_redis(self.settings)

    def change(self, **settings):
        """For the roles and commands that start from now on."""
        self.settings = self.settings.model_copy(update=settings)
        self.kafka = Kafka(self.settings)

    def start(self, *roles, fork=True):
        """Starts `fraudstream run`, in a new interpreter unless `fork`."""
        return self._start(["fraudstream", "run", *roles], self._next_log(roles), self.settings.environment(), fork)

    def start_with_failpoints(self, *roles, failpoint="", environment=None):
        """As `start`, but the child has a `failpoint`: see `tests.faults.failpoints`."""
        log = self._next_log(roles)
        (file := log.with_suffix(".failpoint")).write_text(failpoint)
        variables = self.settings.environment() | (environment or {})
        child = self._start(["tests.faults.failpoints", file, *roles], log, variables)
        child.failpoint = file
        return child

    def _next_log(self, roles):
        return self.folder / f"{len(self.children)}-{roles[0]}.log"

    def _start(self, arguments, log, environment, fork=True):
        self.children.append(child := start_module(arguments, log, environment, fork))
        self.callback(lambda: (child.stop(0), print(log.read_text(), file=sys.stderr)))
        return child

    def cli(self, *arguments):
        return cli(*arguments, environment=self.settings.environment())

    def publish(self, records):
        publish_control(self.kafka, records)

    def send(self, payments, topic=None, **producer_options):
        """Dictionaries go as JSON keyed by their card, and bytes as they are."""
        producer = self.kafka.producer(**producer_options)
        for each in payments:
            value, key = (json.dumps(each), each.get("card_id")) if isinstance(each, dict) else (each, None)
            producer.produce(topic or self.topics.transactions, value, key)
        assert producer.flush(30) == 0

    def replay(self, stream, warm_from_ms=0, decide_from_ms=0):
        return Replay(self.kafka, Backfill, Pace(), warm_from_ms, decide_from_ms).run(
            stream, self.settings.label_delay.ms
        )

    def read(self, topic):
        return [json.loads(message.value) for message in self.kafka.read_all(topic) if message.value]

    def wait_for(self, topic, count):
        return eventually(lambda: len(records := self.read(topic)) >= count and records)

    def drain(self, seconds=120):
        """Waits until the aggregators have committed all that was sent."""

        def drained():
            committed = self.kafka.committed("aggregator", self.topics.transactions)
            ends = self.kafka.offsets(self.topics.transactions)
            return all(committed.get(partition, 0) >= end for partition, end in ends.items())

        eventually(drained, seconds)

    def scored_batches(self):
        for message in self.kafka.read_all(self.topics.features):
            if headers.numbers(message).get(headers.SCORED):
                yield from_arrow(message.value)

    def features(self):
        """The scored rows of the features topic, by id."""
        return {row["transaction_id"]: row for batch in self.scored_batches() for row in pa.table(batch).to_pylist()}

    def cli_json(self, *arguments):
        """The result of a command that must succeed."""
        done = self.cli(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def delete_records(self, topic):
        """As retention does, with all that the topic holds."""
        ends = [TopicPartition(topic, *end) for end in self.kafka.offsets(topic).items()]
        for deleted in self.kafka.admin.delete_records(ends).values():
            deleted.result()

    def stored_offsets(self):
        """How far Redis reflects each partition of the transactions topic."""
        redis, namespace = self.redis, self.settings.bus.namespace
        partitions = self.kafka.partitions(self.topics.transactions)
        return {each: int(redis.hget(f"{{{namespace}:{each}}}:marker", "offset") or 0) for each in partitions}

    def checkpointed(self):
        self.drain()
        eventually(lambda: self.stored_offsets() == self.kafka.offsets(self.topics.transactions))
