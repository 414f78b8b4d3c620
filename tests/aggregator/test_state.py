"""Card state through checkpoints, changed settings and merges."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state import histories, watermark
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_aggregator.state.partition_map import CardPartitionMap
from fraudstream_aggregator.state.redis_store import STATE_FORMAT, PartitionStore, delete_state, read_card_history
from fraudstream_core.hashing import fingerprints
from fraudstream_schemas.validation import ValidatedBatch
from tests.support.naive_windows import messy_log
from tests.support.rows import NOON_MS, NOW_MS, batch_of, features_by_id, payment

HOUR, DAY = 3_600, 86_400


class Partition:
    """Goes on from what a store holds, as a worker does."""

    def __init__(self, store=None, **settings):
        self._aggregator, self._store = (
            Aggregator(FeaturePolicy(**settings), FraudHistory(EntityKeys(bytes)), precise=True),
            store,
        )
        plan, clock, self._offset = self._aggregator.plan, None, 0
        if store and (marker := store.claim()).offset:
            clock = watermark.resumed(marker.event_clock, marker.retention_ms, plan.retention_ms, NOW_MS)
            self._offset = marker.offset
        self.cards, self._stored = CardCache(plan, store and store.read, clock), self._offset

    def handle(self, payments):
        offsets, spans = self._offset + np.arange(len(payments)), [(self.cards, range(len(payments)))]
        self._offset += len(payments)
        return self._aggregator.aggregate(ValidatedBatch.whole(batch_of(payments)), offsets, spans).batch.to_pylist()

    def checkpoint(self):
        return self.cards.checkpoint(self._stored, self._offset)

    def store(self, **options):
        checkpoint, self._stored = self.checkpoint(), self._offset
        return self._store.write(checkpoint, **options)


def _store(detector, partition=0, client=None):
    return PartitionStore(client or detector.redis, detector.settings.bus.namespace, partition, "")


def _key(detector, name):
    return f"{{{detector.settings.bus.namespace}:0}}:{name}"


def _traffic(days):
    """One block of the watermark a day."""
    return [payment(f"{day}-{n}", day * DAY + n, card=f"busy-{n}") for day in days for n in range(255)]


@pytest.mark.parametrize("retention_stored", [True, False])
def test_a_longer_window_is_flagged_until_it_has_filled(detector, retention_stored):
    old = Partition(_store(detector))
    for days in (range(35), range(35, 70), range(70, 100)):
        old.handle([*_traffic(days), *([payment("last", 35 * DAY, card="rare")] if days.stop == 35 else [])])
        old.store()
    assert not detector.redis.hexists(_key(detector, "cards"), "rare")
    if not retention_stored:
        detector.redis.hdel(_key(detector, "marker"), "retention")
    assert not Partition(_store(detector)).handle([payment("same", 100 * DAY, card="rare")])[0]["partial_history"]

    def probe(day):
        """After a restart, and for a card that was forgotten, a new one and a busy one."""
        longer = Partition(_store(detector), extra=["card_count_90d"])
        rows = longer.handle(
            [payment(f"probe-{day}", day * DAY, card=card) for card in ("rare", f"new-{day}", "busy-0")]
        )
        longer.handle(_traffic(range(day, day + 30)))
        longer.store()
        return [row["partial_history"] for row in rows]

    assert [probe(day) for day in (100, 130, 160)] == [[True] * 3, [True] * 3, [False] * 3]


def test_a_lower_limit_of_events_takes_a_card_that_was_stored_under_a_higher_one(detector):
    old = Partition(_store(detector))
    old.handle([payment(n, n, merchant_id=f"m-{n}") for n in range(100)])
    old.store()
    rows = Partition(_store(detector), max_card_events=2).handle([payment(n, n, merchant_id="m") for n in (100, 101)])
    assert [row["card_distinct_merchants_24h"] for row in rows] == [100, 2]


@pytest.mark.parametrize("count", [200, 600])
def test_a_burst_far_ahead_of_all_other_traffic_makes_no_card_idle(count):
    steady = [payment(f"s{day}", day * DAY, card="steady") for day in range(28)]
    burst = [payment(f"b{n}", 400 * DAY, card=f"b{n}") for n in range(count)]
    assert features_by_id([*steady, *burst, payment("next", 28 * DAY, card="steady")])["next"]["card_count_30d"] == 28


def test_the_second_partition_to_decide_a_card_knows_of_the_first_until_that_is_stored(detector):
    partition_map = CardPartitionMap(detector.redis, detector.settings.bus.namespace)
    assert partition_map.note_decided({"a": 7, "b": 8}, 0, [0, 0]) == []
    assert partition_map.note_decided({"b": 9}, 0, [0, 0]) == []
    for offset in (3, 4):
        assert partition_map.note_decided({"a": offset, "b": offset, "c": offset}, 1, [9, 0]) == ["b"]
    assert partition_map.note_decided({"b": 5}, 1, [10, 0]) == []
    assert partition_map.note_decided({"a": 10, "b": 11}, 0, [10, 5]) == ["b"]


def test_no_command_has_3999_arguments(detector):
    """Redis's own log of commands has the calls that scripts make, too."""
    redis, cards, partition_map = (
        detector.redis,
        [f"c-{n}" for n in range(9_000)],
        CardPartitionMap(detector.redis, "map-test"),
    )
    with detector.redis.monitor() as monitor:
        partition = Partition(_store(detector, client=redis))
        partition.handle([payment(card, card=card) for card in cards])
        partition.store()
        assert all(_store(detector, client=redis).peek(cards)[1])
        partition.handle(_traffic(range(80)))
        idle = partition.store(shared=True)
        partition_map.claim(cards, 0, 0)
        partition_map.mark_split(partition_map.claim(cards, 1, 0))
        partition_map.forget(idle, 0)
        partition_map.note_decided(dict.fromkeys(cards, 0), 0, [0])
        redis.echo("the end")
        lines = iter(lambda: monitor.connection.read_response(disable_decoding=True), None)
        counts = []
        while not (line := next(lines)).endswith(b'"the end"'):
            counts.append(line.count(b'" "') + 1)
    assert len(idle) > 4_000 and partition_map.split == set(cards)
    assert 3_000 < max(counts) < 3_999


def test_state_of_an_older_format_is_never_taken_for_todays(detector):
    old = Partition(_store(detector))
    old.handle([payment("a")])
    old.store()
    detector.redis.hset(_key(detector, "marker"), "format", STATE_FORMAT - 1)
    assert _store(detector).peek(["c-1"]) is None
    marker = _store(detector).claim()
    assert (marker.offset, marker.cards, detector.redis.exists(_key(detector, "cards"))) == (None, 0, 0)


def test_the_partition_that_a_card_has_left_neither_outdates_nor_deletes_its_figures(detector):
    left, current = Partition(_store(detector, 0)), Partition(_store(detector, 1))
    current.handle([payment("later", 79 * DAY, 7)])
    current.store(shared=True)
    left.handle([payment("earlier")])
    left.store(shared=True)
    left.handle(_traffic(range(80)))
    assert left.store(shared=True) == ["c-1"]
    assert json.loads(detector.redis.get(f"{detector.settings.bus.namespace}:card:c-1"))["amount_sum_1h"] == 7


def test_a_cards_history_is_read_from_every_partition_in_time_order_and_without_copies(detector):
    copied = payment("copied", 5, 2.5, merchant_id="shop")
    for number, payments in enumerate(([copied, payment("last", 9, -1)], [payment("first", 1, 7), copied])):
        partition = Partition(_store(detector, number))
        partition.handle([*payments, payment("other", card="c-2")])
        partition.store()
    history = read_card_history(detector.redis, detector.settings.bus.namespace, 3, "c-1")
    assert (history.times_ms - NOON_MS).tolist() == [1_000, 5_000, 9_000]
    assert history.amounts.tolist() == [7, 2.5, -1]
    assert history.transaction_ids.tolist() == fingerprints(pa.array(["first", "copied", "last"])).tolist()
    assert (history.merchants != 0).tolist() == [False, True, False]
    assert not len(read_card_history(detector.redis, detector.settings.bus.namespace, 3, "unknown").times_ms)


def test_deleting_the_state_leaves_another_installations_keys(detector):
    redis, namespace = detector.redis, detector.settings.bus.namespace
    for each in (namespace, f"{namespace}-other"):
        partition = Partition(PartitionStore(redis, each, 0, ""))
        partition.handle([payment("a")])
        partition.store()
        CardPartitionMap(redis, each).claim(["c-1"], 0, 0)
    delete_state(redis, namespace)
    assert (len(redis.keys(f"*{namespace}:*")), len(redis.keys(f"*{namespace}-other:*"))) == (0, 4)


@given(
    st.lists(st.tuples(st.sampled_from([1, HOUR, 20 * DAY]), st.sampled_from("ab"), st.integers(0, 2), st.booleans())),
    st.sampled_from([3, 5_000]),
)
def test_a_card_that_merges_the_other_partitions_states_has_the_features_of_one_partition(script, limit):
    partitions, whole = [Partition(max_card_events=limit) for _ in range(3)], Partition(max_card_events=limit)
    names, seconds, last = [each.name for each in FeaturePolicy().card_features], 0, {}
    for number, (step, card, partition, repeats) in enumerate(script):
        seconds += step
        if not (repeats and card in last):
            last[card] = payment(number, seconds, 1 + number, card, merchant_id=f"m-{partition}")
        here, key = partitions[partition], np.zeros(1, np.int64)
        slots = here.cards.slots(batch_of([last[card]])["card_id"])
        for other in (each.checkpoint() for each in partitions if each is not here):
            states = dict(zip(other.card_ids.to_pylist(), other.states(0, len(other.card_ids)), strict=True))
            if len(table := here.cards.lacking(slots, key, histories.of_states(key, [states.get(card)]))):
                here.cards.merge(slots, key, table)
        found, expected = ([row[name] for row in each.handle([last[card]]) for name in names] for each in (here, whole))
        assert found == pytest.approx(expected, nan_ok=True)


def _card_features(rows):
    return [row[each.name] for row in rows for each in FeaturePolicy().card_features]


def test_reversals_and_preauthorisations_hold_across_restarts(detector):
    log, found = messy_log(0, 120, [1, 60], [0, 0, 90], merchant_id=["m", "n"]), []
    for start in range(0, len(log), 3):
        partition = Partition(_store(detector))
        found += partition.handle(log[start : start + 3])
        partition.store()
    assert _card_features(found) == pytest.approx(_card_features(Partition().handle(log)), nan_ok=True)


def test_the_figures_and_the_history_in_redis_hold_only_what_was_spent(detector):
    partition, namespace = Partition(_store(detector)), detector.settings.bus.namespace
    partition.handle(
        [
            payment("a", 0, 500),
            payment("undo", 1, 500, kind="reversal", original_id="a"),
            payment("b", 2, 900, outcome="declined"),
            payment("hold", 3, 150, kind="preauthorisation"),
            payment("fuel", 4, 62, original_id="hold"),
            payment("back", 5, 20, kind="refund"),
        ]
    )
    partition.store()
    figures = json.loads(detector.redis.get(f"{namespace}:card:c-1"))
    assert (figures["count_24h"], figures["amount_sum_24h"]) == (1, 62)
    assert read_card_history(detector.redis, namespace, 1, "c-1").amounts.tolist() == [62, -20]


def _merge(here, other):
    key, slots = np.zeros(1, np.int64), here.cards.slots(pa.array(["c-1"]))
    if len(table := here.cards.lacking(slots, key, histories.of_states(key, other.checkpoint().states(0, 1)))):
        here.cards.merge(slots, key, table)


@pytest.mark.parametrize("moved_first", [True, False])
def test_a_reversal_on_another_partition_counts_once_however_often_the_card_moves(moved_first):
    left, right = Partition(), Partition()
    left.handle([payment("a", 0, 500)])
    if moved_first:
        _merge(right, left)
    right.handle([payment("undo", 1, 200, kind="reversal", original_id="a")])
    for number, (here, other) in enumerate([(left, right), (left, right), (right, left), (left, right)]):
        _merge(here, other)
        assert here.handle([payment(number, 2 + number, 0)])[0]["card_amount_sum_1h"] == 300
