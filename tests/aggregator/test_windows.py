"""The window kernel against a naive computation."""

import math
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_aggregator.features.definitions import CardMeasure, FeaturePolicy
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_schemas.validation import ValidatedBatch
from tests.support.naive_windows import earlier_attempts, kind_of, messy_log, seconds_of
from tests.support.rows import batch_of, features_by_id, payment

HOUR, DAY = 3_600, 86_400
WINDOWS = {"1h": HOUR, "24h": DAY, "30d": 30 * DAY}
EVERY_FEATURE = [f"card_{measure.name.lower()}_{window}" for measure in CardMeasure for window in WINDOWS]
TEXTS = {"merchant": "merchant_id", "category": "category", "channel": "channel", "country": "country"}
TEXTS["device"] = "device_id"
SPENDING, REVERSES_A = ("count", "amount_sum", "declined_count"), {"kind": "reversal", "original_id": "a"}


def distance_km(one, other):
    """By the chord between the two points, which is not how the kernel does it."""
    points = [
        (math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat))
        for lat, lon in ((math.radians(each["lat"]), math.radians(each["lon"])) for each in (one, other))
    ]
    return 2 * 6371 * math.asin(math.dist(*points) / 2)


def ratio(top, bottom):
    return top / bottom if top is not None and bottom else None


def naive(row, payments, declined, length):
    seconds = seconds_of(row)
    if kind_of(row) in ("refund", "reversal"):
        row = row | {"amount": -abs(row["amount"])}

    def within(span, attempts=payments):
        of_card = [(each["seconds"], each) for each in attempts if each["card_id"] == row["card_id"]]
        inside = [(at, each) for at, each in of_card if seconds - span < at <= seconds]
        return sorted(inside, key=lambda pair: pair[0])

    window, month = within(length), [each["amount"] for _, each in within(30 * DAY)]
    amounts, usual = [each["amount"] for _, each in window], statistics.median(month) if month else None
    mean, median = (statistics.fmean(amounts), statistics.median(amounts)) if amounts else (None, None)
    std = statistics.stdev(amounts) if len(amounts) > 1 else None
    located = [(at, each) for at, each in window if each.get("lat") is not None]
    merchants = {each.get("merchant_id") for _, each in window} - {None}
    expected = {
        "count": len(amounts),
        "amount_sum": sum(amounts),
        "amount_mean": mean,
        "amount_std": std,
        "amount_max": max(amounts, default=None),
        "amount_deviation": row["amount"] - mean if amounts else None,
        "amount_zscore": ratio(row["amount"] - mean, std) if amounts else None,
        "amount_median": median,
        "amount_ratio": ratio(row["amount"], median),
        "distinct_merchants": len(merchants) if row.get("merchant_id") else None,
        "seconds_since_last": seconds - window[-1][0] if window else None,
        "travel_speed": None,
        "outsized_count": sum(amount > 3 * usual for amount in amounts) if usual else None,
        "tiny_count": sum(amount * 10 < usual for amount in amounts) if usual else None,
        "peak_ratio": ratio(max(amounts, default=None), usual),
        "mean_ratio": ratio(mean, usual),
        "declined_count": len(within(length, declined)),
    }
    if located and row.get("lat") is not None:
        expected["travel_speed"] = distance_km(row, located[-1][1]) / (max(seconds - located[-1][0], 60) / HOUR)
    for name, field in TEXTS.items():
        same = sum(each.get(field) == row.get(field) for _, each in window)
        expected[f"same_{name}_count"] = same if row.get(field) else None
    assert expected.keys() == {measure.name.lower() for measure in CardMeasure}, "every measure needs a naive value"
    return expected


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 50), st.booleans())
def test_windows_equal_a_naive_computation_at_any_batch_size(seed, length, batch_rows, with_kinds):
    # Times cluster on the windows' edges, and run backwards by less than the lateness limit.
    steps = [0, 0, 0.125, 1, 1_800, HOUR - 0.125, HOUR, DAY - HOUR, DAY, *([] if with_kinds else [29 * DAY, 30 * DAY])]
    fields = {"lat": [None, 48.8, 40.4, -33.9], "lon": [2.3, -3.7, 151.2]} | dict.fromkeys(
        TEXTS.values(), (None, "x", "y")
    )
    log = messy_log(seed, length, steps, [0, 0, 0, 0.125, HOUR, DAY], 2, with_kinds, **fields)

    actual, attempts = features_by_id(log, batch_rows, base=EVERY_FEATURE), list(earlier_attempts(log))

    assert list(actual) == [log[index]["transaction_id"] for index, _, _ in attempts]
    for index, payments, declined in attempts:
        for window, length in WINDOWS.items():
            for measure, value in naive(log[index], payments, declined, length).items():
                found = actual[log[index]["transaction_id"]][f"card_{measure}_{window}"]
                expected = pytest.approx(math.nan if value is None else value, abs=1e-6, nan_ok=True)
                assert found == expected, (measure, window, index)


@pytest.mark.parametrize(
    ("log", "count", "total", "declined"),
    [
        ([("a", 500, {}), ("undo", 500, REVERSES_A), ("b", 900, {"outcome": "declined"})], 0, 0, 1),
        ([("a", 500, {}), ("undo", -200, REVERSES_A), ("undo", -200, REVERSES_A)], 1, 300, 0),
        ([("undo", 200, REVERSES_A), ("again", 100, REVERSES_A), ("a", 500, {})], 1, 200, 0),
        ([("a", 500, {}), ("undo", 0, REVERSES_A)], 0, 0, 0),
        ([("a", 500, {}), ("undo", 500, REVERSES_A | {"outcome": "declined"})], 1, 500, 0),
        ([("b", 500, {}), ("undo", 500, REVERSES_A)], 1, 500, 0),
        ([("a", 150, {"kind": "preauthorisation"})], 1, 150, 0),
        ([("a", 150, {"kind": "preauthorisation"}), ("b", 62, {"original_id": "a"})], 1, 62, 0),
        ([("b", 62, {"original_id": "a"}), ("a", 150, {"kind": "preauthorisation"})], 1, 62, 0),
        ([("a", 10, {}), ("recurring", 10, {"original_id": "a"})], 2, 20, 0),
        ([("a", 500, {}), ("back", 500, {"kind": "refund", "original_id": "a"})], 1, 500, 0),
    ],
)
def test_what_each_kind_and_outcome_counts_for_in_both_kernels(log, count, total, declined):
    names = [f"{entity}_{measure}_1h" for entity in ("card", "merchant") for measure in SPENDING]
    rows = [
        payment(name, 1, amount, merchant_id=None if fields.get("kind") == "reversal" else "m", **fields)
        for name, amount, fields in [*log, ("next", 1, {})]
    ]
    assert [features_by_id(rows, base=names)["next"][name] for name in names] == [count, total, declined] * 2


@given(st.lists(st.integers(0, 10**9), min_size=1, max_size=200))
def test_the_median_is_exact_for_any_amounts(cents):
    log = [payment(number, number, amount / 100) for number, amount in enumerate([*cents, 0])]
    last = features_by_id(log, base=["card_amount_median_1h"])[str(len(cents))]
    assert last["card_amount_median_1h"] == pytest.approx(statistics.median(cents) / 100, rel=1e-12)


def test_exactly_an_hour_ago_is_outside_the_hour():
    rows = features_by_id([payment("old", 0), payment("inside", HOUR - 0.001), payment("edge", HOUR)])
    assert (rows["inside"]["card_count_1h"], rows["edge"]["card_count_1h"]) == (1, 1)


def test_sums_are_exact_where_floats_would_drift():
    rows = features_by_id([payment(number, number, 0.1) for number in range(1_001)])
    assert rows["1000"]["card_amount_sum_1h"] == 100.0


@pytest.mark.parametrize("batch_rows", [1, 3])
def test_a_late_payment_sees_only_its_past_and_counts_for_later_ones(batch_rows):
    log = [payment("t30", 30), payment("t20", 20), payment("t10", 10), payment("t40", 40)]
    assert [row["card_count_1h"] for row in features_by_id(log, batch_rows).values()] == [0, 0, 0, 3]


def test_two_ids_alike_count_twice_and_a_repeat_does_not():
    rows = features_by_id([payment("a"), payment("b"), payment("a"), payment("c", 1)])
    assert list(rows) == ["a", "b", "c"]
    assert rows["c"]["card_count_1h"] == 2


@pytest.mark.parametrize(
    ("change", "causes"),
    [({"kind": "purchase"}, []), (REVERSES_A, ["id_reused"]), ({"outcome": "declined"}, ["id_reused"])],
)
def test_the_same_id_with_another_kind_or_outcome_is_no_repeat(change, causes):
    aggregator = Aggregator(FeaturePolicy(), FraudHistory(EntityKeys(bytes)))
    rows = ValidatedBatch.whole(batch_of([payment("a"), payment("a", **change)]))
    rows = aggregator.aggregate(rows, np.arange(2), [(CardCache(aggregator.plan), range(2))])
    assert (len(rows.batch), [each.cause for each in rows.rejections]) == (1, causes)


def test_history_is_partial_until_the_windows_fill_and_past_the_event_limit():
    log = [payment("first", 0), *(payment(number, 3 * DAY + number) for number in range(6))]
    rows = features_by_id(log, base=["card_count_24h"], max_card_events=4)
    assert [row["partial_history"] for row in rows.values()] == [True, False, False, False, False, False, True]
    assert rows["5"]["card_count_24h"] == 4


def test_a_payment_past_the_lateness_limit_is_flagged():
    log = [payment("start", 0), payment("old", 3 * DAY), payment("new", 9 * DAY), payment("late", 3 * DAY + 1)]
    rows = features_by_id(log, base=["card_count_24h"])
    assert (rows["new"]["partial_history"], rows["late"]["partial_history"]) == (False, True)


def test_a_transaction_without_a_card_passes_through_with_its_own_features():
    saturday_night = payment("t", 5 * DAY + 11 * HOUR, math.e - 1, card=None, attributes={"V1": -1.5})
    row = features_by_id([saturday_night])["t"]
    assert (row["is_night"], row["is_weekend"], row["amount_log"]) == (1, 1, pytest.approx(1))
    assert row["hour_sin"] == pytest.approx(math.sin(2 * math.pi * 23 / 24))
    assert math.isnan(row["card_count_1h"])
    assert row["attributes"] == [("V1", -1.5)]
