"""Models that look up past cases."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.case_base import CaseBase
from fraudstream_scorer.inference.ensembles import log_odds_of
from fraudstream_scorer.inference.predictor import Predictor, require


@dataclass(frozen=True)
class Neighbours(Predictor):
    """The share of fraud among the `count` nearest cases."""

    points: Array
    is_fraud: Array
    count: int

    def check(self, inputs: int) -> None:
        require(self.points, np.float32, None, inputs)
        require(self.is_fraud, np.bool_, len(self.points))
        if not 0 < self.count <= len(self.points):
            raise ValueError("it asks for more neighbours than it has cases, or for none")

    def margins(self, matrix: Array) -> Array:
        return log_odds_of(self.cases.votes(matrix.T, self.count)[0] / self.count)

    def joined(self, matrix: Array, is_fraud: Array) -> Self:
        cases = self.cases.added(matrix.T, is_fraud)
        return replace(self, points=cases.points, is_fraud=cases.is_fraud)

    @cached_property
    def cases(self) -> CaseBase:
        return CaseBase(self.points, self.is_fraud)


@dataclass(frozen=True)
class Reviewed(Predictor):
    """What the classifier passes, with a margin below zero, is overruled if most of the close cases were fraud."""

    classifier: Predictor
    precedents: Neighbours

    def check(self, inputs: int) -> None:
        self.classifier.check(inputs)
        self.precedents.check(inputs)

    def margins(self, matrix: Array) -> Array:
        margins = self.classifier.margins(matrix)
        passed = np.flatnonzero(margins < 0)
        overruled = self.precedents.cases.says_fraud(matrix.T[passed], self.precedents.count)
        margins[passed[overruled]] = 0
        return margins

    def contributions(self, matrix: Array) -> Array:
        """The classifier's, unless it was overruled. That spares most alerts a search for every input."""
        contributions = self.classifier.contributions(matrix)
        if (overruled := self.margins(matrix) != self.classifier.margins(matrix)).any():
            contributions[:, overruled] = super().contributions(matrix.compress(overruled, axis=1))
        return contributions

    def joined(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, precedents=self.precedents.joined(matrix, is_fraud))
