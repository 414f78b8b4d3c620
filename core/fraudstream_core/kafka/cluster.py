"""The transport on a real Kafka cluster."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import closing
from difflib import get_close_matches
from functools import cached_property, partial
from typing import Any, NoReturn

import confluent_kafka as client
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec  # type: ignore[attr-defined]

from fraudstream_core.connection_errors import kafka_advice
from fraudstream_core.kafka.acls import GRANT
from fraudstream_core.kafka.config import check_clients, new_client, partitioner_of, why_unreachable
from fraudstream_core.kafka.consumer import KafkaGroupMember, KafkaReader, to_commits
from fraudstream_core.kafka.errors import translated
from fraudstream_core.kafka.producer import KafkaProducer
from fraudstream_core.kafka.records import Commit
from fraudstream_core.kafka.topics import TopicPlan
from fraudstream_core.kafka.transport import (
    NO_OPTIONS,
    TIMEOUT_SECONDS,
    GroupMember,
    Options,
    Producer,
    Reader,
    RebalanceListener,
    SettingsType,
    Transport,
)
from fraudstream_schemas.errors import Unreachable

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


class Kafka(Transport[SettingsType]):
    def __init__(self, settings: SettingsType) -> None:
        super().__init__(settings)
        self._offset_readers: dict[str, client.Consumer] = {}

    @cached_property
    def admin(self) -> AdminClient:
        check_clients(self.settings)
        return new_client(AdminClient, self.settings, {})

    def producer(self, **options: Any) -> client.Producer:
        limit = self.size_limits.batch_bytes()
        batch_size = min(limit, int(self.settings.bus.client.get("batch.size", limit)))
        return new_client(client.Producer, self.settings, {"batch.size": batch_size} | options)

    def consumer(self, role: str = "reader", **options: Any) -> client.Consumer:
        return new_client(client.Consumer, self.settings, {"group.id": self.group(role)} | options)

    def open_reader(self, options: Options = NO_OPTIONS) -> Reader:
        defaults: Options = {"auto.offset.reset": "earliest", "enable.partition.eof": True}
        return KafkaReader(self, self.consumer(**{**defaults, **options}))

    def join_group(
        self, role: str, topic: str, listener: RebalanceListener, options: Options = NO_OPTIONS
    ) -> GroupMember:
        cooperative = options.get("partition.assignment.strategy") == "cooperative-sticky"
        return KafkaGroupMember(self, partial(self.consumer, role, **options), topic, listener, cooperative)

    def open_producer(self, transactional_id: str | None = None, options: Options = NO_OPTIONS) -> Producer:
        return KafkaProducer(self.producer, transactional_id, options)

    def partitions(self, topic: str) -> list[int]:
        if not (found := self.metadata(topic).topics.get(topic)) or not found.partitions:
            self.raise_missing(topic)
        return sorted(found.partitions)

    def partitions_of(self, keys: list[str], count: int) -> list[int]:
        partitioner = partitioner_of(self.settings)
        return [partitioner(key.encode(), count) for key in keys]

    def topic_id(self, topic: str) -> str:
        topics = TopicCollection([topic])
        described = self._ask(lambda admin: admin.describe_topics(topics, request_timeout=TIMEOUT_SECONDS))
        return str(described[topic].topic_id)

    def missing_topics(self) -> list[TopicPlan]:
        existing = self.metadata().topics
        return [plan for plan in self.plans.values() if plan.name not in existing]

    def offsets(self, topic: str, end: bool = True, stable: bool = False) -> dict[int, int]:
        return self._list_offsets(topic, OffsetSpec.latest() if end else OffsetSpec.earliest(), stable)

    def offsets_for_time(self, topic: str, time_ms: int) -> dict[int, int]:
        """The first offset with a timestamp at or after the time, for each partition that has one."""
        offsets = self._list_offsets(topic, OffsetSpec.for_timestamp(time_ms))
        return {partition: offset for partition, offset in offsets.items() if offset >= 0}

    @translated()
    def commits(self, role: str, topic: str, await_open: bool = False) -> dict[int, Commit]:
        # Through a consumer that joins nothing, since the admin client crashes if the coordinator has moved.
        tps = [client.TopicPartition(*tp) for tp in self.topic_partitions(topic)]
        if await_open:
            with closing(self.consumer(role)) as consumer:
                return to_commits(consumer.committed(tps, 3 * TIMEOUT_SECONDS))

        def ask() -> dict[int, Commit]:
            reader = self._offset_readers.get(role) or self.consumer(role, **{"isolation.level": "read_uncommitted"})
            return to_commits(self._offset_readers.setdefault(role, reader).committed(tps, TIMEOUT_SECONDS))

        return self._retry_until_led(ask)

    def members(self, role: str) -> int:
        return len(self.client_ids(role))

    @translated()
    def client_ids(self, role: str) -> list[str]:
        """The `client.id` of each member of the role's group."""

        def ask() -> list[str]:
            admin, group = self.admin, self.group(role)
            answer = admin.describe_consumer_groups([group], request_timeout=2)[group]
            members = [] if error_code(answer) == KafkaError.GROUP_ID_NOT_FOUND else answer.result().members
            return [member.client_id for member in members]

        return self._retry_until_led(ask)

    def metadata(self, topic: str | None = None) -> Any:
        """The cluster's brokers and topics, or only this topic."""
        try:
            return self.admin.list_topics(topic, timeout=TIMEOUT_SECONDS / 2)
        except KafkaException as error:
            cause = why_unreachable(self.settings) or error.args[0].str()
            raise Unreachable(
                f"Cannot reach Kafka at {self.settings.kafka} ({cause}). {kafka_advice(cause)}"
            ) from error

    @translated()
    def topic_configs(self, topics: list[str]) -> dict[str, dict[str, str]]:
        """Each topic's settings. A topic is left out if this user may not read them."""

        def ask() -> dict[str, dict[str, str]]:
            admin, resources = self.admin, [ConfigResource("topic", name) for name in topics]
            return {
                resource.name: {name: str(entry.value) for name, entry in answer.result().items()}
                for resource, answer in admin.describe_configs(resources, request_timeout=TIMEOUT_SECONDS).items()
                if error_code(answer) in (None, *_NO_LEADER)
            }

        return self._retry_until_led(ask) if topics else {}

    def why_missing(self, topic: str) -> tuple[str, str]:
        """Why a topic cannot be seen, and what to do about it."""
        admin = self.admin
        answer = admin.describe_topics(TopicCollection([topic]), request_timeout=TIMEOUT_SECONDS)[topic]
        if error_code(answer) == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return f"does not let this user see the topic {topic}", f"Check the name. {GRANT}"
        plan = next((plan for plan in self.plans.values() if plan.name == topic), None)
        if not plan or plan.ours:
            return f"has no topic {topic}", "`fraudstream run` creates it"
        alike = get_close_matches(topic, self.metadata().topics.keys() - {p.name for p in self.plans.values()}, 1, 0.8)
        return f"has no topic {topic}", (
            f"Correct {plan.setting}{f' (is it {alike[0]}?)' if alike else ''}. "
            "A topic under a name of yours is created only if bus.own_topics lists it"
        )

    def raise_missing(self, topic: str) -> NoReturn:
        raise Unreachable(f"Kafka at {self.settings.kafka} " + ". ".join(self.why_missing(topic)) + ".")

    def _max_message_bytes(self) -> dict[str, int | None]:
        existing = self.metadata().topics
        written = [plan.name for key, plan in self.plans.items() if key != "rekey_from" and plan.name in existing]
        configs = self.topic_configs(written)
        return {topic: int(configs.get(topic, {}).get("max.message.bytes", 0)) or None for topic in written}

    def _list_offsets(self, topic: str, spec: OffsetSpec, stable: bool = False) -> dict[int, int]:
        specs = {client.TopicPartition(*tp): spec for tp in self.topic_partitions(topic)}
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        options: Options = {"isolation_level": level, "request_timeout": TIMEOUT_SECONDS}
        answers = self._ask(lambda admin: admin.list_offsets(specs, **options))
        return {tp.partition: answer.offset for tp, answer in answers.items()}

    @translated()
    def _ask(self, request: Callable[[AdminClient], Mapping[Any, Future[Any]]]) -> dict[Any, Any]:
        def ask() -> dict[Any, Any]:
            admin = self.admin  # Held here until it has answered, whichever thread replaces it.
            return {subject: answer.result() for subject, answer in request(admin).items()}

        return self._retry_until_led(ask)

    def _retry_until_led(self, ask: Callable[[], Any]) -> Any:
        """Asks again while a partition or a group has no leader, as when it is new or has just moved."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                return ask()
            except KafkaException as error:
                if error.args[0].code() == KafkaError._TIMED_OUT:
                    # After a broker's restart, a client can wait for its old coordinator for ever.
                    vars(self).pop("admin", None)
                    self._offset_readers.clear()
                if error.args[0].code() not in _NO_LEADER or time.monotonic() > deadline:
                    raise
                time.sleep(0.1)


def error_code(answer: Future[Any]) -> int | None:
    """Waits for the answer to an admin request, and returns its error code if it failed."""
    return error.args[0].code() if (error := answer.exception()) else None
