"""The window kernel against a naive computation."""

import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_aggregator.features.definitions import CardMeasure
from tests.support.rows import features_by_id, payment

HOUR, DAY = 3_600, 86_400
WINDOWS = {"1h": HOUR, "24h": DAY, "30d": 30 * DAY}
EVERY_FEATURE = [f"card_{measure.name.lower()}_{window}" for measure in CardMeasure for window in WINDOWS]
TEXTS = {"merchant": "merchant_id", "category": "category", "channel": "channel", "country": "country"}
TEXTS["device"] = "device_id"


def distance_km(one, other):
    """By the chord between the two points, which is not how the kernel does it."""
    points = [
        (math.cos(lat) * math.cos(lon), math.cos(lat) * math.sin(lon), math.sin(lat))
        for lat, lon in ((math.radians(each["lat"]), math.radians(each["lon"])) for each in (one, other))
    ]
    return 2 * 6371 * math.asin(math.dist(*points) / 2)


def ratio(top, bottom):
    return top / bottom if top is not None and bottom else None


def naive(seconds, row, earlier, length):
    def within(span):
        inside = [(at, each) for at, each in earlier if seconds - span < at <= seconds and each["amount"] >= 0]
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
    }
    if located and row.get("lat") is not None:
        expected["travel_speed"] = distance_km(row, located[-1][1]) / (max(seconds - located[-1][0], 60) / HOUR)
    for name, field in TEXTS.items():
        same = sum(each.get(field) == row.get(field) for _, each in window)
        expected[f"same_{name}_count"] = same if row.get(field) else None
    assert expected.keys() == {measure.name.lower() for measure in CardMeasure}, "every measure needs a naive value"
    return expected


# Times cluster on the windows' edges, and run backwards by less than the lateness limit.
steps = st.sampled_from([0, 0, 0.125, 1, 1_800, HOUR - 0.125, HOUR, DAY - HOUR, DAY, 29 * DAY, 30 * DAY])
lateness = st.sampled_from([0, 0, 0, 0.125, HOUR, DAY])
details = st.fixed_dictionaries(
    {
        "amount": st.sampled_from([0, 0.25, 1, 10, 10, 30, 30.25, 999.5, -10]),
        "card": st.sampled_from(["a", "a", "b"]),
        "location": st.sampled_from([(None, None), (48.8, 2.3), (40.4, -3.7), (-33.9, 151.2)]),
        **dict.fromkeys(TEXTS.values(), st.sampled_from([None, "x", "y"])),
    }
)


@given(st.lists(st.tuples(steps, lateness, details, st.booleans()), min_size=1, max_size=40), st.integers(1, 50))
def test_windows_equal_a_naive_computation_at_any_batch_size(script, batch_rows):
    log, distinct, clock = [], [], 0
    for number, (step, late, detail, repeated) in enumerate(script):
        clock += step
        fields = {name: value for name, value in detail.items() if name != "location"}
        row = payment(number, clock - late, lat=detail["location"][0], lon=detail["location"][1], **fields)
        distinct.append((clock - late, row))
        log += [row, row] if repeated else [row]

    actual = features_by_id(log, batch_rows, base=EVERY_FEATURE)

    assert list(actual) == [row["transaction_id"] for _, row in distinct]
    for number, (seconds, row) in enumerate(distinct):
        earlier = [(at, each) for at, each in distinct[:number] if each["card_id"] == row["card_id"]]
        for window, length in WINDOWS.items():
            for measure, value in naive(seconds, row, earlier, length).items():
                found = actual[row["transaction_id"]][f"card_{measure}_{window}"]
                expected = pytest.approx(math.nan if value is None else value, abs=1e-6, nan_ok=True)
                assert found == expected, (measure, window, number)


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
