"""Chooses a model's inputs, and computes the amount quantiles and text frequencies that they need."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, Array, attribute_entries, to_numpy
from fraudstream_schemas.limits import MAX_ATTRIBUTES
from fraudstream_scorer.model.inputs import PERCENTILE, SHARES, InputReader, Inputs

_MAX_TEXTS = 200
_MIN_ROWS_TO_JUDGE, _MIN_FRAUDS_TO_JUDGE = 200, 30
# The shares of each class that may lack an attribute which still marks that class.
_FRAUDS_MISSING, _GENUINE_MISSING = 0.1, 0.01


def choose_inputs(examples: Examples, features: list[str]) -> tuple[Inputs, dict[str, str]]:
    """Returns the inputs, and why each other candidate was left out."""
    genuine = examples.rows.filter(~examples.is_fraud)
    quantiles = np.quantile(to_numpy(genuine["amount"]), np.arange(1, 101) / 100).tolist()
    shares = {name: _shares(pc.ascii_lower(genuine[field])) for name, field in SHARES.items()}
    attributes = [ATTRIBUTE_PREFIX + name for name in _commonest(attribute_entries(examples.rows["attributes"])[1])]
    candidates = ["amount", PERCENTILE, *features, *SHARES, *sorted(attributes[:MAX_ATTRIBUTES])]
    matrix = InputReader(Inputs(candidates, quantiles, shares)).matrix(examples.rows)
    left_out = {
        name: why
        for name, values in zip(candidates, matrix, strict=True)
        if (why := _why_useless(name, values) or _label_leakage(name, values, examples.is_fraud))
    }
    names = [name for name in candidates if name not in left_out]
    if not names:
        raise CannotTrain("Every input is the same in all rows, so there is nothing to learn from")
    return Inputs(names, quantiles, {name: shares[name] for name in names if name in SHARES}), left_out


def _commonest(texts: pa.Array) -> dict[str, int]:
    counts = pa.table(pc.value_counts(texts.drop_null()).flatten(), names=["text", "count"])
    counts = counts.sort_by([("count", "descending"), ("text", "ascending")])
    return dict(zip(counts["text"].to_pylist(), counts["count"].to_pylist(), strict=True))


def _shares(texts: pa.Array) -> dict[str, float]:
    return {text: count / len(texts) for text, count in list(_commonest(texts).items())[:_MAX_TEXTS]}


def _label_leakage(name: str, values: Array, is_fraud: Array) -> str | None:
    """No signal that is known before the outcome is never wrong."""
    if not name.startswith(ATTRIBUTE_PREFIX):
        return None
    frauds, genuine = values[is_fraud], values[~is_fraud]
    if not _enough_to_judge(frauds, genuine):
        return None
    # A missing value takes one side of a split, so an attribute that only one class has gives the label away too.
    covers_a_class = np.isnan(frauds).mean() <= _FRAUDS_MISSING or np.isnan(genuine).mean() <= _GENUINE_MISSING
    frauds, genuine = frauds[~np.isnan(frauds)], genuine[~np.isnan(genuine)]
    overlap = len(frauds) and len(genuine) and frauds.min() <= genuine.max() and frauds.max() >= genuine.min()
    if not overlap and (covers_a_class or _enough_to_judge(frauds, genuine)):
        return f"{LABEL_LEAKAGE}: one threshold on it parts all frauds from all genuine rows"
    return None


def _enough_to_judge(frauds: Array, genuine: Array) -> bool:
    return len(frauds) >= _MIN_FRAUDS_TO_JUDGE and len(genuine) >= _MIN_ROWS_TO_JUDGE


def _why_useless(name: str, values: Array) -> str | None:
    """Returns why these values, in time order, are of no use as an input, or None."""
    present = values[~np.isnan(values)]
    if not len(present):
        return "the data lacks its field"
    if len(present) == len(values) and present.min() == present.max():
        return "the same in every row"
    if name.startswith(ATTRIBUTE_PREFIX) and len(present) >= _MIN_ROWS_TO_JUDGE:
        # Quarters, since a row number or a clock can wobble among neighbours.
        quarters = np.array_split(present, 4)
        lows, highs = (np.array([np.quantile(quarter, q) for quarter in quarters]) for q in (0.05, 0.95))
        rising, falling = (highs[:-1] <= lows[1:]).all(), (lows[:-1] >= highs[1:]).all()
        if (rising or falling) and lows[0] != lows[-1]:
            return "it only counts up or down with time, as an id or a clock does"
    return None
