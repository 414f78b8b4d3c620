"""The result of fitting any kind of model, and its calibration."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.predictor import Predictor
from fraudstream_scorer.model.bundle import Calibration


@dataclass(frozen=True)
class FittedModel:
    """A model's file, the parameters with which to fit it again, and functions that predict with it."""

    serialized: bytes
    params: dict[str, Any]
    calibration: Calibration
    margins: Callable[[Array], Array]
    # The training library's own predictions, which the bundle's check rows record.
    library_margins: Callable[[Array], Array]

    def scores(self, matrix: Array) -> Array:
        return self.calibration.scores(self.margins(matrix))


class FittedEstimator(NamedTuple):
    """A baseline's predictor, and the training library's own margins, which the predictor must reproduce."""

    predictor: Predictor
    library_margins: Callable[[Array], Array]


def platt_scaling(margins: Array, is_fraud: Array, weight: Array) -> Calibration:
    from sklearn.linear_model import LogisticRegression

    regression = LogisticRegression(C=10, solver="newton-cholesky")
    regression.fit(margins[:, None].astype(np.float64), is_fraud, sample_weight=weight)
    return Calibration(float(regression.coef_[0, 0]), float(regression.intercept_[0]))
