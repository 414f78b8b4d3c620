"""The kernel that gives each transaction its card's features, and then adds it to the card's history."""

import math
from typing import NamedTuple

import numpy as np

from fraudstream_aggregator.features import aggregations
from fraudstream_aggregator.features.definitions import (
    MOST_CARD_EVENTS,
    OUTSIZED_TIMES,
    TINY_FRACTION,
    USUAL_WINDOW,
    CardMeasure,
    FeaturePolicy,
)
from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.layout import (
    AMOUNT,
    AMOUNT_SCALE,
    COMPLETE_FROM,
    CONTENT,
    END,
    ID,
    LAT,
    LIMIT,
    LON,
    MERCHANT,
    NOWHERE,
    OFFSET,
    SEEN_AT,
    START,
    TIME,
)
from fraudstream_aggregator.state.watermark import NOW, STARTED_AT, advance
from fraudstream_core.hashing import ABSENT
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS, SECOND_MS

# What became of a row.
COMPLETE, PARTIAL, REPEAT, CONFLICT, ALREADY_APPLIED = range(5)

USUAL_MS = USUAL_WINDOW.ms


class Plan(NamedTuple):
    """The declarations as the kernel takes them. `order` groups the features by window, longest first."""

    order: Array
    measures: Array
    windows_ms: Array
    needs_usual: bool
    horizon_ms: int
    retention_ms: int
    max_events: int
    scratch: Array

    @classmethod
    def of(cls, policy: FeaturePolicy) -> "Plan":
        windows_ms = np.array([feature.window.ms for feature in policy.card_features], np.int64)
        return cls(
            np.argsort(-windows_ms, kind="stable"),
            np.array([feature.measure for feature in policy.card_features], np.int64),
            windows_ms,
            any(feature.needs_usual for feature in policy.card_features),
            policy.horizon_ms,
            policy.retention_ms,
            policy.max_card_events,
            # A stored card may have been kept under a higher limit.
            np.zeros(4 * MOST_CARD_EVENTS + 4, np.int32),
        )


@kernel
def apply(
    plan: Plan,
    clock: Array,
    cards: Array,
    wide: Array,
    narrow: Array,
    slots: Array,
    offsets: Array,
    new_wide: Array,
    new_narrow: Array,
    top: int,
    first_row: int,
    last_row: int,
    features: Array,
    outcomes: Array,
) -> tuple[int, int]:
    """Returns the next row and the new top. It stops early when the arrays need more room."""
    for row in range(first_row, last_row):
        slot, time = slots[row], new_wide[TIME, row]
        if slot >= 0 and top + layout.room_for(cards[slot, END] - cards[slot, START]) > wide.shape[1]:
            return row, top
        advance(clock, time)
        if slot < 0:
            outcomes[row] = COMPLETE
            continue
        if offsets[row] <= cards[slot, OFFSET]:
            outcomes[row] = ALREADY_APPLIED
            continue
        cards[slot, OFFSET] = offsets[row]

        # An idle card starts afresh whether or not Redis has dropped it yet, so timing changes no result.
        forgotten_before = clock[NOW] - plan.retention_ms
        if cards[slot, START] == cards[slot, END] or cards[slot, SEEN_AT] < forgotten_before:
            cards[slot, START] = cards[slot, END]
            cards[slot, COMPLETE_FROM] = max(clock[STARTED_AT], min(time, forgotten_before))
        start, end = cards[slot, START], cards[slot, END]

        if aggregations.count_equal(wide, ID, start, end, new_wide[ID, row]):
            while wide[ID, start] != new_wide[ID, row]:
                start += 1
            outcomes[row] = REPEAT if narrow[CONTENT, start] == new_narrow[CONTENT, row] else CONFLICT
            continue

        place = aggregations.first_after(wide, start, end, time)
        _measure(plan, wide, narrow, start, place, new_wide, new_narrow, row, features)
        outcomes[row] = PARTIAL if cards[slot, COMPLETE_FROM] > time - plan.horizon_ms else COMPLETE

        if end == cards[slot, LIMIT]:
            layout.copy_events(wide, narrow, start, end - start, wide, narrow, top)
            start, place, end = top, top + place - start, top + end - start
            top += layout.room_for(end - start)
            cards[slot, LIMIT] = top
        layout.copy_events(wide, narrow, place, end - place, wide, narrow, place + 1)
        layout.copy_events(new_wide, new_narrow, row, 1, wide, narrow, place)
        if new_wide[AMOUNT, row] < 0:
            # A refund is kept only so that its repeat is known.
            for field in range(MERCHANT, LAT):
                narrow[field, place] = ABSENT
            narrow[LAT, place] = NOWHERE
        end += 1

        while end - start > plan.max_events or wide[TIME, start] <= time - plan.retention_ms:
            cards[slot, COMPLETE_FROM] = max(cards[slot, COMPLETE_FROM], wide[TIME, start])
            start += 1
        cards[slot, START], cards[slot, END] = start, end
        cards[slot, SEEN_AT] = max(clock[NOW], wide[TIME, end - 1])
    return last_row, top


@inlined
def _ratio(amount: float, base: float) -> float:
    return amount / base if base > 0 else math.nan


@inlined
def _measure(
    plan: Plan,
    wide: Array,
    narrow: Array,
    start: int,
    end: int,
    new_wide: Array,
    new_narrow: Array,
    row: int,
    features: Array,
) -> None:
    time, amount = new_wide[TIME, row], new_wide[AMOUNT, row]
    window_ms, first, count, total, usual = 0, start, 0, 0, math.nan
    if plan.needs_usual:
        window_ms, first = USUAL_MS, aggregations.first_after(wide, start, end, time - USUAL_MS)
        count, total = aggregations.count_and_sum(wide, first, end)
        usual = aggregations.median(wide, first, end, count, total)

    for feature in plan.order:
        if plan.windows_ms[feature] != window_ms:
            window_ms = plan.windows_ms[feature]
            first = aggregations.first_after(wide, start, end, time - window_ms)
            count, total = aggregations.count_and_sum(wide, first, end)
        measure, value = plan.measures[feature], math.nan

        if measure == CardMeasure.COUNT:
            value = count
        elif measure == CardMeasure.AMOUNT_SUM:
            value = total / AMOUNT_SCALE
        elif CardMeasure.SAME_MERCHANT_COUNT <= measure <= CardMeasure.SAME_DEVICE_COUNT:
            field = MERCHANT + measure - CardMeasure.SAME_MERCHANT_COUNT.value
            if new_narrow[field, row] != ABSENT:
                value = aggregations.count_equal(narrow, field, first, end, new_narrow[field, row])
        elif measure == CardMeasure.DISTINCT_MERCHANTS:
            if new_narrow[MERCHANT, row] != ABSENT:
                value = aggregations.distinct_merchants(narrow, first, end, plan.scratch)
        elif measure == CardMeasure.OUTSIZED_COUNT:
            if usual > 0:
                value = aggregations.count_between(
                    wide, first, end, int(usual * OUTSIZED_TIMES) + 1, aggregations.LARGEST
                )
        elif measure == CardMeasure.TINY_COUNT:
            if usual > 0:
                value = aggregations.count_between(wide, first, end, 0, math.ceil(usual / TINY_FRACTION) - 1)
        elif count == 0:
            pass  # Every measure below is missing for an empty window.
        elif measure == CardMeasure.AMOUNT_MEAN:
            value = total / (count * AMOUNT_SCALE)
        elif measure == CardMeasure.AMOUNT_STD:
            value = aggregations.standard_deviation(wide, first, end, count, total) / AMOUNT_SCALE
        elif measure == CardMeasure.AMOUNT_MAX:
            value = aggregations.largest(wide, first, end) / AMOUNT_SCALE
        elif measure == CardMeasure.AMOUNT_DEVIATION:
            value = (float(amount) * count - total) / (count * AMOUNT_SCALE)
        elif measure == CardMeasure.AMOUNT_ZSCORE:
            value = _ratio(amount - total / count, aggregations.standard_deviation(wide, first, end, count, total))
        elif measure == CardMeasure.AMOUNT_MEDIAN or measure == CardMeasure.AMOUNT_RATIO:
            known = plan.needs_usual and window_ms == USUAL_MS
            median = usual if known else aggregations.median(wide, first, end, count, total)
            value = _ratio(amount, median) if measure == CardMeasure.AMOUNT_RATIO else median / AMOUNT_SCALE
        elif measure == CardMeasure.PEAK_RATIO:
            value = _ratio(aggregations.largest(wide, first, end), usual)
        elif measure == CardMeasure.MEAN_RATIO:
            value = _ratio(total / count, usual)
        elif measure == CardMeasure.SECONDS_SINCE_LAST:
            value = (time - wide[TIME, aggregations.last_payment(wide, first, end)]) / SECOND_MS
        elif measure == CardMeasure.TRAVEL_SPEED:
            lat, lon = new_narrow[LAT, row], new_narrow[LON, row]
            value = aggregations.travel_speed(wide, narrow, first, end, time, lat, lon)
        features[feature, row] = value


@kernel
def latest_figures(cards: Array, slots: Array, wide: Array) -> Array:
    """For each card: the time of its latest event, then count and sum over the hour and the day up to it."""
    figures = np.zeros((5, len(slots)), np.int64)
    for index, slot in enumerate(slots):
        start, end = cards[slot, START], cards[slot, END]
        latest = figures[0, index] = wide[TIME, end - 1] if end > start else 0
        for row, window_ms in ((1, HOUR_MS), (3, DAY_MS)):
            first = aggregations.first_after(wide, start, end, latest - window_ms)
            figures[row, index], figures[row + 1, index] = aggregations.count_and_sum(wide, first, end)
    return figures
