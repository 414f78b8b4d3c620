"""A worker's entity windows, on the in-memory transport."""

import json

import numpy as np
import pytest

from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import MAX_ENTITIES, FeatureSet
from fraudstream_aggregator.follower import follower, live, merge, starts
from fraudstream_aggregator.follower.live import LiveWindows
from fraudstream_aggregator.recovery.card_moves import PartitionSlice
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.memory import MemoryTransport
from fraudstream_core.kafka.records import Commit, Records, TopicPartition
from fraudstream_core.worker.outputs import batch_values
from fraudstream_schemas.control import Barrier
from fraudstream_schemas.time import to_datetime
from tests.support.detector import eventually
from tests.support.rows import NOON_MS, batch_of, payment

COUNT = FeatureSet.of(["merchant_count_1h"])


@pytest.fixture
def kafka(tmp_path):
    return MemoryTransport(Settings(home=tmp_path, bus={"partitions": 2}, features={"lateness": "1h"}))


def send(kafka, seconds, partitions):
    """A payment at one merchant at each of these seconds."""
    values = [json.dumps(payment(each, each, card=f"c{each}", merchant_id="m")).encode() for each in seconds]
    kafka.open_producer().send(Records(kafka.topics.transactions, values, None, partitions))


def commit(kafka, offsets):
    for partition, offset in offsets.items():
        kafka.group_offsets["aggregator", TopicPartition(kafka.topics.transactions, partition)] = Commit(offset)


def read(windows, partition, offsets, replay=True):
    """Each feature's values by name, and the flags."""
    eventually(lambda: not windows.wait_for({partition: offsets}, replay))
    span = PartitionSlice(partition, None, 0, slice(0), range(len(offsets)))
    found = windows.values([span], np.array(offsets))
    return {each.name: row.tolist() for each, row in zip(found.features, found.values, strict=True)}, found.partial


def started(windows, committed, features=COUNT):
    windows.use(features)
    windows.await_rebuild()
    windows.assign(committed)


def test_a_rebuild_reads_little_more_than_the_windows_need(kafka, monkeypatch):
    send(kafka, range(0, 60 * 30_000, 60), [0, 1] * 15_000)
    commit(kafka, {0: 14_990, 1: 14_990})
    queued, queue = [], follower.Follower._queue
    monkeypatch.setattr(follower.Follower, "_queue", lambda *each: (queued.append(len(each[1])), queue(*each)))
    with LiveWindows(kafka) as windows:
        started(windows, {1: 14_990})
        values, partial = read(windows, 1, range(14_990, 15_000))
    assert values == {"merchant_count_1h": [59] * 10}
    assert not partial.any()
    assert not windows.gauges()["entity_windows_short"]
    assert sum(queued) < 10_000


def test_a_rebuild_that_memory_cuts_short_flags_its_rows(tmp_path):
    kafka = MemoryTransport(Settings(home=tmp_path, bus={"partitions": 1}, worker={"entity_megabytes": 1}))
    send(kafka, np.arange(40_000) / 20, [0] * 40_000)
    commit(kafka, {0: 39_999})
    with LiveWindows(kafka) as windows:
        started(windows, {0: 39_999})
        values, partial = read(windows, 0, range(39_999, 40_000))
    assert 0 < values["merchant_count_1h"][0] < 39_999
    assert partial.all()
    assert windows.gauges()["entity_windows_short"]


def test_the_state_outlasts_a_session_and_serves_uncommitted_rows_again(kafka):
    send(kafka, [1, 2, 3], [0, 1, 0])
    windows = LiveWindows(kafka)
    with windows:
        started(windows, {0: 0})
        assert read(windows, 0, range(2))[0] == {"merchant_count_1h": [0, 2]}
    send(kafka, [4], [1])
    kafka.logs[kafka.topics.transactions][0][0] = None, kafka.logs[kafka.topics.transactions][0][0][1]
    with windows:
        started(windows, {0: 0, 1: 0})
        assert read(windows, 0, range(2))[0] == {"merchant_count_1h": [0, 2]}
        assert read(windows, 1, range(2))[0] == {"merchant_count_1h": [1, 3]}


def test_a_worker_that_inherits_a_partition_far_behind_rebuilds(kafka, monkeypatch):
    monkeypatch.setattr(follower, "_MAX_AHEAD", 200)
    monkeypatch.setattr(follower, "_TRIM_MS", 0)
    send(kafka, range(1_000), [1] * 999 + [0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0})
        assert read(windows, 0, range(1))[0] == {"merchant_count_1h": [999]}
        eventually(lambda: not windows._serving.holds({1: 0}))
        windows.assign({0: 0, 1: 0})
        assert read(windows, 1, range(3))[0] == {"merchant_count_1h": [0, 1, 2]}


def test_a_rebalance_brings_in_what_warm_has_sent_and_ignores_moved_cards(kafka):
    def send_history(values, header):
        kafka.open_producer().send(Records(kafka.history_topic, values, None, [0], header))

    send(kafka, [3], [0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0})
        assert read(windows, 0, range(1))[0] == {"merchant_count_1h": [0]}
        send_history([b"a moved card"], {headers.MOVED: "0"})
        windows.assign({0: 0})
        assert not windows._next
        history = batch_of([payment(each, each, merchant_id="m") for each in (1, 2)])
        send_history(
            batch_values(kafka, kafka.history_topic, history), {headers.SOURCE: "0", headers.SOURCE_OFFSET: "0"}
        )
        windows.assign({0: 0})
        assert read(windows, 0, range(1))[0] == {"merchant_count_1h": [2]}
        windows.assign({0: 0})
        assert not windows._next


def test_a_commit_past_the_end_of_the_log_is_not_waited_for(kafka):
    send(kafka, [1, 2], [0, 1])
    commit(kafka, {0: 50})
    with LiveWindows(kafka) as windows:
        windows.use(COUNT)
        assert windows._next.wait_until_rebuilt(30)


def test_dates_ahead_of_the_clock_do_not_shorten_a_rebuild(kafka, monkeypatch):
    monkeypatch.setattr(starts, "wall_clock_ms", lambda: NOON_MS + 100_000)
    send(kafka, [*range(100), *range(10**6, 10**6 + 40)], [0] * 140)
    assert starts.find_starts(kafka, {0: 140, 1: 0}, 3_600_000, 10_000).offsets == {0: 0, 1: 0}


def test_a_model_may_add_entities_to_the_most_that_the_settings_declare(kafka):
    declared = FeatureSet.of((), {f"e{each}": [f"f{each}"] for each in range(MAX_ENTITIES)})
    send(kafka, [1, 2], [0, 0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0}, declared | FeatureSet.of(["shop_count_1h"], {"shop": ["merchant"]}))
        assert read(windows, 0, range(2))[0] == {"shop_count_1h": [0, 1]}


def test_rows_far_ahead_of_the_workers_other_partition_are_read_again_later(tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_MAX_AHEAD", 100)
    monkeypatch.setattr(follower, "_MAX_QUEUED", 100)
    kafka = MemoryTransport(Settings(home=tmp_path, bus={"partitions": 2}, worker={"batch_records": 20}))
    send(kafka, range(1_000), [1] * 999 + [0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0, 1: 0})
        assert windows.wait_for({0: range(1)}) == {0: 0}
        for start in range(0, 999, 37):
            counts = read(windows, 1, range(start, start + 37))[0]["merchant_count_1h"]
            assert counts == list(range(start, start + 37))
        assert read(windows, 0, range(1))[0] == {"merchant_count_1h": [999]}


def test_a_partition_that_gives_nothing_is_left_behind_and_rows_are_flagged(kafka, monkeypatch):
    monkeypatch.setattr(follower, "_STALLED_MS", 100)
    open_reader, stalled = kafka.open_reader, {TopicPartition(kafka.topics.transactions, 1)}

    def stalling(options=None):
        reader = open_reader()
        reader.paused = stalled if options is follower._OPTIONS else set()
        return reader

    monkeypatch.setattr(kafka, "open_reader", stalling)
    send(kafka, [-200_000, 1, 2], [0, 1, 0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0})
        values, partial = read(windows, 0, range(1, 2))
        assert (values, partial.tolist()) == ({"merchant_count_1h": [0]}, [True])
        stalled.clear()
        read(windows, 0, range(1, 2))
        eventually(lambda: not windows._serving.wait_for({1: range(1)}, 0))
        send(kafka, [3], [0])
        values, partial = read(windows, 0, range(2, 3))
        assert (values, partial.tolist()) == ({"merchant_count_1h": [2]}, [False])


def test_live_payments_go_on_flagged_while_new_windows_are_rebuilt(kafka, monkeypatch):
    send(kafka, [-200_000, 1, 2, 3], [0, 1, 0, 0])
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0})
        read(windows, 0, range(1))
        slow, locate = [True], follower.Follower._locate
        monkeypatch.setattr(live, "_NEW_FEATURES_SECONDS", 0)
        monkeypatch.setattr(follower.Follower, "_locate", lambda each: (eventually(lambda: not slow), locate(each)))
        windows.use(FeatureSet.of(["merchant_count_1h", "merchant_amount_sum_1h"]))
        values, partial = read(windows, 0, range(1, 2), replay=False)
        slow.clear()
        assert (values, partial.tolist()) == ({"merchant_count_1h": [1]}, [True])
        values, partial = read(windows, 0, range(2, 3))
        assert (values, partial.tolist()) == ({"merchant_amount_sum_1h": [20], "merchant_count_1h": [2]}, [False])
        windows.use(FeatureSet.of(["card_count_1h"]))
        assert (windows.values([], np.arange(0)), windows.in_use) == (None, False)


def test_a_batch_is_decoded_again_only_if_a_record_gave_no_row(kafka):
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0, 1: 0})
        send(kafka, [1, 2, 3], [1, 0, 1])
        kafka.open_producer().send(Records(kafka.topics.transactions, [b"no payment"], None, [1]))
        (batch,) = (each.by_partition() for each in kafka.read_batches(kafka.topics.transactions))
        eventually(lambda: not windows.wait_for(batch.offset_ranges()))
        assert windows.decoded(batch) is None
        assert windows.decoded(batch.before({1: 2})).batch["transaction_id"].to_pylist() == ["2", "1", "3"]


def test_records_far_ahead_of_the_worker_are_not_kept_decoded(kafka, monkeypatch):
    monkeypatch.setattr(follower, "_MAX_DECODED_BYTES", 1_000)
    with LiveWindows(kafka) as windows:
        started(windows, {0: 0, 1: 0})
        send(kafka, range(100), [0] * 100)
        assert read(windows, 0, range(100))[0] == {"merchant_count_1h": list(range(100))}
        assert not windows._serving.decoded({0: range(100)})


def test_a_replayed_row_waits_for_a_silent_partition_only_until_the_barrier(kafka, monkeypatch):
    for module in (follower, merge):
        monkeypatch.setattr(module, "GRACE_MS", 10**9)
    with LiveWindows(kafka) as windows, ControlListener(kafka) as windows.listener:
        started(windows, {0: 0, 1: 0})
        send(kafka, [1], [0])
        assert windows._next.wait_for({0: range(1)}, 0.2) == {0: 0}
        publish_control(kafka, [Barrier("b", to_datetime(NOON_MS), {0: 1}, {})])
        assert read(windows, 0, range(1))[0] == {"merchant_count_1h": [0]}
