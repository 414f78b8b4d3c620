"""Puts the value of a model input into words for an analyst. Every measure has an entry in these tables."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES, CardMeasure, LabelMeasure, WindowedFeature
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX


class Wording(NamedTuple):
    """Templates for a value `v`, a missing value, and zero if that reads differently. `s` is a plural's ending."""

    usual: str
    missing: str = ""
    zero: str = ""


# No template may begin with a sign, which a spreadsheet would take for a formula.
_NO_PAYMENTS = "no payments in the last {window}"
_NO_USUAL = "no usual amount for this card yet"
_CARD_WORDS: dict[CardMeasure, Wording] = {
    CardMeasure.COUNT: Wording("{v:,.0f} payment{s} in the last {window}", "no card", zero=_NO_PAYMENTS),
    CardMeasure.AMOUNT_SUM: Wording("{v:,.2f} spent in the last {window}", "no card"),
    CardMeasure.AMOUNT_MEAN: Wording("payments averaged {v:,.2f} in the last {window}", _NO_PAYMENTS),
    CardMeasure.AMOUNT_STD: Wording(
        "amounts varied by {v:,.2f} in the last {window}", "under two payments in the last {window}"
    ),
    CardMeasure.AMOUNT_MAX: Wording("the largest payment in the last {window} was {v:,.2f}", _NO_PAYMENTS),
    CardMeasure.AMOUNT_DEVIATION: Wording(
        "an amount {v:+,.2f} from the card's mean over the last {window}", _NO_PAYMENTS
    ),
    CardMeasure.AMOUNT_ZSCORE: Wording(
        "an amount {v:+.1f} standard deviations from the card's mean over the last {window}",
        "too few different amounts in the last {window} to compare with",
    ),
    CardMeasure.AMOUNT_MEDIAN: Wording("the card's median over the last {window} is {v:,.2f}", _NO_PAYMENTS),
    CardMeasure.AMOUNT_RATIO: Wording("an amount {v:,.2f} times the card's median over the last {window}", _NO_USUAL),
    **{
        measure: Wording(
            f"{{v:,.0f}} earlier payment{{s}} {where} in the last {{window}}",
            f"no {where.split()[-1]} given",
            zero=f"first payment {where} in the last {{window}}",
        )
        for measure, where in (
            (CardMeasure.SAME_MERCHANT_COUNT, "at this merchant"),
            (CardMeasure.SAME_CATEGORY_COUNT, "in this category"),
            (CardMeasure.SAME_CHANNEL_COUNT, "by this channel"),
            (CardMeasure.SAME_COUNTRY_COUNT, "in this country"),
            (CardMeasure.SAME_DEVICE_COUNT, "from this device"),
        )
    },
    CardMeasure.DISTINCT_MERCHANTS: Wording("{v:,.0f} merchant{s} in the last {window}", "no merchant given"),
    CardMeasure.SECONDS_SINCE_LAST: Wording("{elapsed} since the last payment", _NO_PAYMENTS),
    CardMeasure.TRAVEL_SPEED: Wording(
        "{v:,.0f} km/h from the place of the last payment", "no two places to compare in the last {window}"
    ),
    CardMeasure.OUTSIZED_COUNT: Wording(
        f"{{v:,.0f}} payment{{s}} over {OUTSIZED_TIMES} times the usual in the last {{window}}", _NO_USUAL
    ),
    CardMeasure.TINY_COUNT: Wording("{v:,.0f} tiny payment{s} in the last {window}", _NO_USUAL),
    CardMeasure.PEAK_RATIO: Wording("a payment of {v:,.1f} times the usual in the last {window}", _NO_PAYMENTS),
    CardMeasure.MEAN_RATIO: Wording("payments averaged {v:,.1f} times the usual in the last {window}", _NO_PAYMENTS),
}
_NO_OUTCOMES = "no known outcomes at this merchant over {window}"
_MERCHANT_WORDS: dict[LabelMeasure, Wording] = {
    LabelMeasure.LABELLED_COUNT: Wording(
        "{v:,.0f} known outcome{s} at this merchant over {window}", "no merchant given"
    ),
    LabelMeasure.FRAUD_COUNT: Wording("{v:,.0f} fraud{s} at this merchant over {window}", "no merchant given"),
    LabelMeasure.FRAUD_RATE: Wording("{v:.0%} of this merchant's payments over {window} were fraud", _NO_OUTCOMES),
    LabelMeasure.FRAUD_RUN: Wording("{v:,.0f} fraud{s} in a row at this merchant", "no merchant given"),
    LabelMeasure.RUN_DAYS: Wording(
        "this merchant's run of fraud began {v:.0f} days ago", "no run of fraud at this merchant"
    ),
    LabelMeasure.DAYS_SINCE_FRAUD: Wording(
        "this merchant's last fraud was {v:.0f} days ago", "no fraud at this merchant over {window}"
    ),
    LabelMeasure.DAYS_SINCE_GENUINE: Wording(
        "this merchant's last known genuine payment was {v:.0f} days ago",
        "no known genuine payment at this merchant over {window}",
    ),
}
_TRANSACTION_WORDS: dict[str, Wording] = {
    "amount": Wording("an amount of {v:,.2f}"),
    "is_night": Wording("paid at night", zero="paid by day"),
    "is_weekend": Wording("paid at the weekend", zero="paid on a weekday"),
    "minute_of_day": Wording("paid at {clock}"),
}


@cache
def describer(name: str) -> Callable[[float], str]:
    """Returns the function that puts a value of this input into words."""
    if name.startswith(ATTRIBUTE_PREFIX):
        signal = name.removeprefix(ATTRIBUTE_PREFIX)
        return lambda value: f"{signal} is {'missing' if math.isnan(value) else format(value, '.6g')}"
    window = ""
    if name in _TRANSACTION_WORDS:
        usual, missing, zero = _TRANSACTION_WORDS[name]
    else:
        feature = WindowedFeature.parse(name)
        measure, window = feature.measure, feature.window.words
        usual, missing, zero = _CARD_WORDS[measure] if isinstance(measure, CardMeasure) else _MERCHANT_WORDS[measure]

    def describe(value: float) -> str:
        if math.isnan(value):
            return missing.format(window=window)
        if "{elapsed}" in usual:
            return usual.format(elapsed=_elapsed(value))
        if "{clock}" in usual:
            return usual.format(clock=f"{value // 60:02.0f}:{value % 60:02.0f}")
        return (zero if zero and value == 0 else usual).format(v=value, s="" if value == 1 else "s", window=window)

    return describe


def _elapsed(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
