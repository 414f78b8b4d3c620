"""A group's offsets: past commit markers, and after Kafka has forgotten them."""

import json

import pytest
from confluent_kafka.admin import NewTopic

from fraudstream.operations.doctor.topics import offset_gaps
from fraudstream.operations.offsets import restore_offsets
from fraudstream.run.lost_offsets import LostOffsets, offsets_are_lost, require_offsets
from fraudstream_core.kafka.admin import create_topics
from tests.support.detector import eventually
from tests.support.rows import payment

pytestmark = pytest.mark.slow

FUSED = ("aggregator", "scorer")


def _send_in_transaction(detector, payments, commit=True):
    options = {"transactional.id": detector.kafka.group("bank"), "transaction.timeout.ms": 60_000}
    producer = detector.kafka.producer(**options)
    producer.init_transactions(60)
    producer.begin_transaction()
    for each in payments:
        producer.produce(detector.topics.transactions, json.dumps(each), each["card_id"])
    assert producer.flush(30) == 0
    (producer.commit_transaction if commit else producer.abort_transaction)(60)


def _expire(detector, *roles):
    for deleted in detector.kafka.admin.delete_consumer_groups(list(map(detector.kafka.group, roles))).values():
        deleted.result()


def _empty_redis(detector):
    detector.redis.delete(*detector.redis.keys(f"*{detector.settings.bus.namespace}:*"))


def _decided(detector, count):
    return sorted(each["transaction_id"] for each in detector.wait_for(detector.topics.decisions, count))


def test_deleted_commit_markers_and_aborted_records_are_no_gap(detector):
    kafka, topic, worker = detector.kafka, detector.topics.transactions, detector.start(*FUSED)
    _send_in_transaction(detector, [payment("a", 0), payment("b", 1)])
    detector.wait_for(detector.topics.decisions, 2)
    _send_in_transaction(detector, [payment("aborted", 2), payment("aborted too", 2, card="c-4")], commit=False)
    eventually(lambda: sum(kafka.offsets(topic).values()) == sum(kafka.committed("aggregator", topic).values()) >= 6)
    assert worker.stop() == 0
    detector.delete_records(topic)

    assert not list(offset_gaps(kafka, kafka.plans))
    _send_in_transaction(detector, [payment("c", 3)])
    detector.start(*FUSED)
    assert _decided(detector, 3) == ["a", "b", "c"]
    assert detector.features()["c"]["card_count_1h"] == 2


def test_roles_whose_offsets_have_expired_stop_and_then_go_on_where_their_outputs_end(detector):
    source = f"{detector.settings.bus.namespace}.bank"
    detector.kafka.admin.create_topics([NewTopic(source, 2)])[source].result()
    detector.change(rekey_from=source)
    kafka = detector.kafka
    before, after = ([payment(f"{when}{n}", n, card=f"other-{n}") for n in range(6)] for when in "ab")
    roles = [detector.start("aggregator"), detector.start("scorer")]
    detector.send([*before, payment("first")], source)
    _decided(detector, 7)
    assert [role.stop() for role in roles] == [0, 0]
    assert restore_offsets(kafka, from_start=False) == {}

    _expire(detector, "rekeyer", "aggregator", "scorer")
    _empty_redis(detector)
    detector.send([*after, payment("second", 1)], source)
    refusal = detector.cli("run", "scorer")
    assert refusal.returncode == 1 and "fraudstream restore-offsets" in refusal.stderr
    assert "Traceback" not in refusal.stderr
    for role in ("rekeyer", "aggregator"):
        with pytest.raises(LostOffsets, match=f"{role} has no offsets"):
            require_offsets(kafka, role)
    assert len(list(offset_gaps(kafka, kafka.plans))) == 3

    assert {each["role"] for each in detector.cli_json("restore-offsets")["offsets"]} == {"rekeyer", *FUSED}
    detector.start(*FUSED)
    _decided(detector, 14)
    eventually(lambda: not kafka.lag("rekeyer", source))
    assert _decided(detector, 14) == sorted(["first", "second", *(each["transaction_id"] for each in before + after)])
    assert len(detector.read(detector.topics.transactions)) == 14
    assert detector.features()["second"]["card_count_1h"] == 1


def test_a_fused_worker_starts_over_when_told_to_and_when_its_topic_is_new(detector):
    worker = detector.start(*FUSED)
    detector.send([payment("a")])
    detector.drain()
    assert worker.stop() == 0
    _expire(detector, "aggregator")
    _empty_redis(detector)
    assert offsets_are_lost(detector.kafka, "aggregator")
    # A scorer that has never run finds decisions, but none of its own.
    assert not offsets_are_lost(detector.kafka, "scorer")

    assert restore_offsets(detector.kafka, from_start=True) == {"aggregator": {0: 0, 1: 0, 2: 0}}
    worker = detector.start(*FUSED)
    assert _decided(detector, 2) == ["a", "a"]
    assert worker.stop() == 0

    # The outputs of a deleted topic say nothing of a new one of that name.
    kafka, topic = detector.kafka, detector.topics.transactions
    kafka.admin.delete_topics([topic])[topic].result()
    eventually(kafka.missing_topics)
    create_topics(kafka)
    eventually(lambda: not kafka.committed("aggregator", topic))
    _empty_redis(detector)
    detector.send([payment("new"), payment("newer", 1)])
    assert not offsets_are_lost(kafka, "aggregator")

    worker = detector.start(*FUSED)
    assert _decided(detector, 4) == ["a", "a", "new", "newer"]
    assert worker.stop() == 0
    _expire(detector, "aggregator")
    assert list(restore_offsets(kafka, from_start=False)["aggregator"].values()) == [2]
