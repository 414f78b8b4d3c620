"""Picks the reasons of an alert from the model's contributions."""

import math
from functools import cache, lru_cache

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import CardMeasure
from fraudstream_aggregator.features.transaction import MINUTES_A_DAY, minutes_of_week
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.events import Reason
from fraudstream_scorer.explain.wording import describer, noun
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
    describe = _Describer(model, batch).describe

    top = np.argsort(-contributions.T, axis=1, kind="stable")[:, :TOP_REASONS]
    chosen = (np.take_along_axis(array.T, top, axis=1).round(4).tolist() for array in (contributions, values))
    caveat = "" if model.explains_exactly else APPROXIMATE
    reasons: list[list[Reason]] = []
    for row, columns in enumerate(zip(top.tolist(), *chosen, strict=True)):
        reasons.append([])
        for position, contribution, value in zip(*columns, strict=True):
            if contribution > 0 or not reasons[-1]:
                name = names[position]
                text = describe(name, row, value)
                reasons[-1].append(Reason(name, None if math.isnan(value) else value, contribution, text + caveat))
    return reasons


class _Describer:
    """Puts the inputs of one batch's rows into words."""

    def __init__(self, model: Model, batch: pa.RecordBatch) -> None:
        self._time_zone, self._features = model.inputs.time_zone, _features_on_entities(model)
        self._texts = cache(lambda field: batch[field].to_pylist())
        self._absent = cache(lambda entity: to_numpy(model.features.entities[entity].values(batch).is_null()))

    def describe(self, name: str, row: int, value: float) -> str:
        if name in SHARES:
            return f"{SHARES[name]} {self._texts(SHARES[name])[row] or 'not given'}"
        if name not in self._features:
            return describer(name)(value) + (f" {self._time_zone}" if name == "minute_of_day" else "")
        feature, entities = self._features[name]
        if math.isnan(value) and (absent := [each for each in entities if self._absent(each)[row]]):
            return f"no {noun(absent[0])} given"
        return describer(feature, *entities[1:])(value)


@lru_cache(maxsize=4)
def _features_on_entities(model: Model) -> dict[str, tuple[str, list[str]]]:
    """Returns the feature behind each input that is not of the card's own windows, and the entities that it needs."""
    inputs = {column: name for name, column in model.bundle.manifest.columns.items()}
    features = (each for each in model.features.windowed if not isinstance(each.measure, CardMeasure))
    return {inputs.get(each.name, each.name): (each.name, model.features.entities_of(each)) for each in features}
