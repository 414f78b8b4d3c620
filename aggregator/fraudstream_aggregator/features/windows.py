"""The Numba kernel that computes each transaction's card features, and then adds it to the card's history.

`apply` keeps the history, `_measure` computes the measures, and the functions below it each scan the events from
`start` to `end`. They share a file because Numba recompiles a cached kernel only when the kernel's own file changes.
"""

import math
from typing import NamedTuple

import numpy as np

from fraudstream_aggregator.features import definitions
from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES, TINY_DIVISOR, CardMeasure, FeaturePolicy
from fraudstream_aggregator.state import layout, links
from fraudstream_aggregator.state.layout import AMOUNT, AMOUNT_SCALE, COMPLETE_FROM, END, ID, MERCHANT, START, TIME
from fraudstream_aggregator.state.watermark import NOW, STARTED_AT, advance
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import PREAUTHORISATION, PURCHASE, REFUND, REVERSAL, Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

# A row's outcome: its history is complete or partial; its id was seen before, with the same or with other content; or
# the state already includes its offset.
COMPLETE, PARTIAL, REPEAT, CONFLICT, ALREADY_APPLIED = range(5)

_USUAL_MS = definitions.USUAL_WINDOW.ms
_EARTH_RADIUS_KM = 6371.0
_NO_LIMIT = 2**62
# Unsigned indices spare Numba its test for negative ones, which would keep a loop from being vectorised.
_unsigned = np.uint64


class Plan(NamedTuple):
    """The feature settings in a form that Numba takes. `order` groups the features by window, longest first."""

    order: Array
    measures: Array
    windows_ms: Array
    needs_usual: bool
    horizon_ms: int
    retention_ms: int
    max_events: int
    scratch: Array

    @classmethod
    def of(cls, policy: FeaturePolicy, features: list[definitions.WindowedFeature]) -> "Plan":
        windows_ms = np.array([feature.window.ms for feature in features], np.int64)
        return cls(
            np.argsort(-windows_ms, kind="stable"),
            np.array([feature.measure for feature in features], np.int64),
            windows_ms,
            any(feature.needs_usual for feature in features),
            policy.horizon_ms,
            policy.retention_ms,
            policy.max_card_events,
            # The hash table of `_distinct_merchants`. A stored card may have been kept under a higher limit.
            np.zeros(4 * definitions.CARD_EVENTS_LIMIT + 4, np.int32),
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
    roles: Array,
    named_ids: Array,
    used: int,
    first_row: int,
    end_row: int,
    features: Array,
    outcomes: Array,
) -> tuple[int, int]:
    """Fills in `features` and `outcomes` for a range of rows, and adds the rows to their cards' histories.

    Returns the next row and the number of event columns now used. It stops early if the event arrays are full.
    """
    for row in range(first_row, end_row):
        slot, time = slots[row], new_wide[TIME, row]
        if slot >= 0 and used + layout.inlined_capacity(cards[slot, END] - cards[slot, START]) > wide.shape[1]:
            return row, used
        advance(clock, time)
        if slot < 0:
            outcomes[row] = COMPLETE
            continue
        if offsets[row] <= cards[slot, layout.OFFSET]:
            outcomes[row] = ALREADY_APPLIED
            continue
        cards[slot, layout.OFFSET] = offsets[row]

        # An idle card starts afresh whether or not Redis has dropped it yet, so that timing changes no result.
        forgotten_before = clock[NOW] - plan.retention_ms
        if cards[slot, START] == cards[slot, END] or cards[slot, layout.SEEN_AT] < forgotten_before:
            cards[slot, START] = cards[slot, END]
            cards[slot, COMPLETE_FROM] = max(clock[STARTED_AT], min(time, forgotten_before))
        start, end = cards[slot, START], cards[slot, END]

        if _count_equal(wide, ID, start, end, new_wide[ID, row]):
            while wide[ID, start] != new_wide[ID, row]:
                start += 1
            outcomes[row] = REPEAT if narrow[layout.CONTENT, start] == new_narrow[layout.CONTENT, row] else CONFLICT
            continue

        role, identity, named = roles[row], new_wide[ID, row], named_ids[row]
        names_another = named != ABSENT and named != identity and role in (PURCHASE, REVERSAL)
        with_link = role == PREAUTHORISATION or (names_another and role == PURCHASE)
        # A segment without space for the record's events first moves to a larger one.
        if end + with_link >= cards[slot, layout.LIMIT]:
            layout.copy_events(wide, narrow, start, end - start, wide, narrow, used)
            start, end = used, used + end - start
            used += layout.inlined_capacity(end - start)
            cards[slot, layout.LIMIT] = used

        # The link comes first, so that a purchase's windows do not hold the pre-authorisation that it replaces.
        position = _first_after(wide, start, end, time)
        if with_link or role == REVERSAL:
            _insert(wide, narrow, position, end, new_wide, new_narrow, row)
            links.write(wide, narrow, position, role, named if names_another else identity)
            position, end, cards[slot, layout.LINKED] = position + 1, end + 1, 1
            if names_another:
                links.apply(wide, narrow, start, end, named >> 32)

        _measure(plan, wide, narrow, start, position, new_wide, new_narrow, row, features)
        outcomes[row] = PARTIAL if cards[slot, COMPLETE_FROM] > time - plan.horizon_ms else COMPLETE

        if role != REVERSAL:
            _insert(wide, narrow, position, end, new_wide, new_narrow, row)
            end += 1
            if role == layout.DECLINED:
                links.exclude(wide, narrow, position, layout.DECLINED_ATTEMPT)
            elif role == REFUND:
                links.exclude(wide, narrow, position, min(new_wide[AMOUNT, row], -1))
            elif cards[slot, layout.LINKED]:
                links.apply(wide, narrow, start, end, identity >> 32)

        while end - start > plan.max_events or wide[TIME, start] <= time - plan.retention_ms:
            cards[slot, COMPLETE_FROM] = max(cards[slot, COMPLETE_FROM], wide[TIME, start])
            start += 1
        cards[slot, START], cards[slot, END] = start, end
        cards[slot, layout.SEEN_AT] = max(clock[NOW], wide[TIME, end - 1])
    return end_row, used


@inlined
def _insert(wide: Array, narrow: Array, position: int, end: int, new_wide: Array, new_narrow: Array, row: int) -> None:
    layout.copy_events(wide, narrow, position, end - position, wide, narrow, position + 1)
    layout.copy_events(new_wide, new_narrow, row, 1, wide, narrow, position)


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
    """Writes every card feature of one row, given the card's earlier events. A value left as NaN is missing."""
    time, amount = new_wide[TIME, row], new_wide[AMOUNT, row]
    window_ms, first, count, total, usual = 0, start, 0, 0, math.nan
    if plan.needs_usual:
        window_ms, first = _USUAL_MS, _first_after(wide, start, end, time - _USUAL_MS)
        count, total = _count_and_sum(wide, first, end)
        usual = _median(wide, first, end, count, total)

    for feature in plan.order:
        if plan.windows_ms[feature] != window_ms:
            window_ms = plan.windows_ms[feature]
            first = _first_after(wide, start, end, time - window_ms)
            count, total = _count_and_sum(wide, first, end)
        measure, value = plan.measures[feature], math.nan

        if measure == CardMeasure.COUNT:
            value = count
        elif measure == CardMeasure.AMOUNT_SUM:
            value = total / AMOUNT_SCALE
        elif CardMeasure.SAME_MERCHANT_COUNT <= measure <= CardMeasure.SAME_DEVICE_COUNT:
            field = MERCHANT + measure - CardMeasure.SAME_MERCHANT_COUNT.value
            if new_narrow[field, row] != ABSENT:
                value = _count_equal(narrow, field, first, end, new_narrow[field, row])
        elif measure == CardMeasure.DISTINCT_MERCHANTS:
            if new_narrow[MERCHANT, row] != ABSENT:
                value = _distinct_merchants(narrow, first, end, plan.scratch)
        elif measure == CardMeasure.OUTSIZED_COUNT:
            if usual > 0:
                value = _count_between(wide, first, end, int(usual * OUTSIZED_TIMES) + 1, _NO_LIMIT)
        elif measure == CardMeasure.TINY_COUNT:
            if usual > 0:
                value = _count_between(wide, first, end, 0, math.ceil(usual / TINY_DIVISOR) - 1)
        elif measure == CardMeasure.DECLINED_COUNT:
            value = _count_equal(wide, AMOUNT, first, end, layout.DECLINED_ATTEMPT)
        elif count == 0:
            pass  # Every measure below is missing for an empty window.
        elif measure == CardMeasure.AMOUNT_MEAN:
            value = total / (count * AMOUNT_SCALE)
        elif measure == CardMeasure.AMOUNT_STD:
            value = _standard_deviation(wide, first, end, count, total) / AMOUNT_SCALE
        elif measure == CardMeasure.AMOUNT_MAX:
            value = _largest(wide, first, end) / AMOUNT_SCALE
        elif measure == CardMeasure.AMOUNT_DEVIATION:
            value = (float(amount) * count - total) / (count * AMOUNT_SCALE)
        elif measure == CardMeasure.AMOUNT_ZSCORE:
            value = _ratio(amount - total / count, _standard_deviation(wide, first, end, count, total))
        elif measure == CardMeasure.AMOUNT_MEDIAN or measure == CardMeasure.AMOUNT_RATIO:
            known = plan.needs_usual and window_ms == _USUAL_MS
            middle = usual if known else _median(wide, first, end, count, total)
            value = _ratio(amount, middle) if measure == CardMeasure.AMOUNT_RATIO else middle / AMOUNT_SCALE
        elif measure == CardMeasure.PEAK_RATIO:
            value = _ratio(_largest(wide, first, end), usual)
        elif measure == CardMeasure.MEAN_RATIO:
            value = _ratio(total / count, usual)
        elif measure == CardMeasure.SECONDS_SINCE_LAST:
            value = (time - wide[TIME, _last_payment(wide, first, end)]) / SECOND_MS
        elif measure == CardMeasure.TRAVEL_SPEED:
            lat, lon = new_narrow[layout.LAT, row], new_narrow[layout.LON, row]
            value = _travel_speed(wide, narrow, first, end, time, lat, lon)
        features[feature, row] = value


@kernel
def latest_figures(cards: Array, slots: Array, wide: Array) -> Array:
    """Returns a column for each card: its latest event's time, and the count and sum of the hour and day up to it."""
    figures = np.zeros((5, len(slots)), np.int64)
    for index, slot in enumerate(slots):
        start, end = cards[slot, START], cards[slot, END]
        latest = figures[0, index] = wide[TIME, end - 1] if end > start else 0
        for row, window_ms in ((1, HOUR_MS), (3, DAY_MS)):
            first = _first_after(wide, start, end, latest - window_ms)
            figures[row, index], figures[row + 1, index] = _count_and_sum(wide, first, end)
    return figures


@inlined
def _ratio(amount: float, base: float) -> float:
    return amount / base if base > 0 else math.nan


@inlined
def _first_after(wide: Array, start: int, end: int, time: int) -> int:
    """Returns the index of the first event later than `time`, or `end` if there is none."""
    if start == end or wide[TIME, end - 1] <= time:
        return end
    while start < end:
        middle = (start + end) >> 1
        if wide[TIME, middle] <= time:
            start = middle + 1
        else:
            end = middle
    return start


@inlined
def _count_and_sum(wide: Array, start: int, end: int) -> tuple[int, int]:
    """Returns the number and the total of the payments. Other events, which are negative, are left out."""
    count = total = 0
    for event in range(_unsigned(start), _unsigned(end)):
        count += wide[AMOUNT, event] >= 0
        total += max(wide[AMOUNT, event], 0)
    return count, total


@inlined
def _count_equal(events: Array, field: int, start: int, end: int, value: int) -> int:
    count = 0
    for event in range(_unsigned(start), _unsigned(end)):
        count += events[field, event] == value
    return count


@inlined
def _count_between(wide: Array, start: int, end: int, low: int, high: int) -> int:
    """Returns the number of amounts from `low` to `high`, both included."""
    count = 0
    for event in range(_unsigned(start), _unsigned(end)):
        count += (wide[AMOUNT, event] >= low) & (wide[AMOUNT, event] <= high)
    return count


@inlined
def _largest(wide: Array, start: int, end: int) -> int:
    peak = 0
    for event in range(_unsigned(start), _unsigned(end)):
        peak = max(peak, wide[AMOUNT, event])
    return peak


@inlined
def _standard_deviation(wide: Array, start: int, end: int, count: int, total: int) -> float:
    if count < 2:
        return math.nan
    mean, squares = total / count, 0.0
    for event in range(_unsigned(start), _unsigned(end)):
        squares += (wide[AMOUNT, event] - mean) ** 2 if wide[AMOUNT, event] >= 0 else 0.0
    return math.sqrt(squares / (count - 1))


@inlined
def _median(wide: Array, start: int, end: int, count: int, total: int) -> float:
    """Returns the median payment. It narrows a range by counting, which needs no copy and no unpredictable branch."""
    if count == 0:
        return math.nan
    refunds = end - start - count
    rank = refunds + (count + 1) // 2
    low, high, below_low, up_to_high = 0, 2 * total // count, refunds, end - start
    pivot, interpolate = total // count, True
    while True:
        within, under, over = 0, -1, _NO_LIMIT
        for event in range(_unsigned(start), _unsigned(end)):
            amount = wide[AMOUNT, event]
            within += amount <= pivot
            under = max(under, amount if amount <= pivot else -1)
            over = min(over, _NO_LIMIT if amount <= pivot else amount)
        if within == rank:
            return float(under) if count % 2 else (under + over) / 2
        if within > rank:
            high, up_to_high = under, within
        else:
            low, below_low = over, within
        if low >= high and within > rank and pivot <= low:
            return float(low)
        # Halving at every other step bounds the work where interpolation guesses badly.
        share = (rank - below_low) / (up_to_high - below_low) if interpolate else 0.5
        pivot, interpolate = low + max(0, min(int((high - low) * share), high - low - 1)), not interpolate


@inlined
def _distinct_merchants(narrow: Array, start: int, end: int, scratch: Array) -> int:
    size = 4
    while size < 2 * (end - start):
        size *= 2
    seen = scratch[:size]
    for index in range(size):
        seen[index] = ABSENT
    count = 0
    for event in range(start, end):
        merchant = narrow[MERCHANT, event]
        index = index_in(seen, merchant)
        count += seen[index] != merchant
        seen[index] = merchant
    return count


@inlined
def _last_payment(wide: Array, start: int, end: int) -> int:
    for event in range(end - 1, start - 1, -1):
        if wide[AMOUNT, event] >= 0:
            return event
    return -1


@inlined
def _travel_speed(wide: Array, narrow: Array, start: int, end: int, time: int, lat: int, lon: int) -> float:
    """Returns the km/h from the last payment that had coordinates, allowing at least a minute for the journey."""
    if lat == layout.NO_COORDINATE:
        return math.nan
    for event in range(end - 1, start - 1, -1):
        if narrow[layout.LAT, event] != layout.NO_COORDINATE:
            radians = math.pi / 180 / layout.DEGREE_SCALE
            here, there = lat * radians, narrow[layout.LAT, event] * radians
            across = math.sin((lon * radians - narrow[layout.LON, event] * radians) / 2) ** 2
            haversine = math.sin((here - there) / 2) ** 2 + math.cos(here) * math.cos(there) * across
            distance_km = 2 * _EARTH_RADIUS_KM * math.asin(math.sqrt(min(haversine, 1.0)))
            return distance_km / (max(time - wide[TIME, event], MINUTE_MS) / HOUR_MS)
    return math.nan
