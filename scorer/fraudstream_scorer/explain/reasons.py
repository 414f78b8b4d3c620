"""A model's inputs in words that an analyst can read."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES, CardMeasure, MerchantMeasure, WindowedFeature
from fraudstream_schemas.columns import Array, times_ms
from fraudstream_schemas.events import Reason
from fraudstream_schemas.time import DAY_MS, MINUTE_MS
from fraudstream_scorer.model.inputs import ATTRIBUTE_PREFIX, PERCENTILE, SHARES
from fraudstream_scorer.model.model import Model

TOP_REASONS = 3
APPROXIMATE = " (approximate)"

# Each has the words for a value, for zero where that differs, and for a missing value.
_NO_PAYMENTS = "no payments in the last {window}"
_NO_USUAL = "no usual amount for this card yet"
# No wording may begin with a sign, which a spreadsheet would take for a formula.
_CARD_WORDS: dict[CardMeasure, tuple[str, str | None, str]] = {
    CardMeasure.COUNT: ("{v:,.0f} payment{s} in the last {window}", _NO_PAYMENTS, "no card"),
    CardMeasure.AMOUNT_SUM: ("{v:,.2f} spent in the last {window}", None, "no card"),
    CardMeasure.AMOUNT_MEAN: ("payments averaged {v:,.2f} in the last {window}", None, _NO_PAYMENTS),
    CardMeasure.AMOUNT_STD: (
        "amounts varied by {v:,.2f} in the last {window}",
        None,
        "under two payments in the last {window}",
    ),
    CardMeasure.AMOUNT_MAX: ("the largest payment in the last {window} was {v:,.2f}", None, _NO_PAYMENTS),
    CardMeasure.AMOUNT_DEVIATION: (
        "an amount {v:+,.2f} from the card's mean over the last {window}",
        None,
        _NO_PAYMENTS,
    ),
    CardMeasure.AMOUNT_ZSCORE: (
        "an amount {v:+.1f} standard deviations from the card's mean over the last {window}",
        None,
        "too few different amounts in the last {window} to compare with",
    ),
    CardMeasure.AMOUNT_MEDIAN: ("the card's median over the last {window} is {v:,.2f}", None, _NO_PAYMENTS),
    CardMeasure.AMOUNT_RATIO: ("an amount {v:,.2f} times the card's median over the last {window}", None, _NO_USUAL),
    **{
        measure: (
            f"{{v:,.0f}} earlier payment{{s}} {where} in the last {{window}}",
            f"first payment {where} in the last {{window}}",
            f"no {where.split()[-1]} given",
        )
        for measure, where in (
            (CardMeasure.SAME_MERCHANT_COUNT, "at this merchant"),
            (CardMeasure.SAME_CATEGORY_COUNT, "in this category"),
            (CardMeasure.SAME_CHANNEL_COUNT, "by this channel"),
            (CardMeasure.SAME_COUNTRY_COUNT, "in this country"),
            (CardMeasure.SAME_DEVICE_COUNT, "from this device"),
        )
    },
    CardMeasure.DISTINCT_MERCHANTS: ("{v:,.0f} merchant{s} in the last {window}", None, "no merchant given"),
    CardMeasure.SECONDS_SINCE_LAST: ("{elapsed} since the last payment", None, _NO_PAYMENTS),
    CardMeasure.TRAVEL_SPEED: (
        "{v:,.0f} km/h from the place of the last payment",
        None,
        "no two places to compare in the last {window}",
    ),
    CardMeasure.OUTSIZED_COUNT: (
        f"{{v:,.0f}} payment{{s}} over {OUTSIZED_TIMES} times the usual in the last {{window}}",
        None,
        _NO_USUAL,
    ),
    CardMeasure.TINY_COUNT: ("{v:,.0f} tiny payment{s} in the last {window}", None, _NO_USUAL),
    CardMeasure.PEAK_RATIO: (
        "a payment of {v:,.1f} times the usual in the last {window}",
        None,
        _NO_PAYMENTS,
    ),
    CardMeasure.MEAN_RATIO: (
        "payments averaged {v:,.1f} times the usual in the last {window}",
        None,
        _NO_PAYMENTS,
    ),
}
_NO_OUTCOMES = "no known outcomes at this merchant over {window}"
_MERCHANT_WORDS: dict[MerchantMeasure, tuple[str, str | None, str]] = {
    MerchantMeasure.COUNT: (
        "{v:,.0f} known outcome{s} at this merchant over {window}",
        None,
        "no merchant given",
    ),
    MerchantMeasure.FRAUD_COUNT: (
        "{v:,.0f} fraud{s} at this merchant over {window}",
        None,
        "no merchant given",
    ),
    MerchantMeasure.FRAUD_RATE: (
        "{v:.0%} of this merchant's payments over {window} were fraud",
        None,
        _NO_OUTCOMES,
    ),
    MerchantMeasure.FRAUD_RUN: ("{v:,.0f} fraud{s} in a row at this merchant", None, "no merchant given"),
    MerchantMeasure.RUN_DAYS: (
        "this merchant's run of fraud began {v:.0f} days ago",
        None,
        "no run of fraud at this merchant",
    ),
    MerchantMeasure.DAYS_SINCE_FRAUD: (
        "this merchant's last fraud was {v:.0f} days ago",
        None,
        "no fraud at this merchant over {window}",
    ),
    MerchantMeasure.DAYS_SINCE_GENUINE: (
        "this merchant's last known genuine payment was {v:.0f} days ago",
        None,
        "no known genuine payment at this merchant over {window}",
    ),
}
_OWN_WORDS: dict[str, tuple[str, str | None, str]] = {
    "amount": ("an amount of {v:,.2f}", None, ""),
    "is_night": ("paid at night", "paid by day", ""),
    "is_weekend": ("paid at the weekend", "paid on a weekday", ""),
    "minute_of_day": ("paid at {clock} UTC", None, ""),
}
# Inputs that say the same thing count as one reason.
_SAME_AS = {
    "amount_log": "amount",
    PERCENTILE: "amount",
    "hour_sin": "minute_of_day",
    "hour_cos": "minute_of_day",
}


def top_reasons(model: Model, batch: pa.RecordBatch, matrix: Array) -> list[list[Reason]]:
    """For each row, the inputs that pushed its score up most."""
    subjects = [_SAME_AS.get(name, name) for name in model.inputs.names]
    names = list(dict.fromkeys(subjects))
    pushes, values = np.zeros((2, len(names), len(batch)))
    for subject, contributions, inputs in zip(subjects, model.contributions(matrix), matrix, strict=True):
        pushes[names.index(subject)] += contributions
        values[names.index(subject)] = inputs
    if "amount" in names:
        values[names.index("amount")] = batch["amount"]
    if "minute_of_day" in names:
        values[names.index("minute_of_day")] = times_ms(batch) % DAY_MS // MINUTE_MS
    texts = {name: batch[field].to_pylist() for name, field in SHARES.items() if name in names}

    top = np.argsort(-pushes.T, axis=1, kind="stable")[:, :TOP_REASONS]
    chosen = (np.take_along_axis(array.T, top, axis=1).round(4).tolist() for array in (pushes, values))
    caveat = "" if model.explains_exactly else APPROXIMATE
    reasons: list[list[Reason]] = []
    for row, columns in enumerate(zip(top.tolist(), *chosen, strict=True)):
        reasons.append([])
        for position, push, value in zip(*columns, strict=True):
            if push > 0 or not reasons[-1]:
                name = names[position]
                text = f"{SHARES[name]} {texts[name][row] or 'not given'}" if name in texts else describer(name)(value)
                reasons[-1].append(Reason(name, None if math.isnan(value) else value, push, text + caveat))
    return reasons


@cache
def describer(name: str) -> Callable[[float], str]:
    """The function that puts a value of this input into words."""
    if name.startswith(ATTRIBUTE_PREFIX):
        signal = name.removeprefix(ATTRIBUTE_PREFIX)
        return lambda value: f"{signal} is {'missing' if math.isnan(value) else format(value, '.6g')}"
    window = ""
    if name in _OWN_WORDS:
        usual, zero, missing = _OWN_WORDS[name]
    else:
        feature = WindowedFeature.parse(name)
        measure, window = feature.measure, feature.window.words
        usual, zero, missing = _CARD_WORDS[measure] if isinstance(measure, CardMeasure) else _MERCHANT_WORDS[measure]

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
