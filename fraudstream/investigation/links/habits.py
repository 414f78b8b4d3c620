"""What two cards' habits alone would make of their chances to meet."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fraudstream.investigation.links.chance import Habit, overlap
from fraudstream.investigation.links.payments import MISSING, Payments
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS

# Payments this many apart are close in time, and yet seldom of one ring.
_LAGS = range(20, 40)
_TRIP_DAYS = 4


class Setting(NamedTuple):
    """Something that may imply the merchant, by itself and together with the merchant."""

    alone: Habit
    with_merchant: Habit


class Habits(NamedTuple):
    """The overlap of two cards is the chance that a payment of each has the same key.

    In `ways`, which are days, hours and purchases, it is divided by that chance for any two payments. A purchase is an
    amount, to within a fifth, in one quarter of the day.
    """

    ways: tuple[Habit, ...]
    merchants: Habit
    purchase: Setting
    trip: Setting
    rush: float

    @classmethod
    def of(cls, payments: Payments) -> "Habits":
        days, hours = (payments.times - payments.times[0]) // DAY_MS, payments.times % DAY_MS // HOUR_MS
        purchases = (np.log1p(np.abs(payments.cents)) / np.log(1.2)).astype(np.int64) * 4 + hours // 6
        merchants = payments.merchants.codes

        def setting(keys: Array) -> Setting:
            both = np.unique(merchants * (keys.max() + 1) + keys, return_inverse=True)[1]
            return Setting(_habit(payments, keys), _habit(payments, np.where(merchants == MISSING, MISSING, both)))

        return cls(
            tuple(_habit(payments, keys, relative=True) for keys in (days, hours, purchases)),
            _habit(payments, merchants),
            setting(purchases),
            setting(days // _TRIP_DAYS),
            _rush(merchants[merchants != MISSING]),
        )


def _rush(merchants: Array) -> float:
    """How many times as often as any two payments, two close in time have one merchant, as in a sale or at lunch."""
    if len(merchants) <= max(_LAGS):
        return 1.0
    close = np.mean([np.mean(merchants[lag:] == merchants[:-lag]) for lag in _LAGS])
    return max(1.0, float(close / np.sum((np.bincount(merchants) / len(merchants)) ** 2)))


def _habit(payments: Payments, keys: Array, relative: bool = False) -> Habit:
    counts = payments.tally(keys)
    totals = counts.sum(axis=0)
    weights = totals.sum() / np.maximum(totals, 1) if relative else np.ones(len(totals))
    return Habit.of(csr_array(counts / np.maximum(counts.sum(axis=1), 1)[:, None]), weights)


@kernel
def likeness(habits: Habits, card: int, other: int) -> float:
    """How many times as often as strangers they match, by being used on the same days, hours and sums."""
    times = 1.0
    for habit in habits.ways:
        times *= max(1.0, overlap(habit, card, other))
    return times


@kernel
def same_merchant_chance(habits: Habits, card: int, other: int, matched_share: float) -> float:
    """The chance that a match is at one merchant. A sum or a trip may imply it, as their unmatched payments show."""
    by_purchase = _implied(habits.purchase, card, other, matched_share)
    by_trip = _implied(habits.trip, card, other, matched_share)
    return min(1.0, max(overlap(habits.merchants, card, other) * habits.rush, by_purchase, by_trip))


@kernel
def _implied(setting: Setting, card: int, other: int, matched_share: float) -> float:
    unmatched = overlap(setting.with_merchant, card, other) - matched_share
    return unmatched / overlap(setting.alone, card, other) if unmatched > 0 else 0.0
