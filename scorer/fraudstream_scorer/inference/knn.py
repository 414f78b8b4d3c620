"""k-nearest-neighbour predictors."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.case_base import CaseBase
from fraudstream_scorer.inference.ensembles import smoothed_logit
from fraudstream_scorer.inference.predictor import Predictor, require_array


@dataclass(frozen=True)
class KnnClassifier(Predictor):
    """Scores a row by the share of fraud among its `count` nearest cases."""

    points: Array
    is_fraud: Array
    count: int

    def validate(self, inputs: int) -> None:
        require_array(self.points, np.float32, None, inputs)
        require_array(self.is_fraud, np.bool_, len(self.points))
        if not 0 < self.count <= len(self.points):
            raise ValueError("it asks for more neighbours than it has cases, or for none")

    def margins(self, matrix: Array) -> Array:
        return smoothed_logit(self.cases.votes(matrix.T, self.count)[0] / self.count)

    def with_cases(self, matrix: Array, is_fraud: Array) -> Self:
        grown = replace(self, points=np.vstack([self.points, matrix.T]), is_fraud=np.r_[self.is_fraud, is_fraud])
        grown.validate(len(matrix))
        return grown

    @cached_property
    def cases(self) -> CaseBase:
        return CaseBase(self.points, self.is_fraud)


@dataclass(frozen=True)
class KnnOverride(Predictor):
    """A classifier whose negative margins are raised to zero where most of the nearest cases were fraud."""

    classifier: Predictor
    knn: KnnClassifier

    def validate(self, inputs: int) -> None:
        self.classifier.validate(inputs)
        self.knn.validate(inputs)

    def margins(self, matrix: Array) -> Array:
        margins = self.classifier.margins(matrix)
        passed = np.flatnonzero(margins < 0)
        overruled = self.knn.cases.majority_is_fraud(matrix.T[passed], self.knn.count)
        margins[passed[overruled]] = 0
        return margins

    def contributions(self, matrix: Array) -> Array:
        """Returns the classifier's contributions, and makes the slower estimate only for overruled rows."""
        contributions = self.classifier.contributions(matrix)
        if (overruled := self.margins(matrix) != self.classifier.margins(matrix)).any():
            contributions[:, overruled] = super().contributions(matrix.compress(overruled, axis=1))
        return contributions

    def with_cases(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, knn=self.knn.with_cases(matrix, is_fraud))
