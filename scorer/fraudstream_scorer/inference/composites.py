"""Predictors that wrap or combine others: preprocessing, stacking and cascades."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.dense import Linear
from fraudstream_scorer.inference.predictor import Predictor, require_array

# Without a limit, one absurd value would overflow a sum.
_MAX_Z_SCORE = 1_000


@dataclass(frozen=True)
class Preprocessor:
    """Imputes and standardises inputs. Column `i` is input `sources[i]`, or that input's missing-value flag."""

    sources: Array
    is_flag: Array
    fills: Array
    means: Array
    scales: Array

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, chosen: Array) -> "Preprocessor":
        return Preprocessor(*(array[chosen] for array in vars(self).values()))

    def validate(self, inputs: int) -> None:
        require_array(self.sources, np.int32, None)
        if self.sources.min() < 0 or self.sources.max() >= inputs:
            raise ValueError("it refers to an input that it does not have")
        require_array(self.is_flag, np.bool_, len(self))
        for array in (self.fills, self.means, self.scales):
            require_array(array, np.float64, len(self))
        if not self.scales.all():
            raise ValueError("it scales an input by zero")

    def transform(self, matrix: Array) -> Array:
        return _transform(np.ascontiguousarray(matrix), self.sources, self.is_flag, self.fills, self.means, self.scales)


@dataclass(frozen=True)
class Preprocessed(Predictor):
    """A predictor whose inputs pass through a preprocessor first."""

    preprocessor: Preprocessor
    inner: Predictor

    def validate(self, inputs: int) -> None:
        self.preprocessor.validate(inputs)
        self.inner.validate(len(self.preprocessor))

    def margins(self, matrix: Array) -> Array:
        return self.inner.margins(self.preprocessor.transform(matrix))

    @property
    def exact(self) -> bool:
        return self.inner.exact

    def contributions(self, matrix: Array) -> Array:
        """Credits each column's contribution to its input, so a missing-value flag counts for the input too."""
        contributions, columns = np.zeros_like(matrix), self.preprocessor.transform(matrix)
        np.add.at(contributions, self.preprocessor.sources, self.inner.contributions(columns))
        return contributions

    def with_cases(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, inner=self.inner.with_cases(self.preprocessor.transform(matrix), is_fraud))


@dataclass(frozen=True)
class Stack(Predictor):
    """A weighted sum of its members' margins."""

    members: list[Predictor]
    blend: Linear

    def validate(self, inputs: int) -> None:
        require_array(self.blend.weights, np.float32, None)
        self.blend.validate(len(self.members))
        for member in self.members:
            member.validate(inputs)

    def margins(self, matrix: Array) -> Array:
        return self.blend.margins(np.stack([member.margins(matrix) for member in self.members]))

    def contributions(self, matrix: Array) -> Array:
        weighted = zip(self.blend.weights, self.members, strict=True)
        return sum((weight * member.contributions(matrix) for weight, member in weighted), np.zeros_like(matrix))


@dataclass(frozen=True)
class Cascade(Predictor):
    """A cheap first stage scores every row. Rows that reach the threshold get the second stage's margin instead."""

    first_stage: Predictor
    threshold: float
    second_stage: Predictor

    def validate(self, inputs: int) -> None:
        self.first_stage.validate(inputs)
        self.second_stage.validate(inputs)

    def margins(self, matrix: Array) -> Array:
        margins = self.first_stage.margins(matrix)
        if (passed := margins >= self.threshold).any():
            margins[passed] = soft_maximum(self.second_stage.margins(matrix.compress(passed, axis=1)), self.threshold)
        return margins

    def contributions(self, matrix: Array) -> Array:
        """Returns the contributions of the stage that scored each row, which sum to that stage's own margin."""
        contributions, passed = np.empty_like(matrix), self.first_stage.margins(matrix) >= self.threshold
        for predictor, rows in ((self.first_stage, ~passed), (self.second_stage, passed)):
            if rows.any():
                contributions[:, rows] = predictor.contributions(matrix.compress(rows, axis=1))
        return contributions

    def with_cases(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, second_stage=self.second_stage.with_cases(matrix, is_fraud))


@kernel
def soft_maximum(margins: Array, floor: float) -> Array:
    """Returns a smooth `max(margin, floor)`, which keeps the margins' order and puts them all above the floor."""
    raised = np.empty(len(margins), np.float32)
    for row, margin in enumerate(margins):
        raised[row] = max(margin, floor) + math.log1p(math.exp(-abs(margin - floor)))
    return raised


@kernel
def _transform(matrix: Array, sources: Array, is_flag: Array, fills: Array, means: Array, scales: Array) -> Array:
    columns = np.empty((len(sources), matrix.shape[1]), np.float32)
    for column, source in enumerate(sources):
        for row, raw in enumerate(matrix[source]):
            missing = math.isnan(raw)
            value = np.float64(missing) if is_flag[column] else fills[column] if missing else raw
            columns[column, row] = min(max((value - means[column]) / scales[column], -_MAX_Z_SCORE), _MAX_Z_SCORE)
    return columns
