"""Each of the things that the retrainer watches, on histories written by hand."""

import math

import numpy as np
import pytest

from fraudstream_retrainer.drift.concept import fraud_changed, labels_stopped
from fraudstream_retrainer.drift.data_quality import DataQualityMonitor
from fraudstream_retrainer.drift.monitor import DriftPolicy
from fraudstream_retrainer.drift.psi import bin_counts, psi, reference_histogram
from fraudstream_schemas.columns import pack_attributes
from tests.support.histories import add_day, at, empty_history, report


def index(reference, live):
    histogram = reference_histogram(np.array(reference, float))
    return psi(histogram, bin_counts(np.array(live, float), histogram.edges))


@pytest.mark.parametrize("live", [0, 1, math.nan])
def test_an_even_split_that_turns_all_one_way_gives_a_finite_alarm(live):
    assert 0.25 < index([0, 1] * 500, [live] * 1000) < math.inf


def test_identical_samples_give_zero():
    values = np.random.default_rng(0).normal(size=2000)
    assert index(values, values) == 0


@pytest.fixture
def history(tmp_path):
    return empty_history(tmp_path)


def signal(scale):
    return pack_attributes({"risk": np.random.default_rng(0).normal(size=400) * scale}, 400)


def broken_after_sound_days(history, **fields):
    for day in range(10):
        add_day(history, day, attributes=signal(1))
    add_day(history, 10, **{"attributes": signal(1)} | fields)
    return DataQualityMonitor(history).broken(at(10), ["attributes.risk"], [])


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("amount", lambda usual: usual * 100, "times its usual size"),
        ("amount", lambda usual: usual / 100, "about 0.0"),
        ("amount", lambda usual: np.r_[usual[:340], usual[340:] * 100], "times its usual size"),
        ("amount", [20.0] * 400, "stuck"),
        ("merchant_id", [None] * 400, "missing from 100%"),
        ("merchant_id", ["unknown"] * 400, "stuck"),
        ("category", lambda usual: [f"mcc-{name}" for name in usual], "never had"),
    ],
)
def test_a_broken_field_is_named_on_its_first_day(history, field, value, words):
    ((name, fault),) = broken_after_sound_days(history, **{field: value}).items()
    assert name == field
    assert words in fault


@pytest.mark.parametrize("scale", [1000, math.nan])
def test_a_broken_attribute_is_named(history, scale):
    assert list(broken_after_sound_days(history, attributes=signal(scale))) == ["attributes.risk"]


def test_customers_who_spend_twice_as_much_break_no_field(history):
    assert broken_after_sound_days(history, amount=lambda usual: usual * 2) == {}


def test_a_change_that_lasts_for_a_month_becomes_the_new_normal(history):
    watch, broken = DataQualityMonitor(history), []
    for day in range(60):
        add_day(history, day, amount=lambda usual, day=day: usual * (100 if day >= 10 else 1))
        broken += [at(day)] * bool(watch.broken(at(day), [], broken))
    assert broken == [at(day) for day in range(10, 39)]


def alarm_days(history, days):
    return [day for day in range(days) if fraud_changed(history, 0, at(day), DriftPolicy().misses_alarm, [])]


def with_misses(history, means, rows=lambda day: 100, on_day=lambda day: None, decision=lambda day: "allow"):
    rng = np.random.default_rng(1)
    for day, mean in enumerate(means):
        add_day(history, day, rows(day), decision(day))
        report(history, day, range(rng.poisson(mean)), on_day(day))


def test_a_rise_in_misses_is_seen_within_two_days_of_its_first_labels(history):
    with_misses(history, [3] * 40 + [12] * 15)
    assert alarm_days(history, 55)[0] in (48, 49)


def test_more_fraud_that_is_caught_raises_no_alarm(history):
    with_misses(history, [3] * 40 + [12] * 15, decision=lambda day: "review" if day >= 40 else "allow")
    assert alarm_days(history, 55) == []


def test_misses_that_rise_with_traffic_raise_no_alarm(history):
    with_misses(history, [5] * 40 + [15] * 15, rows=lambda day: 300 if day >= 40 else 100)
    assert alarm_days(history, 55) == []


def test_an_outbreak_at_one_merchant_is_left_to_merchant_risk(history):
    for day in range(55):
        add_day(history, day, 100, merchant_id=lambda usual: usual[:90] + ["m-bad"] * 10)
        report(history, day, [*range(day % 30, 90, 30), *range(90, 100 if day >= 40 else 90)])
    assert alarm_days(history, 55) == []


def test_a_rise_that_the_whole_hides_is_seen_in_its_segment_and_named(history):
    rng = np.random.default_rng(0)
    for day in range(45):
        add_day(history, day, category=lambda usual: ["gift" if row % 50 == 0 else usual[row] for row in range(400)])
        usual = [row for row in rng.choice(400, 30, replace=False) if row % 50]
        report(history, day, [*usual, *range(0, 250 if day >= 40 else 0, 50)])
    assert alarm_days(history, 52)[0] == 49
    assert fraud_changed(history, 0, at(49), 3.5, []).startswith("with the category 'gift', missed frauds were")


def test_a_backlog_of_late_labels_is_not_a_wave_of_fraud(history):
    with_misses(history, [5] * 55, on_day=lambda day: 48 if 30 <= day < 41 else None)
    assert alarm_days(history, 55) == []


def test_a_daily_feed_that_stops_is_noticed_in_days_although_analysts_go_on(history):
    with_misses(history, [8] * 40 + [0] * 15)
    for day in range(40, 55):
        report(history, day, [0], on_day=day, source="analyst")
    assert [day for day in range(55) if labels_stopped(history, at(day))] == list(range(50, 55))


def test_a_feed_with_a_few_labels_now_and_then_has_not_stopped(history):
    with_misses(history, [9] + [0] * 70 + [9, 9] + [0] * 30)
    assert not labels_stopped(history, at(103))


def test_a_feed_that_rests_at_weekends_has_not_stopped(history):
    with_misses(history, [8] * 55, on_day=lambda day: day + 7 + {5: 2, 6: 1}.get(day % 7, 0))
    assert not any(labels_stopped(history, at(day)) for day in range(55))
