"""The merge of partitions by event time."""

import numpy as np
import pytest

from fraudstream_aggregator.follower.merge import GRACE_MS, OFFSET, PARTITION, EventTimeMerge
from fraudstream_schemas.time import DAY_MS
from tests.support.rows import NOON_MS

LATER_MS = NOON_MS + 30 * DAY_MS


def rows(partition, times, sent_ms=None, read_at=0, first=0):
    times = NOON_MS + np.array(times)
    offsets = first + np.arange(len(times))
    return np.column_stack(
        np.broadcast_arrays(times, partition, offsets, times if sent_ms is None else sent_ms, read_at)
    )


def taken(merge, lagging=(), now_ms=0, backlog=False):
    found = merge.take(lagging, now_ms, backlog)
    return [] if found is None else (found[:, 0] - NOON_MS).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_a_backlog_comes_out_in_the_order_sent_however_it_is_fetched(seed):
    random = np.random.default_rng(seed)
    times, partitions = np.sort(random.integers(0, 300, 600)), random.choice(4, 600, p=[0.7, 0.2, 0.09, 0.01])
    sent = LATER_MS + np.arange(600)
    unread = {each: rows(each, times[partitions == each], sent[partitions == each]) for each in range(4)}
    merge, out = EventTimeMerge(range(4), 10_000), []
    while unread:
        partition, count = random.choice(list(unread)), random.integers(1, 40)
        merge.add(partition, unread[partition][:count])
        if len(rest := unread.pop(partition)[count:]):
            unread[partition] = rest
        out.append(merge.take(list(unread), GRACE_MS))
    assert np.concatenate([each for each in out if each is not None])[:, PARTITION].tolist() == partitions.tolist()


def test_a_live_payment_waits_for_no_silent_partition():
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [5]))
    assert taken(merge) == [5]


def test_payments_dated_to_the_second_do_not_wait_for_the_next_second():
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [0, 0, 0], NOON_MS + np.array([10, 30, 50])))
    merge.add(1, rows(1, [0, 0], NOON_MS + np.array([20, 40])))
    assert merge.take([0, 1], 0)[:, [PARTITION, OFFSET]].tolist() == [[0, 0], [1, 0], [0, 1]]


@pytest.mark.parametrize(("sent_ms", "backlog"), [(LATER_MS, False), (None, True)], ids=["replay", "backlog"])
def test_a_silent_partition_is_waited_for_briefly_while_event_time_runs_fast(sent_ms, backlog):
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [5, 9], sent_ms))
    assert taken(merge, backlog=backlog) == []
    merge.add(1, rows(1, [1, 7], sent_ms, read_at=10))
    assert taken(merge, now_ms=10, backlog=backlog) == [1, 5]
    assert taken(merge, now_ms=10 + GRACE_MS, backlog=backlog) == [7, 9]


def test_a_late_payment_holds_up_no_live_one():
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [0]))
    merge.add(1, rows(1, [1]))
    assert taken(merge) == [0, 1]
    merge.add(0, rows(0, [-DAY_MS, 2], NOON_MS + 2, first=1))
    assert taken(merge) + taken(merge) == [-DAY_MS, 2]


@pytest.mark.parametrize("wrong", [[DAY_MS], [-DAY_MS], [-DAY_MS] * 5])
def test_wrong_dates_move_no_other_row(wrong):
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [1, 3, *wrong, *range(5, 30, 2)], NOON_MS))
    merge.add(1, rows(1, range(2, 30, 2)))
    assert [each for each in taken(merge) if each not in wrong] == list(range(1, 30))


def test_a_partition_keeps_its_order_where_timestamps_fall():
    merge = EventTimeMerge(range(2), 100)
    merge.add(0, rows(0, [1, 1, 1], NOON_MS + np.array([9, 3, 5])))
    merge.add(1, rows(1, [1], NOON_MS + 4))
    assert merge.take((), 0)[:, [PARTITION, OFFSET]].tolist() == [[1, 0], [0, 0], [0, 1], [0, 2]]


def test_more_rows_of_one_time_than_it_may_hold_still_go():
    merge = EventTimeMerge(range(2), 20)
    merge.add(0, rows(0, [1] * 11))
    merge.add(1, rows(1, [1] * 11))
    assert len(taken(merge, lagging=[0, 1])) == 22
