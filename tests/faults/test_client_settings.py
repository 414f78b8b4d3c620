"""Each setting in `bus.client` works, or is refused at the start by its name."""

import re
from contextlib import closing
from unittest.mock import Mock

import pytest

from fraudstream.settings import load_settings
from fraudstream_core.kafka import config
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import Committer
from fraudstream_schemas.errors import BadSetting
from tests.support.detector import eventually
from tests.support.rows import payment


def _with_client(detector, client):
    detector.change(bus=detector.settings.bus.model_copy(update={"client": client}))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("partition.assignment.strategy", "cooperative-sticky"),
        ("partition.assignment.strategy", "range,cooperative-sticky"),
        ("group.protocol", "consumer"),
        ("group.instance.id", "worker-1"),
        ("acks", 1),
        ("request.required.acks", 0),
        ("topic.auto.offset.reset", "latest"),
        ("enable.partition.eof", True),
        ("delivery.report.only.error", False),
        ("partitioner", "random"),
        ("retries", 0),
        ("max.in.flight", 10),
        ("max.poll.interval.ms", 5_000),
        ("heartbeat.interval.ms", 15_000),
        ("linger.ms", 9_000),
        ("message.timeout.ms", "soon"),
        ("message.max.bytes", 2_000),
        ("queue.buffering.max.kbytes", 10),
        ("no.such.setting", 1),
    ],
)
def test_a_setting_that_cannot_work_is_refused_before_any_connection(name, value):
    with pytest.raises(BadSetting, match=re.escape(name)):
        _ = Kafka(load_settings(bus={"client": {name: value}})).admin


def test_a_bounded_setting_is_lowered_and_never_raised(monkeypatch):
    monkeypatch.setitem(config._DEFAULTS, dict, {})
    given = (load_settings(bus={"client": {"fetch.wait.max.ms": ms}}) for ms in (0, 9_000))
    assert [config.new_client(dict, each, {})["fetch.wait.max.ms"] for each in given] == [0, 2_000]


def test_timeouts_that_the_brokers_do_not_allow_are_refused_by_name(detector):
    _with_client(detector, {"transaction.timeout.ms": 3_600_000, "session.timeout.ms": 900})
    with pytest.raises(BadSetting, match=r"transaction\.timeout\.ms"):
        Committer(detector.kafka, detector.kafka.group("worker"))
    member = detector.kafka.join_group("scorer", detector.topics.features, Mock())
    with closing(member), pytest.raises(BadSetting, match=r"session\.timeout"):
        eventually(lambda: member.poll(0.1))


def test_settings_that_a_bank_gives_all_its_clients_work(detector):
    client = {
        "message.timeout.ms": 300_000,
        "delivery.timeout.ms": 120_000,
        "request.timeout.ms": 30_000,
        "socket.timeout.ms": 60_000,
        "fetch.wait.max.ms": 15_000,
        "acks": "all",
        "group.protocol": "classic",
        "partition.assignment.strategy": "roundrobin",
        "compression.type": "zstd",
        "queue.buffering.max.messages": 100,
        "message.max.bytes": 50_000,
        "batch.size": 16_384,
    }
    detector.send([payment(number, number, card=f"c-{number % 50}") for number in range(2_000)])
    _with_client(detector, client)
    worker = detector.start("aggregator", "scorer")
    decided = [each["transaction_id"] for each in detector.wait_for(detector.topics.decisions, 2_000)]
    assert sorted(map(int, decided)) == list(range(2_000))
    assert "Waiting to start again" not in worker.log.read_text()
