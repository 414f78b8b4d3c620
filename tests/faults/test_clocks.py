"""A producer whose clock is ahead, on a topic that takes any timestamp."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from fraudstream.operations.doctor.examination import examine
from fraudstream_aggregator.recovery import clock_check
from fraudstream_aggregator.recovery.backfill import card_transactions
from fraudstream_aggregator.recovery.clock_check import ClockCheck
from fraudstream_aggregator.recovery.log import ClockReading, RecoveryLog
from fraudstream_aggregator.state.watermark import NOW
from fraudstream_core.kafka.commits import transaction
from fraudstream_core.kafka.records import OutputBatch
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, wall_clock_ms
from fraudstream_schemas.validation import ValidatedBatch
from tests.support.detector import wait_for_log
from tests.support.rows import NOON_MS, batch_of, payment
from tests.upgrade.released import RELEASES, Version

FUSED = ("aggregator", "scorer")


def _at(name, time_ms, card):
    return payment(name, (time_ms - NOON_MS) / 1_000, card=card)


def _send(detector, name, times, card=None):
    """To one partition, each stamped with its own time if that is ahead."""
    producer = detector.kafka.producer()
    for number, time_ms in enumerate(times):
        value = json.dumps(_at(f"{name}-{number}", time_ms, card or f"{name}-{number}"))
        producer.produce(detector.topics.transactions, value, partition=0, timestamp=max(time_ms, wall_clock_ms()))
    assert producer.flush(30) == 0


def _count_now(detector, name):
    _send(detector, name, [wall_clock_ms()], "steady")
    detector.checkpointed()
    return detector.features()[f"{name}-0"]["card_count_30d"]


def _clock_faults(detector):
    return " ".join(each.detail for each in examine(detector.kafka, 10) if each.check == "clocks" and each.mend)


def _steady_card_and_a_wrong_clock(detector):
    """28 payments on one card, then 3,000 that are a year ahead."""
    limit = ConfigEntry("message.timestamp.after.max.ms", str(2**62), incremental_operation=AlterConfigOpType.SET)
    topic = ConfigResource("topic", detector.topics.transactions, incremental_configs=[limit])
    detector.kafka.admin.incremental_alter_configs([topic])[topic].result()
    _send(detector, "steady", [wall_clock_ms() - days * DAY_MS for days in range(28, 0, -1)], "steady")
    detector.checkpointed()
    assert not _clock_faults(detector)
    _send(detector, "year", [wall_clock_ms() + 365 * DAY_MS] * 3_000)
    detector.checkpointed()
    assert "offset 28 of partition 0" in _clock_faults(detector)


def test_payments_from_the_future_erase_no_history(detector):
    detector.start(*FUSED)
    _steady_card_and_a_wrong_clock(detector)
    _send(detector, "hours", [(now_ms := wall_clock_ms()) + 23 * HOUR_MS] * 5_000)

    assert _count_now(detector, "after") == 28
    assert [each["cause"] for each in detector.read(detector.topics.dead_letters)] == ["future_time"] * 3_000
    clock = detector.redis.hget(f"{{{detector.settings.bus.namespace}:0}}:marker", "clock")
    assert now_ms - 2 * HOUR_MS < np.frombuffer(clock, np.int64)[NOW] <= wall_clock_ms()
    assert [sum(map(len, card_transactions(detector.kafka, card))) for card in ("steady", "year-0")] == [29, 0]


@pytest.mark.slow
def test_state_that_the_first_release_left_in_the_future_is_repaired(infra, first_model):
    with infra.detector(partitions=1) as detector:
        released = Version(detector, RELEASES[0]).start("aggregator")
        _steady_card_and_a_wrong_clock(detector)
        assert released.stop() == 0
        assert "The Redis state of partition(s) 0 is dated in the future" in _clock_faults(detector)

        detector.publish(first_model.records("first"))
        wait_for_log(detector.start(*FUSED), "dated in the future")
        assert _count_now(detector, "repaired") == 28
        assert "Redis" not in _clock_faults(detector)
        assert not detector.read(detector.topics.dead_letters)
        assert RecoveryLog.if_exists(detector.kafka).records(ClockReading)


@pytest.mark.parametrize("batch_rows", [1, 4, 12])
def test_a_rebuild_years_later_refuses_the_same_records(detector, monkeypatch, batch_rows):
    kafka, partitions, offsets = detector.kafka, np.arange(12) % 2, np.arange(12) // 2
    ahead_ms = [0, 0, 300 * DAY_MS, 0, 0, DAY_MS + 1, DAY_MS, 300 * DAY_MS, DAY_MS + 1, 0, 300 * DAY_MS, DAY_MS + 1]
    batch = batch_of([_at(number, NOON_MS + ms, "c") for number, ms in enumerate(ahead_ms)])

    def refused(check, rows, time_ms, output):
        monkeypatch.setattr(clock_check, "wall_clock_ms", lambda: time_ms)
        records = SimpleNamespace(partitions=partitions[rows], offsets=offsets[rows])
        checked = check.reject_future(ValidatedBatch.whole(batch[rows]), records, output)
        return [rows.start + each.position for each in sorted(checked.rejections)]

    live = ClockCheck(RecoveryLog(kafka, "topic"))
    with transaction(kafka, "test") as output:
        found = [refused(live, slice(n, n + 4), NOON_MS + n // 8 * MINUTE_MS, output) for n in (0, 4, 8)]
    assert found == [[2], [5, 7], [10]]

    rebuild, later_ms = ClockCheck(RecoveryLog(kafka, "topic")), NOON_MS + 900 * DAY_MS
    again = [refused(rebuild, slice(n, n + batch_rows), later_ms, OutputBatch()) for n in range(0, 12, batch_rows)]
    assert [position for some in again for position in some] == [2, 5, 7, 10]
    assert not refused(ClockCheck(RecoveryLog(kafka, "a later topic")), slice(0, 12), later_ms, OutputBatch())
