"""Windows over entities whose payments lie on the partitions of several workers."""

import numpy as np
import pyarrow as pa
import pytest

from fraudstream.offline.driver import FastPath
from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import TIME, times_ms, with_column
from fraudstream_schemas.control import Rule, Rules
from fraudstream_schemas.time import HOUR_MS, MINUTE_MS
from tests.support.detector import eventually, wait_for_log
from tests.support.rows import between, payment, transactions_of

WINDOWS = (
    "merchant_count_24h",
    "merchant_distinct_cards_24h",
    "place_amount_sum_1h",
    "place_seconds_since_last_1h",
    "card_distinct_places_24h",
)
MANY_CARDS = "device_distinct_cards_24h"


def _decline_many_cards(detector):
    request = FeatureSet.of([MANY_CARDS]).request()
    detector.publish([Rules(1, (Rule("many-cards", f"{MANY_CARDS} >= 5", "decline", features=request),))])


def _on_one_device(numbers):
    return [payment(each, each, card=f"c{each}", device_id="d") for each in numbers]


def test_two_workers_give_a_replay_the_offline_values_from_warmed_windows(detector, stream, cut_ms, first_model):
    rows = stream.whole()
    # To the minute, so that payments of one place and time lie on several partitions.
    stream = Stream.of("ties", with_column(rows, "event_time", pa.array(times_ms(rows) // MINUTE_MS * MINUTE_MS, TIME)))
    detector.change(features=FeaturePolicy(extra=WINDOWS), entities={"place": ("country", "channel")})
    expected = FastPath(detector.settings).features(transactions_of(stream))
    expected = expected.filter(times_ms(expected) >= cut_ms).select(["transaction_id", "partial_history", *WINDOWS])
    detector.publish(first_model.records("first"))
    detector.replay(between(stream, end_ms=cut_ms), decide_from_ms=cut_ms + HOUR_MS)
    for worker in [detector.start("aggregator", "scorer") for _ in range(2)]:
        wait_for_log(worker, "works on")
    eventually(lambda: detector.kafka.members("aggregator") == 2)
    detector.replay(between(stream, cut_ms))
    detector.drain()

    found = pa.Table.from_batches(each.select(expected.schema.names) for each in detector.scored_batches())
    found, expected = (each.sort_by("transaction_id") for each in (found, pa.table(expected)))
    assert found["transaction_id"] == expected["transaction_id"]
    for name in ("partial_history", *WINDOWS):
        np.testing.assert_array_equal(found[name], expected[name], name)
    assert not found["partial_history"].combine_chunks().true_count


@pytest.mark.slow
@pytest.mark.parametrize(
    "processes", [[("aggregator", "scorer")], [("aggregator",), ("scorer",)]], ids=["fused", "apart"]
)
def test_a_new_rule_sees_the_payments_before_it_and_so_does_a_restarted_worker(detector, first_model, processes):
    detector.publish(first_model.records("first"))
    first, *_ = [detector.start(*roles) for roles in processes]
    detector.send(_on_one_device(range(5)))
    detector.wait_for(detector.topics.decisions, 5)
    assert MANY_CARDS not in detector.features()["4"]

    _decline_many_cards(detector)
    probes = iter(range(100, 10_000))

    def computed():
        detector.send([payment(name := str(next(probes)), card=name, device_id=name)])
        return MANY_CARDS in eventually(lambda: detector.features().get(name))

    eventually(computed)
    detector.send(_on_one_device([5]))
    eventually(lambda: "5" in detector.features())
    first.stop(0)
    detector.send(_on_one_device([5, 6, 7]))
    detector.start(*processes[0])
    rows = eventually(lambda: {"6", "7"} <= (found := detector.features()).keys() and found)
    assert [(rows[each][MANY_CARDS], rows[each]["decided_by"]) for each in "567"] == [
        (cards, "rule:many-cards") for cards in (5, 6, 7)
    ]


@pytest.mark.slow
def test_a_worker_that_cannot_have_a_key_goes_on_deciding_when_a_rule_needs_one(detector, first_model, monkeypatch):
    (detector.folder / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(detector.folder / "file"))
    detector.change(cards=CardPolicy())
    detector.publish(first_model.records("first"))
    _decline_many_cards(detector)
    worker = detector.start("aggregator", "scorer")
    detector.send(_on_one_device(range(6)))
    assert len(detector.wait_for(detector.topics.decisions, 6)) == 6
    assert f"goes on without {MANY_CARDS}" in worker.log.read_text()
