"""The small mechanisms that recovery rests on, each without a server."""

import numpy as np
import pytest

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_retrainer.stage import DayClose
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.archive import Archive
from fraudstream_retrainer.store.journal import Journal
from fraudstream_retrainer.watermark import WatermarkTracker
from fraudstream_schemas.control import BarrierAck
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS
from fraudstream_schemas.validation import ValidatedBatch
from tests.support.rows import NOON_MS, batch_of, payment

DAY = 86_400


def _apply(cards, payments, first_offset):
    policy, rows = FeaturePolicy(), range(len(payments))
    aggregator = Aggregator(policy, FraudHistory(EntityKeys(bytes)))
    return aggregator.aggregate(
        ValidatedBatch.whole(batch_of(payments)), first_offset + np.array(rows), [(cards, rows)]
    ).batch


def _cards():
    return CardCache(Aggregator(FeaturePolicy(), FraudHistory(EntityKeys(bytes))).plan)


def test_a_card_skips_what_it_already_reflects_even_where_ids_cannot_tell():
    # The second "a" is refused. Then "b" pushes the first out of the history, so on a second reading it would count.
    cards, log = _cards(), [payment("a"), payment("a", 40 * DAY), payment("b", 40 * DAY)]
    _apply(cards, log, 0)
    assert len(_apply(cards, log[1:], 1)) == 0
    assert _apply(cards, [payment("c", 40 * DAY)], 3)["card_count_1h"].to_pylist() == [1]


def test_idle_cards_leave_memory_but_not_before_they_are_stored():
    cards = _cards()
    _apply(cards, [payment(n, card=f"old-{n}") for n in range(255)], 0)
    _apply(cards, [payment(f"new-{n}", n // 255 * 2 * DAY) for n in range(20 * 255)], 255)
    cards.drop_idle(stored_until=0)
    assert len(cards) == 256
    cards.drop_idle(stored_until=21 * 255)
    assert len(cards) == 1


def test_an_unrecorded_flush_is_discarded_but_an_archive_that_lost_its_journal_is_kept(tmp_path):
    archive = Archive(tmp_path, "event_time")
    for number in (1, 2, 3):
        archive.add(batch_of([payment(number)]))
        archive.flush(number)
    with pytest.raises(BadFile, match="newer than its journal"):
        Archive(tmp_path, "event_time", flushed=0)
    reopened = Archive(tmp_path, "event_time", flushed=2)
    assert reopened.read(reopened.days()[0])["transaction_id"].to_pylist() == ["1", "2"]


def test_a_journals_pending_output_is_published_unless_it_has_been_or_another_retrainer_has_closed_the_day():
    journal = Journal(state=RetrainerState(closed_until_ms=2 * DAY_MS))
    journal.stage(DayClose(control=[BarrierAck("t")]), [])
    assert journal.reconcile("") and journal.reconcile(f"earlier {DAY_MS}")
    assert not journal.reconcile(journal.receipt)
    assert not journal.reconcile(f"another {3 * DAY_MS}")
    assert journal.state.closed_until_ms == 3 * DAY_MS


def test_a_few_wrong_dates_cannot_move_the_clock():
    clock = WatermarkTracker()
    clock.observe(0, np.full(200, NOON_MS), 0)
    clock.observe(1, np.full(5, NOON_MS + 999 * DAY_MS), 100)
    assert clock.now_ms(100) == NOON_MS


def test_a_lagging_partition_holds_the_clock_back_until_it_catches_up_or_falls_silent():
    clock = WatermarkTracker()
    clock.observe(0, np.full(3, NOON_MS), 0)
    clock.observe(1, np.full(200, NOON_MS + DAY_MS), 20)
    assert clock.now_ms(20) == clock.now_ms(40, behind=[0]) == NOON_MS
    assert clock.now_ms(40) == NOON_MS + DAY_MS


def test_a_trickle_on_one_partition_does_not_stop_the_clock():
    clock = WatermarkTracker()
    clock.observe(0, np.full(200, NOON_MS), 0)
    clock.observe(1, np.full(1, NOON_MS), 0)
    assert clock.now_ms(0) == NOON_MS
