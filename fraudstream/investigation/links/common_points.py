"""Common points of purchase: merchants whose customers were defrauded soon after, far more often than others'."""

import heapq
import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fraudstream.investigation.links.chance import Habit, keys_of, overlap, surprise_of
from fraudstream.investigation.links.payments import MISSING, Payments
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, to_date

# How long before its fraud a card may have been copied, and the length of the periods in which a breach is sought.
_SPAN_MS = 30 * DAY_MS
_LEAST_CARDS = 3
# The cosine of two merchants' customers from which they are neighbours.
_NEXT_DOOR = 0.2
# The chance that a file with no breach names a merchant.
_FALSE_ALARM = 0.01
# How much merchants' customers differ in risk anyway.
_DOUBT = 0.1


@dataclass(frozen=True)
class CommonPoint:
    """Of the `cards` that paid there in the period, `defrauded` met fraud within 30 days. Chance gives `expected`."""

    merchant_id: str
    defrauded: int
    cards: int
    expected: float
    first_visit: str
    last_visit: str


def common_points(payments: Payments) -> list[CommonPoint]:
    """The most surprising first. A victim counts for one merchant only, so that its neighbours are not blamed too."""
    if not payments.is_fraud.any():
        return []
    rows, onsets, quiet_until = _visits(payments)
    onset_times = np.sort(payments.times[np.unique(onsets[onsets != MISSING])])
    # Each visit lies in two periods, which are staggered.
    halves = (payments.times[rows] - payments.times[0]) // (_SPAN_MS // 2)
    periods, width = np.r_[halves, halves + 1], halves.max(initial=0) + 2
    rows, onsets, quiet_until = np.tile(rows, 2), np.tile(onsets, 2), np.tile(quiet_until, 2)
    places = payments.merchants.codes[rows] * width + periods
    order = np.lexsort((rows, payments.cards.codes[rows], places))
    rows, onsets, quiet_until, places = rows[order], onsets[order], quiet_until[order], places[order]

    # A visit exposes its card until the next one takes over. Exposure is counted in the frauds that began meanwhile.
    times = payments.times[rows]
    last = np.r_[(np.diff(places) != 0) | (np.diff(payments.cards.codes[rows]) != 0), True][: len(rows)]
    until = np.minimum(np.minimum(times + _SPAN_MS, quiet_until), np.where(last, quiet_until, np.roll(times, -1)))
    exposure = np.searchsorted(onset_times, until, "right") - np.searchsorted(onset_times, times, "right")
    struck = (onsets != MISSING) & (until == quiet_until) & (until > times)
    places, starts, place_of = np.unique(places, return_index=True, return_inverse=True)
    expected = np.bincount(place_of, exposure) * struck.sum() / max(1, exposure.sum())

    bar, ends = math.log(max(1, len(places)) / _FALSE_ALARM), np.r_[starts[1:], len(rows)]
    waiting = [(-math.inf, place) for place in np.flatnonzero(np.bincount(place_of, struck) >= _LEAST_CARDS).tolist()]
    explained, found = np.zeros(len(payments), bool), dict[int, CommonPoint]()
    genuine = payments.tally(payments.merchants.codes, ~payments.is_fraud).sign()
    customers = Habit.of(csr_array(genuine.T), np.ones(payments.card_count))
    while waiting:
        earlier, place = heapq.heappop(waiting)
        visits = starts[place] + np.flatnonzero(struck[starts[place] : ends[place]])
        merchant = int(places[place] // width)
        visits = visits[~_struck_next_door(customers, merchant, payments.merchants.codes[onsets[visits]])]
        victims = visits[~explained[onsets[visits]]]
        if len(victims) < _LEAST_CARDS or (surprise := surprise_of(len(victims), expected[place], _DOUBT)) < bar:
            continue
        if surprise < -earlier:
            heapq.heappush(waiting, (-surprise, place))
            continue
        explained[onsets[victims]] = True
        cards = int(last[starts[place] : ends[place]].sum())
        dates = to_date(times[visits].min()), to_date(times[visits].max())
        name = payments.merchants.texts[merchant].as_py()
        found.setdefault(merchant, CommonPoint(name, len(visits), cards, round(float(expected[place]), 2), *dates))
    return list(found.values())


def _struck_next_door(customers: Habit, merchant: int, venues: Array) -> Array:
    """Which frauds took place, with others, at a merchant that has much the same customers. That one is to blame."""

    def is_next_door(venue: int) -> bool:
        sizes = len(keys_of(customers, merchant)) * len(keys_of(customers, venue))
        return overlap(customers, merchant, venue) > _NEXT_DOOR * math.sqrt(sizes)

    distinct, frauds = np.unique(venues[(venues != merchant) & (venues != MISSING)], return_counts=True)
    return np.isin(venues, [venue for venue in distinct[frauds > 1].tolist() if is_next_door(venue)])


def _visits(payments: Payments) -> tuple[Array, Array, Array]:
    """The genuine payments of cards with no recent fraud, each with the row and time of its card's next fraud."""
    order = np.argsort(payments.cards.codes, kind="stable")
    cards, times, frauds = payments.cards.codes[order], payments.times[order], np.flatnonzero(payments.is_fraud[order])
    following = np.searchsorted(frauds, np.arange(len(order)))
    before, after = frauds[np.maximum(following - 1, 0)], frauds[np.minimum(following, len(frauds) - 1)]
    stricken = (following > 0) & (cards[before] == cards) & (times - times[before] <= _SPAN_MS)
    doomed = (following < len(frauds)) & (cards[after] == cards)
    kept = ~stricken & ~payments.is_fraud[order] & (payments.merchants.codes[order] != MISSING)
    onsets, quiet_until = np.where(doomed, order[after], MISSING), np.where(doomed, times[after], times.max() + 1)
    return order[kept], onsets[kept], quiet_until[kept]
