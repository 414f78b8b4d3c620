"""Our topics on a cluster whose own default is one replica, and the fault run there."""

import pytest
from confluent_kafka.admin import ConfigResource, NewTopic

from fraudstream.operations.doctor import topics
from fraudstream.settings import Settings
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.topics import Topics
from tests.faults.fault_run import EVERY_FAULT, LEADER_KILLS, SEPARATE, fault_run
from tests.support.detector import eventually

pytestmark = pytest.mark.slow


def _replication(kafka):
    """Each different pair of replicas and `min.insync.replicas` among our topics."""
    cluster, pairs = kafka.admin.list_topics(timeout=30), set()
    for plan in kafka.plans.values():
        (config,) = kafka.admin.describe_configs([ConfigResource("topic", plan.name)]).values()
        in_sync = int(config.result()["min.insync.replicas"].value)
        pairs |= {(len(each.replicas), in_sync) for each in cluster.topics[plan.name].partitions.values()}
    return pairs


def _problems(kafka):
    findings = [*topics.partitions_and_replicas(kafka, kafka.plans, []), *topics.retention(kafka, kafka.plans)]
    return " ".join(f"{each.detail} {each.mend}" for each in findings if each.level != "ok")


def _check(report):
    print(report)
    assert min(report.expected.values()) > 0
    assert report.differences == {}


def test_our_topics_get_three_replicas_even_if_a_broker_of_a_new_cluster_is_down(three_brokers):
    (down := three_brokers.brokers[2]).kill()
    eventually(lambda: (cluster := three_brokers.metadata()) and len(cluster.brokers) == 2)
    kafka = three_brokers.detector(partitions=1).kafka
    assert _replication(kafka) == {(3, 2)}
    assert "out of sync" in _problems(kafka)
    down.start()
    eventually(three_brokers.in_sync)
    eventually(lambda: not _problems(kafka))


def test_the_replicas_can_be_set(three_brokers):
    assert _replication(three_brokers.detector(1, {"replicas": 2, "min_insync_replicas": 2}).kafka) == {(2, 2)}
    with pytest.raises(BadSetting, match=r"bus\.replicas"):
        three_brokers.detector(1, {"replicas": 4})


def test_doctor_names_the_topics_that_have_the_brokers_defaults(three_brokers):
    names = {field: f"old.{field}" for field in Topics.model_fields}
    kafka = Kafka(Settings(kafka=three_brokers.address, topics=names, bus={"namespace": "old", "partitions": 1}))
    old = [NewTopic("old.control", 1, config={"cleanup.policy": "compact"}), NewTopic("old.decisions", 1, 3)]
    for created in kafka.admin.create_topics(old).values():
        created.result()
    create_topics(kafka)
    output = _problems(kafka)
    assert "old.control has 1 of 3 replicas" in output and "kafka-reassign-partitions.sh" in output
    assert "--topic old.decisions --add-config min.insync.replicas=2" in output


def test_a_leader_kill_and_a_rolling_restart_change_no_output(three_brokers, first_model):
    _check(fault_run(three_brokers, first_model, ["kill_leader control", "rolling_restart"], 30_000, seed=6))


@pytest.mark.long
def test_faults_of_brokers_workers_and_redis_in_a_million_transactions_change_no_output(three_brokers, first_model):
    others = [fault for fault in EVERY_FAULT if fault != "restart_broker"]
    _check(fault_run(three_brokers, first_model, [*LEADER_KILLS, "rolling_restart", *others], 1_000_000, seed=7))


@pytest.mark.long
def test_faults_of_brokers_with_separate_roles_change_no_output(three_brokers, first_model):
    _check(fault_run(three_brokers, first_model, [*LEADER_KILLS, "rolling_restart"], 100_000, seed=8, workers=SEPARATE))
