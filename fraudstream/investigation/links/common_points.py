"""Finds common points of purchase: merchants whose customers were defrauded soon after, far more often than others'."""

import heapq
import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from fraudstream.investigation.links.payments import MISSING, Payments
from fraudstream.investigation.links.significance import SparseRows, keys_of, overlap, surprisal_of
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, to_date

# How long before its fraud a card may have been copied. A breach is looked for in periods of this length.
_SPAN_MS = 30 * DAY_MS
_MIN_CARDS = 3
# Two merchants are neighbours if the cosine similarity of their customers is above this.
_NEIGHBOUR_COSINE = 0.2
# The chance that a file with no breach names a merchant.
_FALSE_ALARM_RATE = 0.01
# How much the fraud rate differs between merchants' customers without any breach.
_RATE_UNCERTAINTY = 0.1


@dataclass(frozen=True)
class CommonPoint:
    """A merchant at which `cards` paid. Of them, `defrauded` had a fraud within 30 days, and `expected` by chance."""

    merchant_id: str
    defrauded: int
    cards: int
    expected: float
    first_visit: str
    last_visit: str


def common_points(payments: Payments) -> list[CommonPoint]:
    """Returns the common points, most surprising first. Each victim counts for only one merchant."""
    if not payments.is_fraud.any():
        return []
    rows, onsets, clean_until = _visits(payments)
    onset_times = np.sort(payments.times[np.unique(onsets[onsets != MISSING])])
    # Each visit lies in two overlapping periods. A cell is one merchant in one period.
    halves = (payments.times[rows] - payments.times[0]) // (_SPAN_MS // 2)
    periods, width = np.r_[halves, halves + 1], halves.max(initial=0) + 2
    rows, onsets, clean_until = np.tile(rows, 2), np.tile(onsets, 2), np.tile(clean_until, 2)
    cells = payments.merchants.codes[rows] * width + periods
    order = np.lexsort((rows, payments.cards.codes[rows], cells))
    rows, onsets, clean_until, cells = rows[order], onsets[order], clean_until[order], cells[order]

    # A visit exposes its card until the next one takes over. Exposure is counted in the frauds that began meanwhile.
    times = payments.times[rows]
    last = np.r_[(np.diff(cells) != 0) | (np.diff(payments.cards.codes[rows]) != 0), True][: len(rows)]
    until = np.minimum.reduce([times + _SPAN_MS, clean_until, np.where(last, clean_until, np.roll(times, -1))])
    exposure = np.searchsorted(onset_times, until, "right") - np.searchsorted(onset_times, times, "right")
    defrauded = (onsets != MISSING) & (until == clean_until) & (until > times)
    cells, starts, cell_of = np.unique(cells, return_index=True, return_inverse=True)
    expected = np.bincount(cell_of, exposure) * defrauded.sum() / max(1, exposure.sum())

    threshold, ends = math.log(max(1, len(cells)) / _FALSE_ALARM_RATE), np.r_[starts[1:], len(rows)]
    heap = [(-math.inf, cell) for cell in np.flatnonzero(np.bincount(cell_of, defrauded) >= _MIN_CARDS).tolist()]
    explained, found = np.zeros(len(payments), bool), dict[int, CommonPoint]()
    genuine = payments.per_card(payments.merchants.codes, ~payments.is_fraud).sign()
    customers = SparseRows.of(csr_array(genuine.T), np.ones(payments.card_count))
    # Takes the most surprising cell each time. Its surprisal falls as others explain its victims, so it is rechecked.
    while heap:
        priority, cell = heapq.heappop(heap)
        visits = starts[cell] + np.flatnonzero(defrauded[starts[cell] : ends[cell]])
        merchant = int(cells[cell] // width)
        visits = visits[~_at_neighbours(customers, merchant, payments.merchants.codes[onsets[visits]])]
        victims = visits[~explained[onsets[visits]]]
        if len(victims) < _MIN_CARDS:
            continue
        if (surprisal := surprisal_of(len(victims), expected[cell], _RATE_UNCERTAINTY)) < threshold:
            continue
        if surprisal < -priority:
            heapq.heappush(heap, (-surprisal, cell))
            continue
        explained[onsets[victims]] = True
        cards = int(last[starts[cell] : ends[cell]].sum())
        dates = to_date(times[visits].min()), to_date(times[visits].max())
        name = payments.merchants.texts[merchant].as_py()
        found.setdefault(merchant, CommonPoint(name, len(visits), cards, round(float(expected[cell]), 2), *dates))
    return list(found.values())


def _at_neighbours(customers: SparseRows, merchant: int, fraud_merchants: Array) -> Array:
    """Returns which frauds happened, with others, at a merchant that has much the same customers and is to blame."""

    def is_neighbour(other: int) -> bool:
        sizes = len(keys_of(customers, merchant)) * len(keys_of(customers, other))
        return overlap(customers, merchant, other) > _NEIGHBOUR_COSINE * math.sqrt(sizes)

    distinct, frauds = np.unique(fraud_merchants[~np.isin(fraud_merchants, [merchant, MISSING])], return_counts=True)
    return np.isin(fraud_merchants, [other for other in distinct[frauds > 1].tolist() if is_neighbour(other)])


def _visits(payments: Payments) -> tuple[Array, Array, Array]:
    """Returns the genuine payments of cards with no recent fraud, and the row and time of each card's next fraud."""
    order = np.argsort(payments.cards.codes, kind="stable")
    cards, times, frauds = payments.cards.codes[order], payments.times[order], np.flatnonzero(payments.is_fraud[order])
    following = np.searchsorted(frauds, np.arange(len(order)))
    before, after = frauds[np.maximum(following - 1, 0)], frauds[np.minimum(following, len(frauds) - 1)]
    recent_fraud = (following > 0) & (cards[before] == cards) & (times - times[before] <= _SPAN_MS)
    later_fraud = (following < len(frauds)) & (cards[after] == cards)
    kept = ~recent_fraud & ~payments.is_fraud[order] & (payments.merchants.codes[order] != MISSING)
    onsets = np.where(later_fraud, order[after], MISSING)
    clean_until = np.where(later_fraud, times[after], times.max() + 1)
    return order[kept], onsets[kept], clean_until[kept]
