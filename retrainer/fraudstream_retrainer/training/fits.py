"""What every model is fitted on, and what fitting one gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.trees import probabilities
from fraudstream_scorer.model.bundle import Calibration


@dataclass(frozen=True)
class Rows:
    """Examples as arrays, in time order, with a column of `matrix` for each."""

    names: list[str]
    matrix: Array
    is_fraud: Array
    weight: Array
    times: Array

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Array) -> "Rows":
        matrix = self.matrix.compress(chosen, axis=1)
        return Rows(self.names, matrix, self.is_fraud[chosen], self.weight[chosen], self.times[chosen])


@dataclass(frozen=True)
class Fitted:
    """A model's file, and all that it takes to fit the same model to other rows."""

    stored: bytes
    recipe: dict[str, Any]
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
