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
from confluent_kafka.admin import AdminClient, NewTopic, OffsetSpec  # type: ignore[attr-defined]

from fraudstream.bus.causes import kafka_advice
from fraudstream.bus.clients import new_client, partitioner_of, why_unreachable
from fraudstream.bus.topic_plans import TopicPlan, topic_plans
from fraudstream.settings import Settings
from fraudstream_schemas.errors import BadSetting, Unreachable

TIMEOUT_SECONDS = 10

GRANT = "`fraudstream acls` lists what to allow"

_NO_LEADER = (
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError._WAIT_COORD,
    # On a new broker, the first question about a group is never answered.
    KafkaError._TIMED_OUT,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
)


class Kafka:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.topics = settings, settings.topics
        self.plans = topic_plans(settings)
        self.history_topic = self.plans["history"].name
        self._askers: dict[str, Consumer] = {}

    def group(self, role: str) -> str:
        return f"{self.settings.bus.namespace}.{role}"

    def producer(self, **options: Any) -> Producer:
        return new_client(Producer, self.settings, options)

    def consumer(self, role: str = "reader", **options: Any) -> Consumer:
        return new_client(Consumer, self.settings, {"group.id": self.group(role)} | options)

    @cached_property
    def admin(self) -> AdminClient:
        return new_client(AdminClient, self.settings, {})

    def partitions(self, topic: str) -> list[int]:
        if not (found := self._metadata().topics.get(topic)) or not found.partitions:
            self._refuse_without(topic)
        return sorted(found.partitions)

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

    def read_all(self, topic: str, starts: Mapping[int, int] | None = None) -> Generator[Message]:
        """Every committed record that the topic holds now, or those from `starts` in its partitions."""
        ends = self.offsets(topic)
        starts = dict.fromkeys(ends, 0) if starts is None else starts
        if not (unfinished := {partition for partition, start in starts.items() if start < ends[partition]}):
            return
        consumer = self.consumer("reader", **{"auto.offset.reset": "earliest", "enable.partition.eof": True})
        consumer.assign([TopicPartition(topic, each, starts[each] or OFFSET_BEGINNING) for each in unfinished])
        try:
            while unfinished:
                if (first := consumer.poll(TIMEOUT_SECONDS)) is None:
                    raise Unreachable(f"Kafka at {self.settings.kafka} stopped answering")
                for message in (first, *consumer.consume(10_000, 0)):
                    if at_end(message) or (message.offset() or 0) >= ends[message.partition() or 0]:
                        unfinished.discard(message.partition() or 0)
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
        if not (missing := self.missing_topics()):
            return
        if theirs := [plan for plan in missing if not plan.ours]:
            self._refuse_without(theirs[0].name)
        wanted = [NewTopic(plan.name, plan.partitions, config=plan.config) for plan in missing]
        for name, future in self.admin.create_topics(wanted, operation_timeout=TIMEOUT_SECONDS).items():
            if (error := future.exception()) and (code := error.args[0].code()) != KafkaError.TOPIC_ALREADY_EXISTS:
                advice = f" {GRANT}." if code == KafkaError.TOPIC_AUTHORIZATION_FAILED else ""
                raise BadSetting(f"Cannot see or create the topic {name}: {error.args[0].str().rstrip('.')}.{advice}")
        deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
        while (missing := self.missing_topics()) and time.monotonic() < deadline:
            self.admin.poll(0.05)
        if missing:
            self._refuse_without(missing[0].name)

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

    def _metadata(self) -> Any:
        try:
            return self.admin.list_topics(timeout=TIMEOUT_SECONDS / 2)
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
