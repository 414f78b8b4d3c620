"""Everything that we produce fits its topic's `max.message.bytes`."""

import json
from random import Random

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from fraudstream.settings import Settings
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.size_limits import SMALLEST_LIMIT, SizeLimits
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.errors import BadSetting, Unreachable
from tests.faults.traffic import send, traffic
from tests.support.detector import eventually
from tests.support.rows import payment

pytestmark = pytest.mark.slow


def _limit(detector, topics, size):
    kafka, setting = detector.kafka, AlterConfigOpType.SET
    change = [ConfigEntry("max.message.bytes", str(size), incremental_operation=setting)]
    resources = [ConfigResource("topic", topic, incremental_configs=change) for topic in topics]
    for altered in kafka.admin.incremental_alter_configs(resources).values():
        altered.result()

    def in_force():
        kafka.size_limits.refresh()
        return all(kafka.size_limits.value_bytes(topic) < size for topic in topics)

    eventually(in_force)


def test_a_backlog_a_model_and_large_payments_pass_through_topics_with_the_smallest_limit(infra, first_model):
    with infra.detector(partitions=2) as detector:
        topics, producer = detector.topics, detector.kafka.producer()
        send(producer, topics.transactions, traffic(1, 5_000, 50))
        assert producer.flush(60) == 0
        attributes = {f"{number:x>200}": 1.0 for number in range(500)}
        detector.send([payment("large", amount=1e6, attributes=attributes), b"?" * 200_000])
        _limit(detector, [plan.name for plan in detector.kafka.plans.values()], SMALLEST_LIMIT)
        detector.publish([*first_model.records("first"), Rules(1, (Rule("large", "amount > 900000", "review"),))])
        worker = detector.start("aggregator", "scorer")
        detector.drain()

        assert len(detector.wait_for(topics.decisions, 5_001)) == len(detector.features()) == 5_001
        alerts = {each["transaction_id"]: each for each in detector.read(topics.alerts)}
        assert "attributes" not in alerts["large"]["transaction"]
        assert [each["truncated"] for each in detector.read(topics.dead_letters)].count(True) == 1
        assert "Waiting to start again" not in worker.log.read_text()


def test_a_limit_that_is_lowered_under_a_running_worker_is_taken_up(detector):
    detector.start("aggregator", "scorer")
    detector.send([payment("first")])
    detector.drain()
    _limit(detector, [detector.topics.decisions, detector.topics.features], 40_000)
    detector.send([payment(number, number, card=f"c-{number % 50}") for number in range(5_000)])
    detector.drain()
    assert len(detector.wait_for(detector.topics.decisions, 5_001)) == 5_001


def test_what_cannot_be_cut_to_fit_is_refused_with_its_topic(detector):
    _limit(detector, [detector.topics.control], SMALLEST_LIMIT)
    with pytest.raises(Unreachable, match=f"too large for {detector.topics.control}"):
        detector.publish([Rules(1, (Rule("long", json.dumps(Random(0).randbytes(40_000).hex()), "review"),))])
    _limit(detector, [detector.topics.features], 10_000)
    with pytest.raises(BadSetting, match=f"{detector.topics.features} takes at most 10,000 bytes"):
        create_topics(detector.kafka)


def test_a_limit_that_may_not_be_read_is_halved_at_each_refusal():
    limits, sizes = SizeLimits(Settings(), lambda: {"hidden": None, "known": 500_000}), []
    for _ in range(5):
        sizes.append(limits.batch_bytes())
        limits.on_refusal()
    assert [size // 1024 for size in sizes] == [254, 126, 62, 30, 30]
    assert 490_000 < limits.value_bytes("known") < 500_000
