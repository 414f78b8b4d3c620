"""Picks the reasons of an alert from the model's contributions."""

import math

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.transaction import MINUTES_A_DAY, minutes_of_week
from fraudstream_schemas.columns import Array
from fraudstream_schemas.events import Reason
from fraudstream_scorer.explain.wording import describer
from fraudstream_scorer.model.inputs import PERCENTILE, SHARES
from fraudstream_scorer.model.model import Model

TOP_REASONS = 3
APPROXIMATE = " (approximate)"

# Inputs that say the same thing count as one reason.
_GROUP_OF = {"amount_log": "amount", PERCENTILE: "amount", "hour_sin": "minute_of_day", "hour_cos": "minute_of_day"}


def top_reasons(model: Model, batch: pa.RecordBatch, matrix: Array) -> list[list[Reason]]:
    """Returns for each row the inputs that raised its score most, each with its value and a description."""
    groups = [_GROUP_OF.get(name, name) for name in model.inputs.names]
    names = list(dict.fromkeys(groups))
    contributions, values = np.zeros((2, len(names), len(batch)))
    for group, own, inputs in zip(groups, model.contributions(matrix), matrix, strict=True):
        contributions[names.index(group)] += own
        values[names.index(group)] = inputs
    if "amount" in names:
        values[names.index("amount")] = batch["amount"]
    if "minute_of_day" in names:
        values[names.index("minute_of_day")] = minutes_of_week(batch, model.inputs.time_zone) % MINUTES_A_DAY
    texts = {name: batch[field].to_pylist() for name, field in SHARES.items() if name in names}

    top = np.argsort(-contributions.T, axis=1, kind="stable")[:, :TOP_REASONS]
    chosen = (np.take_along_axis(array.T, top, axis=1).round(4).tolist() for array in (contributions, values))
    caveat = "" if model.explains_exactly else APPROXIMATE
    reasons: list[list[Reason]] = []
    for row, columns in enumerate(zip(top.tolist(), *chosen, strict=True)):
        reasons.append([])
        for position, contribution, value in zip(*columns, strict=True):
            if contribution > 0 or not reasons[-1]:
                name = names[position]
                text = f"{SHARES[name]} {texts[name][row] or 'not given'}" if name in texts else describer(name)(value)
                if name == "minute_of_day":
                    text += f" {model.inputs.time_zone}"
                reasons[-1].append(Reason(name, None if math.isnan(value) else value, contribution, text + caveat))
    return reasons
