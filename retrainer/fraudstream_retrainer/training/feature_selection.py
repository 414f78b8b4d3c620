"""Chooses a model's inputs, and computes the amount quantiles and text frequencies that they need."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.mapping.label_leakage import label_leakage
from fraudstream_core.mapping.layouts import name_key
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, Array, map_entries, to_numpy
from fraudstream_schemas.limits import MAX_ATTRIBUTES
from fraudstream_scorer.model.inputs import PERCENTILE, SHARES, InputReader, Inputs

EXCLUDED = "excluded by the settings"
_MAX_TEXTS = 200
_MIN_ROWS_TO_JUDGE = 200


def choose_inputs(
    examples: Examples, features: FeatureSet, exclude: Collection[str] = ()
) -> tuple[Inputs, dict[str, str]]:
    """Returns the inputs, and why each other candidate was left out."""
    genuine = examples.rows.filter(~examples.is_fraud)
    quantiles = np.quantile(to_numpy(genuine["amount"]), np.arange(1, 101) / 100).tolist()
    shares = {name: _shares(pc.ascii_lower(genuine[field])) for name, field in SHARES.items()}
    attributes = [ATTRIBUTE_PREFIX + name for name in sorted(attribute_names(examples.rows["attributes"]))]
    candidates = ["amount", PERCENTILE, *features.names, *SHARES, *attributes]
    everything = Inputs(candidates, quantiles, shares, features.request().entities, features.time_zone or "UTC")
    matrix = InputReader(everything).matrix(examples.rows)
    whys = (_why_left_out(name, values, examples.is_fraud) for name, values in zip(candidates, matrix, strict=True))
    left_out = {name: why for name, why in zip(candidates, whys, strict=True) if why}
    entities = {each.name: features.entities_of(each) for each in features.windowed}
    for name, fields in everything.required_fields().items():
        if is_named(exclude, name, *fields, *entities.get(name, ())):
            left_out[name] = EXCLUDED
    names = [name for name in candidates if name not in left_out]
    if not names:
        raise CannotTrain("Every input is the same in all rows, so there is nothing to learn from")
    needed = features.with_names(name for name in features.names if name not in left_out).request().entities
    shares = {name: shares[name] for name in names if name in SHARES}
    return Inputs(names, quantiles, shares, needed, everything.time_zone), left_out


def attribute_names(attributes: pa.Array) -> list[str]:
    """Returns the names in a column of numeric or text attributes, the commonest first."""
    return list(_commonest(map_entries(attributes)[1]))[:MAX_ATTRIBUTES]


def is_named(given: Collection[str], *names: str) -> bool:
    """Returns whether one of the names is among those given, as names of columns are compared."""
    wanted, keys = ({name_key(field) for field in Entity.of(*each).fields} for each in (given, names))
    return not wanted.isdisjoint(keys)


def _commonest(texts: pa.Array) -> dict[str, int]:
    counts = pa.table(pc.value_counts(texts.drop_null()).flatten(), names=["text", "count"])
    counts = counts.sort_by([("count", "descending"), ("text", "ascending")])
    return dict(zip(counts["text"].to_pylist(), counts["count"].to_pylist(), strict=True))


def _shares(texts: pa.Array) -> dict[str, float]:
    return {text: count / len(texts) for text, count in list(_commonest(texts).items())[:_MAX_TEXTS]}


def _why_left_out(name: str, values: Array, is_fraud: Array) -> str | None:
    """Returns why these values, in time order, cannot be an input, or None."""
    present = values[~np.isnan(values)]
    if not len(present):
        return "missing in every row"
    if len(present) == len(values) and present.min() == present.max():
        return "the same in every row"
    if name.startswith(ATTRIBUTE_PREFIX) and len(present) >= _MIN_ROWS_TO_JUDGE:
        # Quarters, since a row number or a clock can wobble among neighbours.
        quarters = np.array_split(present, 4)
        lows, highs = (np.array([np.quantile(quarter, q) for quarter in quarters]) for q in (0.05, 0.95))
        rising, falling = (highs[:-1] <= lows[1:]).all(), (lows[:-1] >= highs[1:]).all()
        if (rising or falling) and lows[0] != lows[-1]:
            return "it only counts up or down with time, as an id or a clock does"
    return label_leakage(values, is_fraud) if name.startswith(ATTRIBUTE_PREFIX) else None
