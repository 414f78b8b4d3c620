"""Parts that are made of other parts."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.dense import Linear
from fraudstream_scorer.inference.predictor import Predictor, require, require_places

# In standard deviations. Without a limit, one absurd value would overflow a sum.
_FARTHEST = 1_000


@dataclass(frozen=True)
class Columns:
    """Each is an input with its gaps filled, or a flag for whether that input is missing, and then scaled."""

    sources: Array
    is_flag: Array
    fills: Array
    means: Array
    scales: Array

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, chosen: Array) -> "Columns":
        return Columns(*(array[chosen] for array in vars(self).values()))

    def check(self, inputs: int) -> None:
        require_places(self.sources, inputs)
        require(self.is_flag, np.bool_, len(self))
        for array in (self.fills, self.means, self.scales):
            require(array, np.float64, len(self))
        if not self.scales.all():
            raise ValueError("it scales an input by zero")

    def of(self, matrix: Array) -> Array:
        return _prepared(np.ascontiguousarray(matrix), self.sources, self.is_flag, self.fills, self.means, self.scales)


@dataclass(frozen=True)
class Prepared(Predictor):
    """A part that takes imputed, scaled and selected columns."""

    columns: Columns
    inner: Predictor

    def check(self, inputs: int) -> None:
        self.columns.check(inputs)
        self.inner.check(len(self.columns))

    def margins(self, matrix: Array) -> Array:
        return self.inner.margins(self.columns.of(matrix))

    @property
    def exact(self) -> bool:
        return self.inner.exact

    def contributions(self, matrix: Array) -> Array:
        """A flag's share goes to the input that it is about."""
        contributions = np.zeros_like(matrix)
        np.add.at(contributions, self.columns.sources, self.inner.contributions(self.columns.of(matrix)))
        return contributions

    def joined(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, inner=self.inner.joined(self.columns.of(matrix), is_fraud))


@dataclass(frozen=True)
class Stack(Predictor):
    """A weighted sum of its members' margins."""

    members: list[Predictor]
    blend: Linear

    def check(self, inputs: int) -> None:
        require(self.blend.weights, np.float32, None)
        self.blend.check(len(self.members))
        for member in self.members:
            member.check(inputs)

    def margins(self, matrix: Array) -> Array:
        return self.blend.margins(np.stack([member.margins(matrix) for member in self.members]))

    def contributions(self, matrix: Array) -> Array:
        weighted = zip(self.blend.weights, self.members, strict=True)
        return sum((weight * member.contributions(matrix) for weight, member in weighted), np.zeros_like(matrix))


@dataclass(frozen=True)
class Cascade(Predictor):
    """The screen clears the rows that it puts below the gate. The rest go to the dear part, and rank above them."""

    screen: Predictor
    gate: float
    second_stage: Predictor

    def check(self, inputs: int) -> None:
        self.screen.check(inputs)
        self.second_stage.check(inputs)

    def margins(self, matrix: Array) -> Array:
        margins = self.screen.margins(matrix)
        if (passed := margins >= self.gate).any():
            margins[passed] = raised_above(self.second_stage.margins(matrix.compress(passed, axis=1)), self.gate)
        return margins

    def contributions(self, matrix: Array) -> Array:
        """Those of the part that scored the row, so their sums are the two parts' margins and not the cascade's."""
        contributions, passed = np.empty_like(matrix), self.screen.margins(matrix) >= self.gate
        for part, rows in ((self.screen, ~passed), (self.second_stage, passed)):
            if rows.any():
                contributions[:, rows] = part.contributions(matrix.compress(rows, axis=1))
        return contributions

    def joined(self, matrix: Array, is_fraud: Array) -> Self:
        return replace(self, second_stage=self.second_stage.joined(matrix, is_fraud))


@kernel
def raised_above(margins: Array, floor: float) -> Array:
    """A soft maximum, which keeps their order, and all but keeps those that are well above the floor."""
    raised = np.empty(len(margins), np.float32)
    for row, margin in enumerate(margins):
        raised[row] = max(margin, floor) + math.log1p(math.exp(-abs(margin - floor)))
    return raised


@kernel
def _prepared(matrix: Array, sources: Array, is_flag: Array, fills: Array, means: Array, scales: Array) -> Array:
    prepared = np.empty((len(sources), matrix.shape[1]), np.float32)
    for place, source in enumerate(sources):
        for row, given in enumerate(matrix[source]):
            missing = math.isnan(given)
            value = np.float64(missing) if is_flag[place] else fills[place] if missing else given
            prepared[place, row] = min(max((value - means[place]) / scales[place], -_FARTHEST), _FARTHEST)
    return prepared
