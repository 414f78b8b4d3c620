"""Matching transactions: cards that, again and again, pay nearly the same amount at nearly the same time."""

import math
from typing import NamedTuple

import numpy as np

from fraudstream.investigation.links.chance import Links, best_run
from fraudstream.investigation.links.habits import Habits, likeness, same_merchant_chance
from fraudstream.investigation.links.payments import MISSING, Payments
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS

# Payments can match within this time and this ratio of amounts. The closer they are, the more it counts.
_WITHIN_MS, _RATIO = HOUR_MS, 1.1
# A payment is compared with this many on each side in each band, which keeps the cost linear.
_REACH = 24
# This many payments between two that match may be their own ring's. More are a crowd.
_COMPANY = 10
# Friends split a bill once. A ring comes back.
_LEAST_OCCASIONS = 2
_LEAST_SURPRISE = 4.0


class _Points(NamedTuple):
    """A payment's place among all traffic, by which closeness is judged."""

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
    tick_ms: int


def matching_links(payments: Payments, max_cards: int) -> Links:
    rows = np.flatnonzero((payments.cents != 0) & ~_billed(payments, max_cards))
    points = _points(payments, rows)
    size, sign = np.log(np.abs(points.cents)) / math.log(_RATIO), np.sign(points.cents)
    # Two staggered sets of wide bands; and, for traffic so dense that those reach only seconds, narrower ones.
    bands = np.array([sign * (1 + size // 2), sign * (1 + (size + 1) // 2), sign * (1 + size // 0.1), points.merchants])
    orders = np.argsort(bands, axis=1, kind="stable")
    places, bands = np.argsort(orders, axis=1), np.take_along_axis(bands, orders, axis=1)

    by_card = np.argsort(points.cards, kind="stable")
    starts = np.searchsorted(points.cards[by_card], np.arange(payments.card_count + 1))
    habits = Habits.of(payments)
    first, second, count, surprise = _matches(points, orders, places, bands, by_card, starts, habits).T
    return Links(first.astype(np.int64), second.astype(np.int64), count, surprise)


def _billed(payments: Payments, max_cards: int) -> Array:
    """Payments that are alike by the merchant's doing: monthly bills, and list prices that many cards pay."""
    cards, merchants, billed = payments.cards.codes, payments.merchants.codes, np.zeros(len(payments), bool)
    order = np.lexsort((merchants, cards))
    # An hour is added for summer time.
    days, rest_ms = np.divmod(np.diff(payments.times[order]) + 2 * HOUR_MS, DAY_MS)
    monthly = (days >= 28) & (days <= 31) & (rest_ms <= 4 * HOUR_MS)
    monthly &= (np.diff(cards[order]) == 0) & (np.diff(merchants[order]) == 0)
    billed[order[1:][monthly]] = billed[order[:-1][monthly]] = True
    amounts = np.unique(payments.cents, return_inverse=True)[1]
    prices = np.unique(merchants * len(payments) + amounts, return_inverse=True)[1]
    listed = np.bincount(payments.tally(prices).indices)[prices] > max_cards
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
    points: _Points, orders: Array, places: Array, bands: Array, by_card: Array, starts: Array, habits: Habits
) -> Array:
    """A row for each pair: the two cards, the occasions that count, and their surprise."""
    found = [0.0][:0]
    latest = np.full(len(starts) - 1, -1)
    for card in range(len(starts) - 1):
        others, crowds = _occasions(points, orders, places, bands, by_card[starts[card] : starts[card + 1]], latest)
        order, begin = np.argsort(others), 0
        for end in range(1, len(order) + 1):
            if end < len(order) and others[order[end]] == others[order[begin]]:
                continue
            if end - begin >= _LEAST_OCCASIONS:
                other = others[order[begin]]
                pairs = (starts[card + 1] - starts[card]) * (starts[other + 1] - starts[other])
                count, surprise = _judged(crowds[order[begin:end]], pairs, len(by_card), habits, card, other)
                if surprise >= _LEAST_SURPRISE:
                    found.extend([float(card), float(other), float(count), surprise])
            begin = end
    return np.array(found).reshape(-1, 4)


@kernel
def _judged(crowds: Array, pairs: int, traffic: int, habits: Habits, card: int, other: int) -> tuple[int, float]:
    """`pairs` is the number of ways to take one payment of each card."""
    rate, anywhere, same_shop = pairs / traffic, np.sort(crowds[:, 0]), np.sort(crowds[:, 1])
    together = np.count_nonzero(same_shop < np.inf)
    if together < _LEAST_OCCASIONS and best_run(anywhere, rate, _LEAST_OCCASIONS)[1] < _LEAST_SURPRISE:
        return 0, 0.0
    rate *= likeness(habits, card, other)
    best = best_run(anywhere, rate, _LEAST_OCCASIONS)
    if together < _LEAST_OCCASIONS:
        return best
    at_shops = best_run(same_shop, rate * same_merchant_chance(habits, card, other, together / pairs), _LEAST_OCCASIONS)
    return at_shops if at_shops[1] > best[1] else best


@kernel
def _occasions(
    points: _Points, orders: Array, places: Array, bands: Array, rows: Array, latest: Array
) -> tuple[Array, Array]:
    """For each hour in which a card met a higher-numbered one: that card, and the crowd of their closest match.

    The crowd is given for a match anywhere, and for one at the same merchant. Two bursts that overlap count once.
    """
    cards, times, cents, merchants = points.cards, points.times, points.cents, points.merchants
    others, began, anywhere, same_shop = [0][:0], [0][:0], [0.0][:0], [0.0][:0]
    for row in rows:
        for kind in range(len(orders)):
            place = places[kind, row]
            for direction in (-1, 1):
                for at in range(place + direction, place + direction * (_REACH + 1), direction):
                    if not 0 <= at < len(times) or bands[kind, at] != bands[kind, place]:
                        break
                    near = orders[kind, at]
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
                        same_shop.append(np.inf)
                    slot, crowd = latest[other], _crowd(points, row, near)
                    anywhere[slot] = min(anywhere[slot], crowd)
                    if merchants[near] == merchants[row] != MISSING:
                        same_shop[slot] = min(same_shop[slot], crowd)
    for other in others:
        latest[other] = -1
    return np.array(others), np.column_stack((np.array(anywhere), np.array(same_shop)))


@inlined
def _crowd(points: _Points, row: int, near: int) -> float:
    """How many payments of all traffic would by chance match `row` as well as `near` does."""
    hour, alike = points.within_hour[row], points.share_alike[row]
    at_usual_rate = hour * (abs(points.times[near] - points.times[row]) + points.tick_ms) / _WITHIN_MS
    between = points.not_later[max(row, near)] - points.earlier[min(row, near)]
    in_time = min(hour, max(at_usual_rate, 2 * (between - _COMPANY)))
    highest = max(points.share_up_to[row], points.share_up_to[near])
    in_amount = min(alike, 2 * (highest - min(points.share_below[row], points.share_below[near])))
    # A product this small can come about in many ways: nearer in time and further in amount, or the reverse.
    return in_time * in_amount * (1 + math.log(hour * alike / (in_time * in_amount)))
