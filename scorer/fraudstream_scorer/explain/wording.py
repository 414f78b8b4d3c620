"""Puts the value of a model input into words for an analyst. Every measure has an entry in these tables."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fraudstream_aggregator.features.definitions import (
    OUTSIZED_TIMES,
    CardMeasure,
    EntityMeasure,
    LabelMeasure,
    WindowedFeature,
    plural,
)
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
    CardMeasure.DECLINED_COUNT: Wording("{v:,.0f} attempt{s} declined by the issuer in the last {window}", "no card"),
    CardMeasure.TINY_COUNT: Wording("{v:,.0f} tiny payment{s} in the last {window}", _NO_USUAL),
    CardMeasure.PEAK_RATIO: Wording("a payment of {v:,.1f} times the usual in the last {window}", _NO_PAYMENTS),
    CardMeasure.MEAN_RATIO: Wording("payments averaged {v:,.1f} times the usual in the last {window}", _NO_PAYMENTS),
}
# In the following, `this` is like "this device", and `at` like "from this device".
_NOT_KNOWN = "no history {at} yet"
_NONE_EARLIER = "no earlier payments {at} in the last {window}"
_ENTITY_WORDS: dict[EntityMeasure, Wording] = {
    EntityMeasure.COUNT: Wording("{v:,.0f} earlier payment{s} {at} in the last {window}", _NOT_KNOWN, _NONE_EARLIER),
    EntityMeasure.AMOUNT_SUM: Wording("{v:,.2f} spent {at} in the last {window}", _NOT_KNOWN),
    EntityMeasure.SECONDS_SINCE_LAST: Wording("{elapsed} since the last payment {at}", _NONE_EARLIER),
    EntityMeasure.DECLINED_COUNT: Wording(
        "{v:,.0f} attempt{s} {at} declined by the issuer in the last {window}", _NOT_KNOWN
    ),
    EntityMeasure.DISTINCT: Wording("{this} {verb} {v:,.0f} {others} in the {window} before this payment", _NOT_KNOWN),
}
_NO_OUTCOMES = "no known outcomes {at} over {window}"
_DAILY_WORDS: dict[LabelMeasure, Wording] = {
    LabelMeasure.LABELLED_COUNT: Wording("{v:,.0f} known outcome{s} {at} over {window}", _NOT_KNOWN),
    LabelMeasure.FRAUD_COUNT: Wording("{v:,.0f} fraud{s} {at} over {window}", _NOT_KNOWN),
    LabelMeasure.FRAUD_RATE: Wording("{v:.0%} of {this}'s payments over {window} were fraud", _NO_OUTCOMES),
    LabelMeasure.FRAUD_RUN: Wording("{v:,.0f} fraud{s} in a row {at}", _NOT_KNOWN),
    LabelMeasure.RUN_DAYS: Wording("{this}'s run of fraud began {v:.0f} days ago", "no run of fraud {at}"),
    LabelMeasure.DAYS_SINCE_FRAUD: Wording("{this}'s last fraud was {v:.0f} days ago", "no fraud {at} over {window}"),
    LabelMeasure.DAYS_SINCE_GENUINE: Wording(
        "{this}'s last known genuine payment was {v:.0f} days ago", "no known genuine payment {at} over {window}"
    ),
}
_NO_REPORTS = "no fraud {at} reported in the last {window}"
_REPORT_WORDS: dict[LabelMeasure, Wording] = {
    LabelMeasure.FRAUD_COUNT: Wording("{v:,.0f} fraud{s} {at} reported in the last {window}", _NOT_KNOWN, _NO_REPORTS),
    LabelMeasure.FRAUD_RATE: Wording("a smoothed fraud rate of {v:.1%} {at} over {window}", _NOT_KNOWN),
    LabelMeasure.DAYS_SINCE_FRAUD: Wording("{elapsed} since a payment {at} that was reported as fraud", _NO_REPORTS),
}
_NOUNS = {"bin": "issuer prefix", "email": "e-mail address", "ip": "IP address", "ip_address": "IP address"}
_PREPOSITIONS = {"merchant": "at", "device": "from", "card": "on", "ip": "from", "ip_address": "from"}
_TRANSACTION_WORDS: dict[str, Wording] = {
    "amount": Wording("an amount of {v:,.2f}"),
    "is_night": Wording("paid at night", zero="paid by day"),
    "is_weekend": Wording("paid at the weekend", zero="paid on a weekday"),
    "minute_of_day": Wording("paid at {clock}"),
}


def noun(entity: str) -> str:
    return _NOUNS.get(entity, entity.replace("_", " "))


@cache
def describer(name: str, counted: str = "") -> Callable[[float], str]:
    """Returns the function that puts a value of this input into words. `counted` is a distinct count's other entity."""
    if name.startswith(ATTRIBUTE_PREFIX):
        signal = name.removeprefix(ATTRIBUTE_PREFIX)
        return lambda value: f"{signal} is {'missing' if math.isnan(value) else format(value, '.6g')}"
    words, other, unit_seconds = dict[str, str](), noun(counted), 1
    if name in _TRANSACTION_WORDS:
        usual, missing, zero = _TRANSACTION_WORDS[name]
    else:
        feature = WindowedFeature.parse(name)
        usual, missing, zero = _wording(feature)
        this, entity = f"this {noun(feature.entity)}", feature.entity
        verbs = {"merchant": "was paid with", "device": "paid with"} if counted == "card" else {}
        at, verb = f"{_PREPOSITIONS.get(entity, 'with')} {this}", verbs.get(entity, "was seen with")
        words = {"window": feature.window.words, "this": this, "at": at, "verb": verb}
        unit_seconds = 86_400 if isinstance(feature.measure, LabelMeasure) else 1

    def describe(value: float) -> str:
        if math.isnan(value):
            return missing.format(**words)
        if "{elapsed}" in usual:
            return usual.format(elapsed=_elapsed(value * unit_seconds), **words)
        if "{clock}" in usual:
            return usual.format(clock=f"{value // 60:02.0f}:{value % 60:02.0f}")
        s, others = ("", other) if value == 1 else ("s", plural(other))
        return (zero if zero and value == 0 else usual).format(v=value, s=s, others=others, **words)

    return describe


def _wording(feature: WindowedFeature) -> Wording:
    if isinstance(measure := feature.measure, LabelMeasure):
        return (_DAILY_WORDS if feature.is_daily else _REPORT_WORDS)[measure]
    return _CARD_WORDS[measure] if isinstance(measure, CardMeasure) else _ENTITY_WORDS[measure]


def _elapsed(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3_600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} seconds"
