"""Estimates how often two cards would match by chance, given when, where and how much each usually pays."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from fraudstream.investigation.links.payments import MISSING, Payments
from fraudstream.investigation.links.significance import SparseRows, overlap
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS

# Payments this many rows apart are close in time, and yet seldom of one ring.
_LAGS = range(20, 40)
_TRIP_DAYS = 4


class MerchantContext(NamedTuple):
    """Each card's shares of a key that may imply the merchant, such as a trip: alone, and paired with the merchant."""

    alone: SparseRows
    with_merchant: SparseRows


class Baselines(NamedTuple):
    """Each card's shares of several keys. The overlap of two cards is the chance that a payment of each has one key.

    In `patterns`, whose keys are days, hours and purchases, it is divided by that chance for any two payments.
    A purchase is an amount, to within a fifth, in one quarter of the day.
    """

    patterns: tuple[SparseRows, ...]
    merchants: SparseRows
    purchase: MerchantContext
    trip: MerchantContext
    burstiness: float

    @classmethod
    def of(cls, payments: Payments) -> "Baselines":
        days, hours = (payments.times - payments.times[0]) // DAY_MS, payments.times % DAY_MS // HOUR_MS
        purchases = (np.log1p(np.abs(payments.cents)) / np.log(1.2)).astype(np.int64) * 4 + hours // 6
        merchants = payments.merchants.codes

        def context(keys: Array) -> MerchantContext:
            both = np.unique(merchants * (keys.max() + 1) + keys, return_inverse=True)[1]
            both[merchants == MISSING] = MISSING
            return MerchantContext(_shares(payments, keys), _shares(payments, both))

        return cls(
            tuple(_shares(payments, keys, relative=True) for keys in (days, hours, purchases)),
            _shares(payments, merchants),
            context(purchases),
            context(days // _TRIP_DAYS),
            _burstiness(merchants[merchants != MISSING]),
        )


def _burstiness(merchants: Array) -> float:
    """Returns how much likelier two payments are to share a merchant if they are close in time, as in a sale."""
    if len(merchants) <= max(_LAGS):
        return 1.0
    close = np.mean([np.mean(merchants[lag:] == merchants[:-lag]) for lag in _LAGS])
    return max(1.0, float(close / np.sum((np.bincount(merchants) / len(merchants)) ** 2)))


def _shares(payments: Payments, keys: Array, relative: bool = False) -> SparseRows:
    counts = payments.per_card(keys)
    totals = counts.sum(axis=0)
    weights = totals.sum() / np.maximum(totals, 1) if relative else np.ones(len(totals))
    return SparseRows.of(csr_array(counts / np.maximum(counts.sum(axis=1), 1)[:, None]), weights)


@kernel
def similarity_factor(baselines: Baselines, card: int, other: int) -> float:
    """Returns the factor by which similar days, hours and amounts raise two cards' rate of chance matches."""
    factor = 1.0
    for pattern in baselines.patterns:
        factor *= max(1.0, overlap(pattern, card, other))
    return factor


@kernel
def same_merchant_chance(baselines: Baselines, card: int, other: int, matched_share: float) -> float:
    """Returns the chance that a match is at one merchant, which a shared purchase or trip may make likelier."""
    by_purchase = _chance_given(baselines.purchase, card, other, matched_share)
    by_trip = _chance_given(baselines.trip, card, other, matched_share)
    return min(1.0, max(overlap(baselines.merchants, card, other) * baselines.burstiness, by_purchase, by_trip))


@kernel
def _chance_given(context: MerchantContext, card: int, other: int, matched_share: float) -> float:
    unmatched = overlap(context.with_merchant, card, other) - matched_share
    return unmatched / overlap(context.alone, card, other) if unmatched > 0 else 0.0
