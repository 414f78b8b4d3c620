"""Partitions are added to the transactions topic, and every feature stays what one partition would have given."""

import json
import signal
from contextlib import closing

import numpy as np
import pytest
from confluent_kafka.admin import NewPartitions

from fraudstream_aggregator.recovery import pending_records
from fraudstream_aggregator.recovery.card_moves import GRACE_MS
from fraudstream_aggregator.recovery.log import Cutover, PartitionCount, RecoveryLog
from fraudstream_schemas.time import wall_clock_ms
from tests.faults.outputs import differences, outputs_of
from tests.faults.traffic import send, traffic
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import features_by_id, payment

pytestmark = pytest.mark.slow

FUSED = ("aggregator", "scorer")
HOUR, DAY = 3_600, 86_400
CARDS = [f"c-{number}" for number in range(60)]


class Bank:
    """Sends each payment where a producer that knows of so many partitions would send it."""

    def __init__(self, detector):
        self.detector, self.sent, self._seconds, self._sent_ms = detector, [], 0, 0
        self._random = np.random.default_rng(1)
        # So that every window has filled.
        self.send([payment(f"old-{card}", -40 * DAY, card=card) for card in CARDS], 3)

    def pay(self, cards, partitions):
        payments = []
        for card in cards:
            self._seconds += 60
            amount, merchant = int(self._random.integers(1, 500)), f"m-{self._random.integers(5)}"
            payments.append(payment(self._seconds, self._seconds, amount, card, merchant_id=merchant))
        return self.send(payments, partitions)

    def send(self, payments, partitions):
        kafka, topic = self.detector.kafka, self.detector.topics.transactions
        producer = kafka.producer()
        for each, count in zip(payments, np.resize(partitions, len(payments)).tolist(), strict=True):
            (partition,), self._sent_ms = (
                kafka.partitions_of([each["card_id"]], count),
                max(self._sent_ms + 1, wall_clock_ms()),
            )
            producer.produce(topic, json.dumps(each), each["card_id"], partition, timestamp=self._sent_ms)
        assert producer.flush(30) == 0
        self.sent += payments
        return payments

    def grow(self, count, topic=None):
        _grow(self.detector.kafka, topic or self.detector.topics.transactions, count)

    def assert_as_on_one_partition(self):
        self.detector.drain()
        expected, found = features_by_id(self.sent), self.detector.features()
        decided = [each["transaction_id"] for each in self.detector.read(self.detector.topics.decisions)]
        assert sorted(decided) == sorted(expected)
        names = ["partial_history", *(feature.name for feature in self.detector.settings.features.card_features)]
        for name, row in expected.items():
            right = pytest.approx({each: row[each] for each in names}, rel=1e-6, nan_ok=True)
            assert {each: found[name][each] for each in names} == right, name


def _grow(kafka, topic, count):
    kafka.admin.create_partitions([NewPartitions(topic, count)])[topic].result()
    eventually(lambda: len(kafka.offsets(topic)) == count)


def _recovery(detector):
    return RecoveryLog(detector.kafka, detector.kafka.topic_id(detector.topics.transactions))


def _empty_redis(infra):
    for node in infra.redis.nodes:
        infra.redis.client(node).flushall()


def test_cards_keep_their_windows_as_two_workers_are_given_more_partitions_and_lose_redis(infra, detector):
    workers, bank = [detector.start(*FUSED), detector.start(*FUSED)], Bank(detector)
    before = bank.pay(CARDS * 3, 3)
    for worker in workers:
        wait_for_log(worker, "works on")
    bank.grow(6)
    bank.pay([*CARDS[:40], *(f"new-{number}" for number in range(20))], 6)
    bank.send(before[:60], 6)
    # Beside a producer that has not yet heard of the new partitions.
    mixed = bank.pay(CARDS[:10] * 4, [3, 6, 6])
    bank.send(mixed, [6, 3])
    bank.assert_as_on_one_partition()

    bank.grow(6, detector.kafka.history_topic)
    _empty_redis(infra)
    bank.pay(CARDS * 2, 6)
    bank.send(before[60:] + mixed, 6)
    bank.assert_as_on_one_partition()
    assert not any("live on another" in worker.log.read_text() for worker in workers)


def test_cards_move_between_old_partitions_in_a_backlog_through_crashes_and_past_the_cutover(infra, detector):
    worker, bank = detector.start(*FUSED), Bank(detector)
    detector.drain()
    assert worker.stop() == 0
    before = bank.pay([*CARDS, "new-1", "new-2", "new-3"] * 2, 3)
    bank.grow(4)
    bank.pay([*CARDS[:30], "new-1", "new-2", "new-3"], 4)
    bank.send(before[:20], 4)
    worker = detector.start_with_failpoints(*FUSED)
    bank.assert_as_on_one_partition()

    for step, cards in (("committed", CARDS[30:36]), ("before-marker", CARDS[36:42])):
        detector.checkpointed()
        worker.failpoint.write_text(f"{step} SIGKILL")
        bank.pay(cards, 4)
        eventually(lambda: not worker.running)  # noqa: B023
        assert worker.stop() == -signal.SIGKILL
        # As if the partitions had been added long ago.
        recovery = _recovery(detector)
        recovery.send(PartitionCount(4, wall_clock_ms() - GRACE_MS, topic_id=recovery.topic_id))
        worker = detector.start_with_failpoints(*FUSED)
        bank.pay(cards, 4)
    bank.assert_as_on_one_partition()
    assert _recovery(detector).records(Cutover)

    bank.pay(CARDS[:50], 4)
    bank.assert_as_on_one_partition()
    _empty_redis(infra)
    bank.pay(CARDS, 4)
    bank.send(before, 4)
    bank.assert_as_on_one_partition()

    # Past the cutover, a second partition means a producer that is set up wrongly.
    partitions = zip(CARDS, *(detector.kafka.partitions_of(CARDS, count) for count in (3, 4)), strict=True)
    (stray,) = bank.pay([next(card for card, old, new in partitions if old != new)], 3)
    detector.drain()
    wait_for_log(worker, "live on another")
    assert detector.features()[stray["transaction_id"]]["partial_history"]


def test_timestamps_that_contradict_the_log_hold_nothing_up_and_are_flagged(detector):
    recovery = _recovery(detector)
    recovery.send(PartitionCount(3, wall_clock_ms(), topic_id=recovery.topic_id))
    Bank(detector).grow(4)
    producer, now_ms = detector.kafka.producer(), wall_clock_ms()
    for name, card, partition, stamp in (("a0", "a", 0, 10), ("b0", "b", 0, 5), ("b1", "b", 1, 7), ("a1", "a", 1, 8)):
        value = json.dumps(payment(name, stamp, card=card))
        producer.produce(detector.topics.transactions, value, card, partition, timestamp=now_ms + stamp)
    producer.flush(30)
    worker = detector.start_with_failpoints(*FUSED)
    detector.checkpointed()

    rows = detector.features()
    found = {name: (rows[name]["card_count_1h"], rows[name]["partial_history"]) for name in ("a0", "a1", "b0", "b1")}
    assert found == {"a0": (1, False), "a1": (0, False), "b0": (0, False), "b1": (0, True)}

    # One producer's record is decided and not yet stored when another's arrives, with an earlier timestamp.
    worker.failpoint.write_text("committed SIGKILL")
    for name, seconds, partition, stamp in (("c0", 1, 0, 30), ("c1", 2, 1, 20)):
        value = json.dumps(payment(name, seconds, card="c"))
        producer.produce(detector.topics.transactions, value, "c", partition, timestamp=now_ms + stamp)
        producer.flush(30)
        eventually(lambda: not worker.running)
    detector.start(*FUSED)
    detector.drain()
    second = detector.features()["c1"]
    # The rebuild may store the first before the second is read.
    assert (second["card_count_1h"], second["partial_history"]) in {(0, True), (1, False)}


def test_a_backlog_that_is_not_all_read_holds_up_only_later_records_despite_an_old_timestamp(detector, monkeypatch):
    kafka, now_ms = detector.kafka, wall_clock_ms()
    producer = kafka.producer()
    for number, stamp in enumerate((1, 2, 3, -60_000, 5)):
        value = json.dumps(payment(number, number))
        producer.produce(kafka.topics.transactions, value, partition=1, timestamp=now_ms + stamp)
    assert producer.flush(30) == 0
    monkeypatch.setattr(pending_records, "_READING_SECONDS", 60)
    with closing(pending_records.PendingRecords(kafka)) as pending:
        pending.follow({0: 0, 1: 0})
        pending.ends[1] += 1_000
        assert pending.awaited(0, np.array([7, 7]), now_ms + np.array([0, 9])).tolist() == [-1, 1]


@pytest.mark.long
def test_heavy_traffic_through_two_growths_and_a_rebuild_changes_no_feature(infra, first_model):
    records, outputs = list(traffic(7, 120_000, 3_000)), []
    for counts in ((3, 3, 3, 3), (3, 6, 8, 8)):
        with infra.detector(partitions=3, worker={"cache_megabytes": 2}) as detector:
            detector.publish(first_model.records("first"))
            wait_for_log(detector.start(*FUSED), "works on")
            for step, count in enumerate(counts):
                if count > len(detector.kafka.partitions(topic := detector.topics.transactions)):
                    _grow(detector.kafka, topic, count)
                if step == 3:
                    detector.drain(600)
                    _empty_redis(infra)
                send(producer := detector.kafka.producer(), topic, records[step * 30_100 : (step + 1) * 30_100])
                producer.flush()
            detector.drain(600)
            outputs.append(outputs_of(detector))
    # Old partitions run weeks ahead of new ones here, which flags more decisions than need be.
    assert differences(*outputs).keys() <= {"decisions changed", "alerts changed"}
