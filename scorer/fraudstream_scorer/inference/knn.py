"""Exact nearest-neighbour search over labelled cases, and the predictors that use it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.ensembles import smoothed_logit
from fraudstream_scorer.inference.predictor import Predictor, require_array

NO_CASE = -1
# The distances to this many cases fit in the L1 cache.
_BLOCK_CASES = 1024


class CaseBase:
    """Labelled cases, oldest first, with a row of `points` for each.

    Distance is Euclidean, so the caller scales the columns and imputes missing values. A query's result never depends
    on the others in its batch. Of two equally near cases, the later comes first.
    """

    def __init__(self, points: Array, is_fraud: Array) -> None:
        if np.ndim(points) != 2 or np.shape(is_fraud) != (len(points),):
            raise ValueError("a case base needs a row of points and one outcome for each case")
        self._columns = np.array(np.transpose(points), np.float32, order="C")
        self.is_fraud = np.array(is_fraud, np.bool_)
        if not np.isfinite(self._columns).all():
            raise ValueError("a case has a missing or infinite value")

    def __len__(self) -> int:
        return len(self.is_fraud)

    def nearest(self, queries: Array, count: int, among: int | None = None) -> tuple[Array, Array]:
        """Returns the indices and distances of each query's `count` nearest cases, nearest first.

        If there are too few, the rest are `NO_CASE`. With `among`, only that many oldest cases are searched.
        """
        if np.ndim(queries) != 2 or np.shape(queries)[1] != len(self._columns):
            raise ValueError(f"a query needs {len(self._columns)} values, as the cases have")
        if count < 1:
            raise ValueError("a search needs at least one neighbour")
        searched = len(self) if among is None else min(among, len(self))
        cases, squared = _nearest(self._columns, np.array(queries, np.float32, order="C"), count, searched)
        return cases, np.sqrt(squared)

    def votes(self, queries: Array, count: int) -> tuple[Array, Array]:
        """Returns how many of each query's `count` nearest cases were fraud, and how many genuine."""
        cases, _ = self.nearest(queries, count)
        frauds = np.append(self.is_fraud, False)[cases].sum(axis=1)
        return frauds, (cases != NO_CASE).sum(axis=1) - frauds

    def majority_is_fraud(self, queries: Array, count: int) -> Array:
        """Returns whether most of each query's `count` nearest cases were fraud. A tie counts as genuine."""
        frauds, genuine = self.votes(queries, count)
        return frauds > genuine


@kernel
def _nearest(columns: Array, queries: Array, count: int, searched: int) -> tuple[Array, Array]:
    cases = np.full((len(queries), count), NO_CASE)
    best = np.full((len(queries), count), np.inf, np.float32)
    block = np.empty(_BLOCK_CASES, np.float32)
    for end in range(searched, 0, -_BLOCK_CASES):
        start = max(0, end - _BLOCK_CASES)
        squared = block[: end - start]
        for query in range(len(queries)):
            squared[:] = 0
            for column in range(len(columns)):
                values, wanted = columns[column, start:end], queries[query, column]
                for case in range(len(squared)):
                    difference = values[case] - wanted
                    squared[case] += difference * difference
            farthest = best[query, -1]
            for case in range(len(squared) - 1, -1, -1):
                if squared[case] < farthest:
                    rank = count - 1
                    while rank and best[query, rank - 1] > squared[case]:
                        best[query, rank], cases[query, rank] = best[query, rank - 1], cases[query, rank - 1]
                        rank -= 1
                    best[query, rank], cases[query, rank] = squared[case], start + case
                    farthest = best[query, -1]
    return cases, best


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
