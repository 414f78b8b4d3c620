"""What every model is fitted on, and what fitting one gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.trees import probabilities
from fraudstream_scorer.model.bundle import Calibration


@dataclass(frozen=True)
class FittedModel:
    """A model's file, and all that it takes to fit the same model to other rows."""

    serialized: bytes
    params: dict[str, Any]
    calibration: Calibration
    margins: Callable[[Array], Array]
    # By the library that trained it, for the check rows.
    library_margins: Callable[[Array], Array]

    def scores(self, matrix: Array) -> Array:
        return probabilities(self.margins(matrix), self.calibration.slope, self.calibration.intercept)

    def library_scores(self, matrix: Array) -> Array:
        return probabilities(self.library_margins(matrix), self.calibration.slope, self.calibration.intercept)


def platt(margins: Array, is_fraud: Array, weight: Array) -> Calibration:
    from sklearn.linear_model import LogisticRegression

    regression = LogisticRegression(C=10, solver="newton-cholesky")
    regression.fit(margins[:, None].astype(np.float64), is_fraud, sample_weight=weight)
    return Calibration(float(regression.coef_[0, 0]), float(regression.intercept_[0]))
