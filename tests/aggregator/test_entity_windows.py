"""The entity windows against a naive computation, and their limits."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fraudstream_aggregator.entity_windows import ledger, windows
from fraudstream_aggregator.entity_windows.windows import TIME, EntityWindows
from fraudstream_aggregator.features.definitions import EntityMeasure, FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_schemas.time import DAY_MS, HOUR_MS
from tests.support.naive_windows import earlier_attempts, messy_log, seconds_of
from tests.support.rows import NOON_MS, batch_of, payment

HOUR, DAY = 3_600, 86_400
KEYS = EntityKeys(lambda: bytes(32))
MEASURES = [each.name.lower() for each in EntityMeasure if each != EntityMeasure.DISTINCT]
STEMS = [f"{entity}_{measure}" for entity in ("device", "merchant", "pair") for measure in MEASURES]
STEMS += ["device_distinct_cards", "device_distinct_merchants", "merchant_distinct_cards", "card_distinct_devices"]
EVERY_FEATURE = FeatureSet.of(
    [f"{stem}_{window}" for stem in STEMS for window in ("1h", "24h")], {"pair": ["device", "country"]}
)
TEXTS = {"device_id": [None, "x", "x", "y"], "merchant_id": [None, "m", "n"], "country": [None, "fr", "fr"]}


def key_of(row, entity):
    values = tuple(row.get(field) for field in EVERY_FEATURE.entities[entity].fields)
    return None if None in values else values


def naive(feature, row, payments, declined):
    entity, *counted = EVERY_FEATURE.entities_of(feature)
    if any(key_of(row, each) is None for each in (entity, *counted)):
        return math.nan
    now, key = seconds_of(row), key_of(row, entity)
    attempts = declined if feature.measure == EntityMeasure.DECLINED_COUNT else payments
    start = now - feature.window.ms / 1000
    window = [each for each in attempts if start < each["seconds"] <= now and key_of(each, entity) == key]
    match feature.measure:
        case EntityMeasure.COUNT | EntityMeasure.DECLINED_COUNT:
            return len(window)
        case EntityMeasure.AMOUNT_SUM:
            return sum(each["amount"] for each in window)
        case EntityMeasure.SECONDS_SINCE_LAST:
            return min((now - each["seconds"] for each in window), default=math.nan)
        case EntityMeasure.DISTINCT:
            return len({key_of(each, *counted) for each in window} - {None})


def applied(state, events, batch_rows):
    results = [state.apply(events[start : start + batch_rows]) for start in range(0, len(events), batch_rows)]
    return np.hstack([values for values, _ in results]), np.hstack([partial for _, partial in results])


def computed(log, batch_rows=1_000, features=EVERY_FEATURE, lateness_ms=2 * DAY_MS, max_bytes=None):
    state = EntityWindows(features, lateness_ms, max_bytes)
    state.complete_from_ms = 0
    return applied(state, state.events(batch_of(log), KEYS), batch_rows)


def assert_naive(log, values, wanted=lambda index: True):
    for index, payments, declined in earlier_attempts(log):
        if wanted(index):
            expected = [naive(each, log[index], payments, declined) for each in EVERY_FEATURE.entity_features]
            np.testing.assert_array_equal(values[:, index], expected, f"record {index}")


@given(st.integers(0, 10**6), st.integers(1, 40), st.integers(1, 50))
def test_every_measure_equals_a_naive_computation_at_any_batch_size(seed, length, batch_rows):
    steps = [0, 0, 0.125, 1, 1_800, HOUR - 0.125, HOUR, DAY - HOUR, DAY]
    log = messy_log(seed, length, steps, [0, 0, 0, 0.125, HOUR, DAY], **TEXTS)
    values, partial = computed(log, batch_rows)
    assert_naive(log, values)
    assert not partial.any()


@pytest.mark.parametrize(("cards", "delays"), [(2, [0]), (40, [0, 1, 2.5, 7, 60]), (400, range(0, 2 * HOUR, 7))])
def test_a_hot_key_is_exact_however_late_its_records_come(cards, delays):
    log = messy_log(cards, 1_500, [0, 1, 5, 20], delays, cards, device_id=["x"], merchant_id=["m"], country=["fr"])
    assert_naive(log, computed(log, 97)[0], lambda index: index % 23 == 0)


@pytest.fixture
def long_log(monkeypatch):
    """Ten days, in which a few records are dated years wrong or come too late."""
    monkeypatch.setattr(windows, "BLOCK_RECORDS", 256)
    delays = [0] * 60 + [1, HOUR, 2 * HOUR] * 10 + [2 * DAY, 2.5 * DAY, 3 * DAY, 900 * DAY, -900 * DAY]
    return messy_log(1, 1_500, [0, 300, 600, 1_500], delays, 30, **TEXTS)


@pytest.mark.parametrize("max_bytes", [None, 150_000])
def test_expiry_leaves_each_row_exact_or_flagged_at_any_batch_size(long_log, max_bytes):
    values, partial = computed(long_log, 1_000, lateness_ms=2 * HOUR_MS, max_bytes=max_bytes)
    assert_naive(long_log, values, lambda index: not partial[index] and index % 7 == 0)
    assert 0 < partial.mean() < (0.6 if max_bytes else 0.05)
    for batch_rows in (1, 255):
        again = computed(long_log, batch_rows, lateness_ms=2 * HOUR_MS, max_bytes=max_bytes)
        np.testing.assert_array_equal(again[0], values)
        np.testing.assert_array_equal(again[1], partial)


def test_a_rebuild_from_a_later_start_gives_the_same_values(long_log):
    log = [row for row in long_log if seconds_of(row) < NOON_MS / 1000 + 100 * DAY]
    values, partial = computed(log, lateness_ms=2 * HOUR_MS)
    state = EntityWindows(EVERY_FEATURE, 2 * HOUR_MS)
    events = state.events(batch_of(log), KEYS)
    state.complete_from_ms = int(events[:501, TIME].max()) + HOUR_MS
    rebuilt, rebuilt_partial = state.apply(events[501:])
    compared = ~(rebuilt_partial | partial[501:])
    assert compared.mean() > 0.7
    np.testing.assert_array_equal(rebuilt[:, compared], values[:, 501:][:, compared])


def devices_once_each(state, times_ms):
    """Returns the events of purchases that each have a new device and a new card."""
    events = state.events(batch_of([payment(0, device_id="x")]), KEYS).repeat(len(times_ms), axis=0)
    events[:, TIME] = times_ms
    events[:, ledger.KEYS : ledger.NAMED_ID] = np.random.default_rng(0).integers(1, 2**62, (len(times_ms), 3))
    return events


@pytest.mark.parametrize("first_ms", [NOON_MS, 0])
def test_memory_stops_growing_once_payments_expire_whatever_the_first_date(first_ms):
    state = EntityWindows(FeatureSet.of(["device_distinct_cards_1h"]), 0)
    events, sizes = devices_once_each(state, NOON_MS + 20_000 * np.arange(200_000)), []
    events[0, TIME] = first_ms
    for part in np.split(events, 100):
        partial = state.apply(part)[1]
        sizes.append(state.bytes_used)
    assert max(sizes[50:]) <= 1.1 * max(sizes[:50]) < 4e6
    assert not partial.any()


@pytest.mark.parametrize("ahead_every", [10**6, 10])
def test_past_the_memory_limit_the_newest_payments_still_count_and_rows_are_flagged(ahead_every):
    state = EntityWindows(FeatureSet.of(["device_count_24h", "device_distinct_cards_24h"]), DAY_MS, 2_000_000)
    state.complete_from_ms, numbers = 0, np.arange(1, 100_001)
    events = devices_once_each(state, NOON_MS + numbers + (numbers % ahead_every == 0) * DAY_MS)
    events[-2, ledger.KEYS] = events[-3, ledger.KEYS]
    for part in np.split(events, 100):
        values, partial = state.apply(part)
        assert state.bytes_used <= 2_000_000
    assert (values[:, -2].tolist(), partial[-2]) == ([1, 1], True)


def test_history_is_partial_until_the_windows_fill_but_not_for_a_row_without_the_key():
    log = [payment(0, device_id="x"), payment(1, 1), payment(2, 12 * HOUR + 1, device_id="x")]
    state = EntityWindows(FeatureSet.of(["device_count_1h"]), 0)
    values, partial = state.apply(state.events(batch_of([*log, payment(3, 13 * HOUR, device_id="x")]), KEYS))
    np.testing.assert_array_equal(values, [[0, math.nan, 0, 1]])
    assert partial.tolist() == [True, False, True, False]


def test_a_window_longer_than_the_log_is_refused():
    with pytest.raises(ValueError, match="the limit is 30d"):
        FeatureSet.of(["device_count_31d"])


def test_a_reversal_counts_under_the_keys_of_the_original():
    log = [
        payment("a", 0, 500, device_id="x"),
        payment("b", 1, 900, device_id="x", outcome="declined"),
        payment("c", 2, 40, "c-2", device_id="x"),
        payment("undo", 3, 500, kind="reversal", original_id="a"),
        payment("d", 4, 1, "c-3", device_id="x"),
    ]
    names = ["device_count_1h", "device_amount_sum_1h", "device_distinct_cards_1h", "device_declined_count_1h"]
    values, _ = computed(log, features=FeatureSet.of(names))
    assert (values[:, 2].tolist(), values[:, 4].tolist()) == ([1, 500, 1, 1], [1, 40, 1, 1])
