"""Builds a cascade: shallow trees screen out rows before an expensive model, within a limit on lost recall."""

from dataclasses import asdict, dataclass, replace

import numpy as np

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.fitted import FittedModel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.composites import Cascade, soft_maximum
from fraudstream_scorer.inference.ensembles import Boosted
from fraudstream_scorer.inference.serialization import deserialize, serialize
from fraudstream_scorer.model.bundle import Calibration

_FIRST_STAGE = xgb.Hyperparameters(depth=4, rounds=150)
# Rows to pass on for each that may alert. A few validation frauds cannot show a small loss, so never fewer than five.
_PASSED_PER_ALERT = (5, 10, 20, 40)


@dataclass(frozen=True)
class CascadeParams:
    """The share of rows that reach the second stage, and the rescaling of the first stage's margins to its scale."""

    passed_share: float
    slope: float
    intercept: float
    # On the validation rows, at the alert budget.
    recall_loss: float


def tune(
    second_stage: FittedModel, train: Dataset, validation: Dataset, alert_share: float, max_loss: float
) -> FittedModel:
    """Returns the cascade that passes on the smallest share of rows while losing at most `max_loss` of recall."""
    first_stage = xgb.refit(_FIRST_STAGE, Calibration(), train)
    own = xgb.calibrate(first_stage.margins(validation.matrix), validation, _FIRST_STAGE)
    target = second_stage.calibration
    scale = own.slope / target.slope, (own.intercept - target.intercept) / target.slope
    alone = recall_at(second_stage.margins(validation.matrix), validation, alert_share)
    for share in (*(times * alert_share for times in _PASSED_PER_ALERT if times * alert_share < 1), 1.0):
        cascade = _combine(CascadeParams(share, *scale, 0.0), first_stage, second_stage, train)
        loss = alone - recall_at(cascade.margins(validation.matrix), validation, alert_share)
        if loss <= max_loss:
            break
    return replace(cascade, params=second_stage.params | {"cascade": asdict(CascadeParams(share, *scale, loss))})


def refit(params: CascadeParams, second_stage: FittedModel, rows: Dataset) -> FittedModel:
    cascade = _combine(params, xgb.refit(_FIRST_STAGE, Calibration(), rows), second_stage, rows)
    return replace(cascade, params=second_stage.params | {"cascade": asdict(params)})


def _combine(params: CascadeParams, first: FittedModel, second: FittedModel, rows: Dataset) -> FittedModel:
    if params.passed_share == 1:
        return second
    boosted = deserialize(first.serialized)[0]
    assert isinstance(boosted, Boosted)
    boosted = replace(boosted, trees=boosted.trees.rescaled(params.slope, params.intercept))
    margins = boosted.margins(rows.matrix)
    threshold = float(np.quantile(margins, 1 - params.passed_share, weights=rows.weight, method="inverted_cdf"))
    cascade = Cascade(boosted, threshold, deserialize(second.serialized)[0])

    def library_margins(matrix: Array) -> Array:
        cleared = first.library_margins(matrix) * params.slope + params.intercept
        passed = soft_maximum(second.library_margins(matrix), threshold)
        return np.where(boosted.margins(matrix) < threshold, cleared, passed)

    serialized = serialize(cascade, rows.names)
    return FittedModel(serialized, second.params, second.calibration, cascade.margins, library_margins)


def recall_at(margins: Array, rows: Dataset, alert_share: float) -> float:
    threshold = np.quantile(margins, 1 - alert_share, weights=rows.weight, method="inverted_cdf")
    return float(np.average(margins[rows.is_fraud] > threshold, weights=rows.weight[rows.is_fraud]))
