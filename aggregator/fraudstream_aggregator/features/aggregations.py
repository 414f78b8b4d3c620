"""Measures of one stretch of a card's events, `start` to `end`. Refunds, being negative, never count."""

import math

import numpy as np

from fraudstream_aggregator.state.layout import AMOUNT, DEGREE_SCALE, LAT, LON, MERCHANT, NOWHERE, TIME
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import inlined
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import HOUR_MS, MINUTE_MS

EARTH_RADIUS_KM = 6371.0
LARGEST = 2**62

# Unsigned indices spare Numba its test for negative ones, which would keep a loop from being vectorised.
unsigned = np.uint64


@inlined
def first_after(wide: Array, start: int, end: int, time: int) -> int:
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
def count_and_sum(wide: Array, start: int, end: int) -> tuple[int, int]:
    count = total = 0
    for event in range(unsigned(start), unsigned(end)):
        count += wide[AMOUNT, event] >= 0
        total += max(wide[AMOUNT, event], 0)
    return count, total


@inlined
def count_equal(events: Array, field: int, start: int, end: int, value: int) -> int:
    count = 0
    for event in range(unsigned(start), unsigned(end)):
        count += events[field, event] == value
    return count


@inlined
def count_between(wide: Array, start: int, end: int, low: int, high: int) -> int:
    """Payments from `low` up to and including `high`."""
    count = 0
    for event in range(unsigned(start), unsigned(end)):
        count += (wide[AMOUNT, event] >= low) & (wide[AMOUNT, event] <= high)
    return count


@inlined
def largest(wide: Array, start: int, end: int) -> int:
    peak = 0
    for event in range(unsigned(start), unsigned(end)):
        peak = max(peak, wide[AMOUNT, event])
    return peak


@inlined
def standard_deviation(wide: Array, start: int, end: int, count: int, total: int) -> float:
    if count < 2:
        return math.nan
    mean, squares = total / count, 0.0
    for event in range(unsigned(start), unsigned(end)):
        squares += (wide[AMOUNT, event] - mean) ** 2 if wide[AMOUNT, event] >= 0 else 0.0
    return math.sqrt(squares / (count - 1))


@inlined
def median(wide: Array, start: int, end: int, count: int, total: int) -> float:
    """Closes in on the middle by counting, which needs no copy and no unpredictable branch."""
    if count == 0:
        return math.nan
    refunds = end - start - count
    rank = refunds + (count + 1) // 2
    low, high, below_low, up_to_high = 0, 2 * total // count, refunds, end - start
    pivot, interpolate = total // count, True
    while True:
        within, under, over = 0, -1, LARGEST
        for event in range(unsigned(start), unsigned(end)):
            amount = wide[AMOUNT, event]
            within += amount <= pivot
            under = max(under, amount if amount <= pivot else -1)
            over = min(over, LARGEST if amount <= pivot else amount)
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
def distinct_merchants(narrow: Array, start: int, end: int, scratch: Array) -> int:
    size = 4
    while size < 2 * (end - start):
        size *= 2
    seen = scratch[:size]
    for place in range(size):
        seen[place] = ABSENT
    count = 0
    for event in range(start, end):
        merchant = narrow[MERCHANT, event]
        place = index_in(seen, merchant)
        count += seen[place] != merchant
        seen[place] = merchant
    return count


@inlined
def last_payment(wide: Array, start: int, end: int) -> int:
    for event in range(end - 1, start - 1, -1):
        if wide[AMOUNT, event] >= 0:
            return event
    return -1


@inlined
def travel_speed(wide: Array, narrow: Array, start: int, end: int, time: int, lat: int, lon: int) -> float:
    """Kilometres an hour from the last payment that had a place, allowing a minute at least."""
    if lat == NOWHERE:
        return math.nan
    for event in range(end - 1, start - 1, -1):
        if narrow[LAT, event] != NOWHERE:
            radians = math.pi / 180 / DEGREE_SCALE
            here, there = lat * radians, narrow[LAT, event] * radians
            across = math.sin((lon * radians - narrow[LON, event] * radians) / 2) ** 2
            haversine = math.sin((here - there) / 2) ** 2 + math.cos(here) * math.cos(there) * across
            distance_km = 2 * EARTH_RADIUS_KM * math.asin(math.sqrt(min(haversine, 1.0)))
            return distance_km / (max(time - wide[TIME, event], MINUTE_MS) / HOUR_MS)
    return math.nan
