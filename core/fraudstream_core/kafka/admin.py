"""Administration of a real cluster: creating topics, checking permissions and setting a group's offsets."""

import time
from collections.abc import Mapping
from contextlib import closing

from confluent_kafka import KafkaError, TopicCollection, TopicPartition
from confluent_kafka.admin import NewTopic  # type: ignore[attr-defined]

from fraudstream_core.kafka.acls import GRANT
from fraudstream_core.kafka.cluster import Kafka, error_code
from fraudstream_core.kafka.errors import translated
from fraudstream_core.kafka.records import Commit
from fraudstream_core.kafka.topics import LARGE_RECORDS, TopicPlan, known_brokers, replication_choices
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, Options
from fraudstream_schemas.errors import BadSetting

_OTHER_REPLICATION = (KafkaError.INVALID_REPLICATION_FACTOR, KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG)
_WITH_OPERATIONS: Options = {"include_authorized_operations": True, "request_timeout": TIMEOUT_SECONDS}


def create_topics(kafka: Kafka) -> None:
    """Creates our missing topics, if all of the bank's exist. It changes no topic that exists."""
    if missing := kafka.missing_topics():
        if of_the_bank := [plan for plan in missing if not plan.ours]:
            kafka.raise_missing(of_the_bank[0].name)
        _create(kafka, missing)
        deadline = time.monotonic() + 3 * TIMEOUT_SECONDS
        while (missing := kafka.missing_topics()) and time.monotonic() < deadline:
            kafka.admin.poll(0.05)
        if missing:
            kafka.raise_missing(missing[0].name)
    kafka.size_limits.require_room([kafka.plans[purpose].name for purpose in LARGE_RECORDS])


@translated()
def allowed_operations(kafka: Kafka, topics: list[str]) -> dict[str, set[str]]:
    """What this user may do with each topic, such as READ and WRITE."""
    answers = kafka.admin.describe_topics(TopicCollection(topics), **_WITH_OPERATIONS) if topics else {}
    return {topic: {each.name for each in answer.result().authorized_operations} for topic, answer in answers.items()}


def may_join(kafka: Kafka, group: str) -> bool:
    """Whether this user may join the group. Of one that does not exist yet, Kafka tells only whether it may be seen."""
    answer = kafka.admin.describe_consumer_groups([group], **_WITH_OPERATIONS)[group]
    if code := error_code(answer):
        return code != KafkaError.GROUP_AUTHORIZATION_FAILED
    operations = answer.result().authorized_operations
    return not operations or any(each.name == "READ" for each in operations)


@translated()
def set_offsets(kafka: Kafka, role: str, topic: str, commits: Mapping[int, Commit]) -> None:
    """Commits offsets for a group that has no members."""
    with closing(kafka.consumer(role)) as consumer:
        offsets = [TopicPartition(topic, partition, *commit) for partition, commit in commits.items()]
        consumer.commit(offsets=offsets, asynchronous=False)


def _create(kafka: Kafka, plans: list[TopicPlan]) -> None:
    # Kafka does not list a broker that is down, but gives it replicas. So we ask for three, and then for fewer.
    for replicas, config in replication_choices(kafka.settings.bus, known_brokers(kafka.metadata())):
        wanted = [NewTopic(plan.name, plan.partitions, replicas, config=plan.config | config) for plan in plans]
        answers = kafka.admin.create_topics(wanted, operation_timeout=TIMEOUT_SECONDS)
        plans = [
            plan for plan in plans if error_code(answers[plan.name]) not in (None, KafkaError.TOPIC_ALREADY_EXISTS)
        ]
        if not plans:
            return
        error = answers[plans[0].name].exception().args[0]  # type: ignore[union-attr]
        if error.code() not in _OTHER_REPLICATION:
            break
    advice = f" {GRANT}." if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED else ""
    if error.code() in _OTHER_REPLICATION:
        advice = " Start every broker, or set bus.replicas and bus.min_insync_replicas."
    raise BadSetting(f"Cannot see or create the topic {plans[0].name}: {error.str().rstrip('.')}.{advice}")
