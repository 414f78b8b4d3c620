"""An installation's Kafka cluster: its clients, its topics and their offsets."""

import time
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import Future
from contextlib import closing
from difflib import get_close_matches
from functools import cached_property
from typing import Any, NoReturn

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from fraudstream.settings import Settings
from fraudstream_core.connection_errors import kafka_advice
from fraudstream_core.kafka.config import check_clients, new_client, partitioner_of, why_unreachable
from fraudstream_core.kafka.size_limits import SizeLimits
from fraudstream_core.kafka.topics import LARGE_RECORDS, TopicPlan, known_brokers, replication_choices, topic_plans
from fraudstream_schemas.errors import BadSetting, Unreachable

TIMEOUT_SECONDS = 10
# How soon we look again for partitions that have been added.
RECOUNT_SECONDS = 2
# Longer than Kafka takes to abort the transaction of a dead process of ours.
_OPEN_TRANSACTION_SECONDS = 30

GRANT = "`fraudstream acls` lists what to allow"

_NO_LEADER = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError._TRANSPORT,
    KafkaError.NOT_COORDINATOR,
    KafkaError._WAIT_COORD,
    # On a new broker, the first question about a group is never answered.
    KafkaError._TIMED_OUT,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
)
_OTHER_REPLICATION = (KafkaError.INVALID_REPLICATION_FACTOR, KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)


class Kafka:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.topics = settings, settings.topics
        self.plans = topic_plans(settings)
        self.history_topic = self.plans["history"].name
        self._askers: dict[str, Consumer] = {}
        self._counts: dict[str, tuple[float, int]] = {}

    def group(self, role: str) -> str:
        return f"{self.settings.bus.namespace}.{role}"

    def producer(self, **options: Any) -> Producer:
        fitting = self.size_limits.batch_bytes()
        batch_size = min(fitting, int(self.settings.bus.client.get("batch.size", fitting)))
        return new_client(Producer, self.settings, {"batch.size": batch_size} | options)

    def consumer(self, role: str = "reader", **options: Any) -> Consumer:
        return new_client(Consumer, self.settings, {"group.id": self.group(role)} | options)

    @cached_property
    def admin(self) -> AdminClient:
        check_clients(self.settings)
        return new_client(AdminClient, self.settings, {})

    @cached_property
    def size_limits(self) -> SizeLimits:
        check_clients(self.settings)
        return SizeLimits(self.settings, self._described_size_limits)

    def partitions(self, topic: str) -> list[int]:
        if not (found := self._metadata(topic).topics.get(topic)) or not found.partitions:
            self._refuse_without(topic)
        return sorted(found.partitions)

    def partition_count(self, topic: str) -> int:
        """Cheap enough to ask for each batch, and never more than a few seconds old."""
        expires_at, count = self._counts.get(topic, (0.0, 0))
        if time.monotonic() >= expires_at:
            count = len(self.partitions(topic))
            self._counts[topic] = time.monotonic() + RECOUNT_SECONDS, count
        return count

    def partitions_of(self, keys: list[str], count: int) -> list[int]:
        """Where our producers would send each key."""
        partitioner = partitioner_of(self.settings)
        return [partitioner(key.encode(), count) for key in keys]

    def topic_id(self, topic: str) -> str:
        topics = TopicCollection([topic])
        described = self._ask(lambda admin: admin.describe_topics(topics, request_timeout=TIMEOUT_SECONDS))
        return str(described[topic].topic_id)

    def offsets(self, topic: str, end: bool = True) -> dict[int, int]:
        """Each partition's next offset, or else its first."""
        spec = OffsetSpec.latest() if end else OffsetSpec.earliest()
        asked = {TopicPartition(topic, partition): spec for partition in self.partitions(topic)}
        answers = self._ask(lambda admin: admin.list_offsets(asked, request_timeout=TIMEOUT_SECONDS))
        return {place.partition: answer.offset for place, answer in answers.items()}

    def committed(self, role: str, topic: str) -> dict[int, int]:
        return {place.partition: place.offset for place in self.commits(role, topic)}

    def commits(self, role: str, topic: str) -> list[TopicPartition]:
        """Asked through a consumer that joins nothing: the admin client crashes if the coordinator has moved."""
        places = [TopicPartition(topic, partition) for partition in self.partitions(topic)]

        def ask() -> list[TopicPartition]:
            # It need not wait for open transactions.
            asker = self._askers.get(role) or self.consumer(role, **{"isolation.level": "read_uncommitted"})
            answers = self._askers.setdefault(role, asker).committed(places, TIMEOUT_SECONDS)
            if error := next(filter(None, (place.error for place in answers)), None):
                raise KafkaException(error)
            return [place for place in answers if place.offset >= 0]

        return self._once_led(ask)

    def backlog(self, role: str, topic: str) -> int:
        """The offsets from the first record that the role has yet to commit. Commit markers alone are no backlog."""
        ends, backlog = self.offsets(topic), 0
        for partition, start in (self.offsets(topic, end=False) | self.committed(role, topic)).items():
            with closing(self.read_all(topic, {partition: start})) as waiting:
                if (first := next(waiting, None)) is not None:
                    backlog += max(1, ends[partition] - (first.offset() or 0))
        return backlog

    def members(self, role: str) -> int:
        group = self.group(role)
        try:
            groups = self._ask(lambda admin: admin.describe_consumer_groups([group], request_timeout=2))
            return len(groups[group].members)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.GROUP_ID_NOT_FOUND:
                return 0
            raise

    def reader(self, *topics: str, **options: Any) -> Consumer:
        """A consumer at the start of every partition, in no group."""
        consumer = self.consumer(**{"auto.offset.reset": "earliest"} | options)
        places = [(topic, partition) for topic in topics for partition in self.partitions(topic)]
        consumer.assign([TopicPartition(*place, OFFSET_BEGINNING) for place in places])
        return consumer

    def read_all(
        self, topic: str, starts: Mapping[int, int] | None = None, await_open: bool = False
    ) -> Generator[Message]:
        """Every committed record that the topic holds now, or those from `starts` in its partitions.

        An open transaction hides all that follows its first record. With `await_open` this waits for it to end, as
        does any read of the control topic, since changes are built on what it finds.
        """
        ends, await_open, held_up = self.offsets(topic), await_open or topic == self.topics.control, set[int]()
        starts = dict.fromkeys(ends, 0) if starts is None else starts
        if not (unfinished := {partition for partition, start in starts.items() if start < ends[partition]}):
            return
        consumer = self.consumer("reader", **{"auto.offset.reset": "earliest", "enable.partition.eof": True})
        consumer.assign([TopicPartition(topic, each, starts[each] or OFFSET_BEGINNING) for each in unfinished])
        try:
            while unfinished:
                if (first := consumer.poll(_OPEN_TRANSACTION_SECONDS if held_up else TIMEOUT_SECONDS)) is None:
                    if held_up & unfinished:
                        raise Unreachable(f"An open transaction holds up {topic}. Try again when it has ended.")
                    raise Unreachable(f"Kafka at {self.settings.kafka} stopped answering")
                for message in (first, *consumer.consume(10_000, 0)):
                    partition, ended = message.partition() or 0, at_end(message)
                    if (message.offset() or 0) >= ends[partition] or (ended and not await_open):
                        unfinished.discard(partition)
                    elif ended:
                        held_up.add(partition)
                    else:
                        yield message
        finally:
            consumer.close()

    def missing_topics(self) -> list[TopicPlan]:
        """Those that do not exist, or that this user may not see."""
        existing = self._metadata().topics
        return [plan for plan in self.plans.values() if plan.name not in existing]

    def absence(self, topic: str) -> tuple[str, str]:
        """Why a topic cannot be seen, and how to mend that."""
        asked = self.admin.describe_topics(TopicCollection([topic]), request_timeout=TIMEOUT_SECONDS)
        if (error := asked[topic].exception()) and error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return f"does not let this user see the topic {topic}", f"Check the name. {GRANT}"
        plan = next((plan for plan in self.plans.values() if plan.name == topic), None)
        if not plan or plan.ours:
            return f"has no topic {topic}", "`fraudstream run` creates it"
        alike = get_close_matches(topic, self._metadata().topics.keys() - {p.name for p in self.plans.values()}, 1, 0.8)
        return f"has no topic {topic}", (
            f"Correct {plan.setting}{f' (is it {alike[0]}?)' if alike else ''}. "
            "A topic under a name of yours is created only if bus.own_topics lists it"
        )

    def create_topics(self) -> None:
        """Creates those of ours that are missing, if all of the bank's are there. It changes none that exists."""
        if missing := self.missing_topics():
            if theirs := [plan for plan in missing if not plan.ours]:
                self._refuse_without(theirs[0].name)
            self._create(missing)
            deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
            while (missing := self.missing_topics()) and time.monotonic() < deadline:
                self.admin.poll(0.05)
            if missing:
                self._refuse_without(missing[0].name)
        self.size_limits.require_room([self.plans[purpose].name for purpose in LARGE_RECORDS])

    def _create(self, plans: list[TopicPlan]) -> None:
        """Kafka does not list a broker that is down, but gives it replicas. So we ask for three, and then for fewer."""
        for replicas, config in replication_choices(self.settings.bus, known_brokers(self._metadata())):
            wanted = [NewTopic(plan.name, plan.partitions, replicas, config=plan.config | config) for plan in plans]
            answers = self.admin.create_topics(wanted, operation_timeout=TIMEOUT_SECONDS)
            errors = {name: failure.args[0] for name, answer in answers.items() if (failure := answer.exception())}
            errors = {name: error for name, error in errors.items() if error.code() != KafkaError.TOPIC_ALREADY_EXISTS}
            if not (plans := [plan for plan in plans if plan.name in errors]):
                return
            error = errors[plans[0].name]
            if error.code() not in _OTHER_REPLICATION:
                break
        advice = f" {GRANT}." if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED else ""
        if error.code() in _OTHER_REPLICATION:
            advice = " Start every broker, or set bus.replicas and bus.min_insync_replicas."
        raise BadSetting(f"Cannot see or create the topic {plans[0].name}: {error.str().rstrip('.')}.{advice}")

    def _described_size_limits(self) -> dict[str, int | None]:
        existing = self._metadata().topics
        written = [plan.name for purpose, plan in self.plans.items() if purpose != "rekey_from"]
        resources = [ConfigResource("topic", name) for name in written if name in existing]

        def ask() -> dict[str, int | None]:
            admin, limits = self.admin, dict[str, int | None]()
            for resource, answer in admin.describe_configs(resources, request_timeout=TIMEOUT_SECONDS).items():
                hidden = (error := answer.exception()) and error.args[0].code() not in _NO_LEADER
                entry = None if hidden else answer.result().get("max.message.bytes")
                limits[resource.name] = int(entry.value) if entry else None
            return limits

        return self._once_led(ask) if resources else {}

    def _refuse_without(self, topic: str) -> NoReturn:
        raise Unreachable(f"Kafka at {self.settings.kafka} " + ". ".join(self.absence(topic)) + ".")

    def _ask(self, question: Callable[[AdminClient], Mapping[Any, Future[Any]]]) -> dict[Any, Any]:
        def ask() -> dict[Any, Any]:
            admin = self.admin  # Held here until it has answered, whichever thread replaces it.
            return {subject: answer.result() for subject, answer in question(admin).items()}

        return self._once_led(ask)

    def _once_led(self, ask: Callable[[], Any]) -> Any:
        """Asks again while a partition or a group has no leader, as when it is new or has just moved."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                return ask()
            except KafkaException as error:
                if error.args[0].code() == KafkaError._TIMED_OUT:
                    # After a broker's restart, a client can wait for its old coordinator for ever.
                    vars(self).pop("admin", None)
                    self._askers.clear()
                if error.args[0].code() not in _NO_LEADER or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)

    def _metadata(self, topic: str | None = None) -> Any:
        try:
            return self.admin.list_topics(topic, timeout=TIMEOUT_SECONDS / 2)
        except KafkaException as error:
            cause = why_unreachable(self.settings) or error.args[0].str()
            raise Unreachable(
                f"Cannot reach Kafka at {self.settings.kafka} ({cause}). {kafka_advice(cause)}"
            ) from error


def at_end(message: Message) -> bool:
    """Whether this is the notice of a partition's end. Any other error is raised."""
    error = message.error()
    if error and error.code() != KafkaError._PARTITION_EOF:
        raise KafkaException(error)
    return error is not None
