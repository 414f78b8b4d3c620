"""Faults of streams and state that users of similar systems have met."""

import json
import signal
import subprocess

import pytest
from confluent_kafka import ConsumerGroupTopicPartitions, TopicPartition

from fraudstream_core.kafka import headers
from fraudstream_schemas.time import DAY_MS
from tests.faults.outputs import differences, outputs_of
from tests.faults.traffic import send, traffic
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import NOON_MS, payment

pytestmark = pytest.mark.slow

FUSED = ("aggregator", "scorer")
HOUR, DAY = 3_600, 86_400


def _decided(detector):
    detector.drain()
    return sorted(each["transaction_id"] for each in detector.read(detector.topics.decisions))


def _counts(detector, name):
    row = detector.features()[name]
    return row["card_count_1h"], row["card_count_24h"]


def _figures(detector, card="c-1"):
    detector.checkpointed()
    return json.loads(detector.redis.get(f"{detector.settings.bus.namespace}:card:{card}"))


def test_records_deleted_before_they_were_handled_stop_the_worker_until_it_is_told_to_go_on(detector):
    worker = detector.start(*FUSED)
    detector.send([payment("a")])
    detector.drain()
    assert worker.stop() == 0
    detector.send([payment("lost", 1), payment("lost too", 2)])
    detector.delete_records(detector.topics.transactions)
    detector.send([payment("b", 3)])

    refusal = detector.cli("run", *FUSED)
    assert refusal.returncode == 1
    assert "Offsets 1 to 2 of partition" in refusal.stderr and "Traceback" not in refusal.stderr
    detector.start(*FUSED, "--skip-gap")
    assert _decided(detector) == ["a", "b"]
    assert detector.features()["b"]["partial_history"]


def test_a_first_run_begins_where_the_log_does(detector):
    detector.send([payment("expired")])
    detector.delete_records(detector.topics.transactions)
    detector.send([payment("a", 1)])
    detector.start(*FUSED)
    assert _decided(detector) == ["a"]


def test_state_that_is_ahead_of_the_committed_offsets_is_refused(detector):
    worker = detector.start(*FUSED)
    detector.send([payment("a")])
    detector.drain()
    assert worker.stop() == 0
    group, starts = (
        detector.kafka.group("aggregator"),
        [TopicPartition(detector.topics.transactions, n, 0) for n in range(3)],
    )
    detector.kafka.admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, starts)])[group].result()

    refusal = detector.cli("run", *FUSED)
    assert refusal.returncode == 1 and "would count payments twice" in refusal.stderr
    assert len(detector.read(detector.topics.decisions)) == 1


@pytest.mark.parametrize("step", ["outputs-sent", "committed"])
def test_a_kill_on_either_side_of_the_commit_leaves_one_decision_with_the_original_features(detector, step):
    detector.send([payment("a", 0), payment("b", 10)])
    victim = detector.start_with_failpoints(*FUSED, failpoint=f"{step} SIGKILL")
    eventually(lambda: not victim.running)
    assert victim.stop() == -signal.SIGKILL
    detector.send([payment("c", 2 * HOUR)])
    detector.start(*FUSED)

    assert _decided(detector) == ["a", "b", "c"]
    assert [_counts(detector, name) for name in "abc"] == [(0, 0), (1, 1), (0, 2)]


def test_a_worker_that_wakes_after_being_replaced_harms_nothing(detector):
    detector.send([payment("a", 0)])
    sleeper = detector.start_with_failpoints(*FUSED, failpoint="outputs-sent SIGSTOP")
    eventually(lambda: not sleeper.failpoint.exists())
    detector.start(*FUSED)
    detector.send([payment("b", 1)])
    detector.drain()
    sleeper.process.send_signal(signal.SIGCONT)
    wait_for_log(sleeper, "Waiting to start again")
    detector.send([payment("c", 2)])

    assert _decided(detector) == ["a", "b", "c"]
    assert _figures(detector)["count_24h"] == 3


@pytest.mark.long
def test_a_worker_that_joins_during_a_rebuild_changes_no_feature(infra, first_model):
    records, outputs = list(traffic(5, 200_000, 2_000)), []
    for disturbed in (False, True):
        with infra.detector(worker={"cache_megabytes": 1, "batch_records": 500}) as detector:
            detector.publish(first_model.records("first"))
            producer, first = detector.kafka.producer(), detector.start_with_failpoints(*FUSED)
            send(producer, detector.topics.transactions, records[:150_000])
            producer.flush()
            if disturbed:
                detector.checkpointed()
                for node in infra.redis.nodes:
                    infra.redis.client(node).flushall()
                wait_for_log(first, "Rebuilding")
                first.failpoint.write_text("before-marker SIGSTOP")
                eventually(lambda: not first.failpoint.exists())  # noqa: B023
                second = detector.start(*FUSED)
                eventually(lambda: detector.kafka.members("aggregator") == 2 or "works on" in second.log.read_text())  # noqa: B023
                first.process.send_signal(signal.SIGCONT)
                wait_for_log(second, "Rebuilding")
            send(producer, detector.topics.transactions, records[150_000:])
            producer.flush()
            detector.drain(600)
            outputs.append(outputs_of(detector))
    assert differences(*outputs) == {}


def test_odd_times_and_repeats_are_counted_as_documented(detector):
    detector.start(*FUSED)
    typo = payment("typo", card="typo") | {"event_time": "2099-01-01T00:00:00Z"}
    ordinary = [payment(f"o{n}", n, card="typo") for n in range(10)]
    twins = [payment(name, card="twins") for name in ("x", "y", "x")] + [payment("after", 1, card="twins")]
    backwards = [payment(f"b{seconds}", seconds, card="backwards") for seconds in (30, 20, 10, 40)]
    detector.send([typo, *ordinary, *twins, *backwards, payment("left")])
    detector.checkpointed()
    detector.send([payment("back", 25 * HOUR)])

    assert len(_decided(detector)) == 10 + 3 + 4 + 2
    features = detector.features()
    assert [letter["cause"] for letter in detector.read(detector.topics.dead_letters)] == ["future_time"]
    assert features["o9"]["card_count_1h"] == 9
    assert features["after"]["card_count_1h"] == 2
    assert [features[f"b{seconds}"]["card_count_1h"] for seconds in (30, 20, 10, 40)] == [0, 0, 0, 3]
    assert (features["back"]["card_amount_sum_24h"], features["back"]["card_count_7d"]) == (0, 1)


def test_uneven_partitions_hold_up_no_decision_and_days_close_without_barriers(detector):
    detector.start(*FUSED, "retrainer")
    producer = detector.kafka.producer()
    for partition, start, count in ((0, 2 * DAY, 200), (1, DAY, 3)):
        for n in range(count):
            record = payment(f"{partition}-{n}", start + n, card=f"c{partition}")
            producer.produce(detector.topics.transactions, json.dumps(record), partition=partition)
    producer.flush()

    assert len(_decided(detector)) == 203
    journal = detector.settings.home / "journal.json"
    closed_ms = eventually(lambda: journal.exists() and json.loads(journal.read_text())["progress"]["closed_until_ms"])
    assert (closed_ms - NOON_MS) / DAY_MS in (1, 2)


def test_a_card_sent_with_two_partitioners_is_reported_and_flagged(detector):
    worker, old = detector.start(*FUSED), [payment(f"old-{n}", -40 * DAY, card=f"old-{n}") for n in range(30)]
    detector.send([*old, payment("whole", card="c-4")])
    detector.drain()
    detector.send([payment("half", 1, card="c-4")], partitioner="consistent")
    detector.drain()
    detector.send([payment("other half", 2, card="c-4")])
    detector.drain()

    wait_for_log(worker, "live on another")
    flags = {name: row["partial_history"] for name, row in detector.features().items() if row["card_id"] == "c-4"}
    assert flags == {"whole": False, "half": True, "other half": True}


def test_a_fused_worker_scores_what_an_aggregator_left_and_nothing_twice(detector):
    apart = detector.start("aggregator")
    detector.send([payment("a")])
    detector.drain()
    assert apart.stop() == 0
    fused = detector.start(*FUSED)
    detector.send([payment("b", 1)])
    detector.wait_for(detector.topics.decisions, 2)
    eventually(lambda: not detector.kafka.members("scorer"))
    assert fused.stop() == 0

    detector.start("aggregator")
    detector.start("scorer")
    detector.send([payment("c", 2)])
    detector.wait_for(detector.topics.decisions, 3)
    assert _decided(detector) == ["a", "b", "c"]


def test_a_control_offset_that_does_not_exist_holds_nothing_up(detector):
    detector.start(*FUSED)
    producer = detector.kafka.producer()
    for name, offset in enumerate((b"9" * 18, b"9" * 40, b"-1", b"\xff", b"", None)):
        record_headers = [(headers.CONTROL, offset)]
        producer.produce(detector.topics.transactions, json.dumps(payment(name)), "c-1", headers=record_headers)
    producer.flush()
    assert len(_decided(detector)) == 6


def test_a_header_whose_name_is_not_text_stops_no_role(detector):
    roles = [detector.start("aggregator"), detector.start("scorer", "retrainer")]
    for topic in (detector.topics.transactions, detector.topics.features):
        # Python's client cannot write such a header.
        command = [b"kcat", b"-P", b"-b", detector.settings.kafka.encode(), b"-t", topic.encode(), b"-H", b"\xff\xfe=1"]
        subprocess.run(command, input=json.dumps(payment("a")).encode(), check=True, timeout=60)

    assert len(detector.wait_for(detector.topics.decisions, 1)) == len(
        detector.wait_for(detector.topics.dead_letters, 1)
    )
    assert [role.stop() for role in roles] == [0, 0]


@pytest.mark.parametrize("payments", [20_000, pytest.param(1_000_000, marks=pytest.mark.long)])
def test_one_card_with_very_many_payments_does_not_stall_its_partition(detector, payments):
    worker, limit = detector.start(*FUSED), detector.settings.features.max_card_events
    detector.send([payment("old", -40 * DAY)])
    detector.send(payment(n, n / 1_000, amount=1 + n % 97) for n in range(payments))
    detector.drain(1_200)

    last = list(detector.scored_batches())[-1].to_pylist()[-1]
    assert (last["transaction_id"], last["card_count_1h"], last["partial_history"]) == (str(payments - 1), limit, True)
    assert _figures(detector)["count_1h"] == limit
    assert "Waiting to start again" not in worker.log.read_text()
