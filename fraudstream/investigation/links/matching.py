"""Links cards that repeatedly pay nearly the same amount at nearly the same time."""

import math
from typing import NamedTuple

import numpy as np

from fraudstream.investigation.links.baselines import Baselines, same_merchant_chance, similarity_factor
from fraudstream.investigation.links.payments import MISSING, Payments, rows_by_card
from fraudstream.investigation.links.significance import Links, best_prefix
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS

# Payments can match within this time and this ratio of amounts. The closer they are, the more it counts.
_WITHIN_MS, _RATIO = HOUR_MS, 1.1
# A payment is compared with this many on each side in each band, which keeps the cost linear.
_NEIGHBOURS = 24
# Up to this many payments between two that match may be their own ring's. More mean that traffic is dense.
_RING_PAYMENTS = 10
# One match is not enough, since friends split a bill.
_MIN_OCCASIONS = 2
_MIN_SURPRISAL = 4.0


class _Points(NamedTuple):
    """Payments with their ranks in time and quantiles of amount among all traffic, which measure closeness."""

    cards: Array
    merchants: Array
    times: Array
    cents: Array
    earlier: Array
    not_later: Array
    within_hour: Array
    share_below: Array
    share_up_to: Array
    share_alike: Array
    resolution_ms: int


def matching_links(payments: Payments, max_cards: int) -> Links:
    rows = np.flatnonzero((payments.cents != 0) & ~_is_billed(payments, max_cards))
    points = _points(payments, rows)
    size, sign = np.log(np.abs(points.cents)) / math.log(_RATIO), np.sign(points.cents)
    # Two staggered sets of wide bands; and, for traffic so dense that those reach only seconds, narrower ones.
    bands = np.array([sign * (1 + size // 2), sign * (1 + (size + 1) // 2), sign * (1 + size // 0.1), points.merchants])
    orders = np.argsort(bands, axis=1, kind="stable")
    ranks, bands = np.argsort(orders, axis=1), np.take_along_axis(bands, orders, axis=1)

    by_card, starts = rows_by_card(points.cards, payments.card_count)
    baselines = Baselines.of(payments)
    first, second, count, surprisal = _matches(points, orders, ranks, bands, by_card, starts, baselines).T
    return Links(first.astype(np.int64), second.astype(np.int64), count, surprisal)


def _is_billed(payments: Payments, max_cards: int) -> Array:
    """Returns which payments are alike because of the merchant: monthly bills, and list prices that many cards pay."""
    cards, merchants, billed = payments.cards.codes, payments.merchants.codes, np.zeros(len(payments), bool)
    order = np.lexsort((merchants, cards))
    # An hour is added for summer time.
    days, rest_ms = np.divmod(np.diff(payments.times[order]) + 2 * HOUR_MS, DAY_MS)
    monthly = (days >= 28) & (days <= 31) & (rest_ms <= 4 * HOUR_MS)
    monthly &= (np.diff(cards[order]) == 0) & (np.diff(merchants[order]) == 0)
    billed[order[1:][monthly]] = billed[order[:-1][monthly]] = True
    amounts = np.unique(payments.cents, return_inverse=True)[1]
    prices = np.unique(merchants * len(payments) + amounts, return_inverse=True)[1]
    listed = np.bincount(payments.per_card(prices).indices)[prices] > max_cards
    return (billed | listed) & (merchants != MISSING)


def _points(payments: Payments, rows: Array) -> _Points:
    times, cents = payments.times[rows], payments.cents[rows]
    amounts, kinds, counts = np.unique(cents, return_inverse=True, return_counts=True)
    shares = np.r_[0, np.cumsum(counts)] / max(1, len(rows))
    lowest, highest = np.sort([amounts / _RATIO, amounts * _RATIO], axis=0)
    alike = shares[np.searchsorted(amounts, highest, "right")] - shares[np.searchsorted(amounts, lowest)]
    return _Points(
        payments.cards.codes[rows],
        payments.merchants.codes[rows],
        times,
        cents,
        np.searchsorted(times, times),
        np.searchsorted(times, times, "right"),
        np.searchsorted(times, times + _WITHIN_MS, "right") - np.searchsorted(times, times - _WITHIN_MS),
        shares[kinds],
        shares[kinds + 1],
        alike[kinds],
        max(1, int(np.gcd.reduce(np.diff(times)))),
    )


@kernel
def _matches(
    points: _Points, orders: Array, ranks: Array, bands: Array, by_card: Array, starts: Array, baselines: Baselines
) -> Array:
    """Returns a row for each linked pair: the two cards, the number of occasions that count, and their surprisal."""
    found = [0.0][:0]  # An empty list whose type Numba can infer.
    sizes, latest = np.diff(starts), np.full(len(starts) - 1, -1)
    for card in range(len(sizes)):
        others, expected = _occasions(points, orders, ranks, bands, by_card[starts[card] : starts[card + 1]], latest)
        order, begin = np.argsort(others), 0
        for end in range(1, len(order) + 1):
            if end < len(order) and others[order[end]] == others[order[begin]]:
                continue
            if end - begin >= _MIN_OCCASIONS:
                other = others[order[begin]]
                pairs, occasions = sizes[card] * sizes[other], expected[order[begin:end]]
                count, surprisal = _pair_surprisal(occasions, pairs, len(by_card), baselines, card, other)
                if surprisal >= _MIN_SURPRISAL:
                    found.extend([float(card), float(other), float(count), surprisal])
            begin = end
    return np.array(found).reshape(-1, 4)


@kernel
def _pair_surprisal(
    expected: Array, pairs: int, traffic: int, baselines: Baselines, card: int, other: int
) -> tuple[int, float]:
    """Returns the count and surprisal of two cards' matches. `pairs` is the product of their numbers of payments."""
    rate, anywhere, same_merchant = pairs / traffic, np.sort(expected[:, 0]), np.sort(expected[:, 1])
    together = np.count_nonzero(same_merchant < np.inf)
    if together < _MIN_OCCASIONS and best_prefix(anywhere, rate, _MIN_OCCASIONS)[1] < _MIN_SURPRISAL:
        return 0, 0.0
    rate *= similarity_factor(baselines, card, other)
    best = best_prefix(anywhere, rate, _MIN_OCCASIONS)
    if together < _MIN_OCCASIONS:
        return best
    rate *= same_merchant_chance(baselines, card, other, together / pairs)
    at_merchants = best_prefix(same_merchant, rate, _MIN_OCCASIONS)
    return at_merchants if at_merchants[1] > best[1] else best


@kernel
def _occasions(
    points: _Points, orders: Array, ranks: Array, bands: Array, rows: Array, latest: Array
) -> tuple[Array, Array]:
    """Returns, for each hour in which a card matched a higher-numbered one, that card and their `_chance_matches`.

    Those are of the closest match anywhere, and of the closest at the same merchant. Overlapping bursts count once.
    """
    cards, times, cents, merchants = points.cards, points.times, points.cents, points.merchants
    others, began, anywhere, same_merchant = [0][:0], [0][:0], [0.0][:0], [0.0][:0]
    for row in rows:
        for kind in range(len(orders)):
            rank = ranks[kind, row]
            for direction in (-1, 1):
                for position in range(rank + direction, rank + direction * (_NEIGHBOURS + 1), direction):
                    if not 0 <= position < len(times) or bands[kind, position] != bands[kind, rank]:
                        break
                    near = orders[kind, position]
                    if abs(times[near] - times[row]) > _WITHIN_MS:
                        break
                    other = cards[near]
                    if other <= cards[row] or not 1 / _RATIO <= cents[near] / cents[row] <= _RATIO:
                        continue
                    if latest[other] < 0 or times[row] - began[latest[other]] > _WITHIN_MS:
                        latest[other] = len(others)
                        others.append(other)
                        began.append(times[row])
                        anywhere.append(np.inf)
                        same_merchant.append(np.inf)
                    slot, expected = latest[other], _chance_matches(points, row, near)
                    anywhere[slot] = min(anywhere[slot], expected)
                    if merchants[near] == merchants[row] != MISSING:
                        same_merchant[slot] = min(same_merchant[slot], expected)
    for other in others:
        latest[other] = -1
    return np.array(others), np.column_stack((np.array(anywhere), np.array(same_merchant)))


@inlined
def _chance_matches(points: _Points, row: int, near: int) -> float:
    """Returns how many payments of all traffic would by chance match `row` as closely as `near` does."""
    hour, alike = points.within_hour[row], points.share_alike[row]
    at_usual_rate = hour * (abs(points.times[near] - points.times[row]) + points.resolution_ms) / _WITHIN_MS
    between = points.not_later[max(row, near)] - points.earlier[min(row, near)]
    in_time = min(hour, max(at_usual_rate, 2 * (between - _RING_PAYMENTS)))
    highest = max(points.share_up_to[row], points.share_up_to[near])
    in_amount = min(alike, 2 * (highest - min(points.share_below[row], points.share_below[near])))
    # A product this small can come about in many ways: nearer in time and further in amount, or the reverse.
    return in_time * in_amount * (1 + math.log(hour * alike / (in_time * in_amount)))
