"""Tree ensembles: gradient-boosted trees, and random forests."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.explain.shap import TreeExplainer
from fraudstream_scorer.inference.predictor import Predictor, require_array
from fraudstream_scorer.inference.trees import LEAF, Trees, TreeScorer, require_tree_layout, unsigned

# Keeps the log-odds of a unanimous vote finite.
_SMOOTHING = 1e-3


@dataclass(frozen=True)
class Boosted(Predictor):
    trees: Trees
    inputs: int
    exact = True

    def validate(self, inputs: int) -> None:
        if inputs != self.inputs:
            raise ValueError("its trees take another number of inputs")
        trees = self.trees
        require_tree_layout(trees.roots, trees.left, trees.feature, inputs)
        for array, dtype in ((trees.value, np.float32), (trees.missing_left, np.uint8), (trees.cover, np.float64)):
            require_array(array, dtype, len(trees.left))
        # Built now, so that trees too deep to explain are refused.
        self._explainer  # noqa: B018

    def margins(self, matrix: Array) -> Array:
        return self._scorer.margins(matrix)

    def contributions(self, matrix: Array) -> Array:
        return self._explainer.contributions(matrix)

    @cached_property
    def _scorer(self) -> TreeScorer:
        return TreeScorer(self.trees, self.inputs)

    @cached_property
    def _explainer(self) -> TreeExplainer:
        return TreeExplainer(self.trees)


@dataclass(frozen=True)
class Forest(Predictor):
    """Trees whose leaves hold fraud rates, which are averaged. Laid out like `Trees`, without missing values."""

    roots: Array
    left: Array
    feature: Array
    value: Array

    def validate(self, inputs: int) -> None:
        require_tree_layout(self.roots, self.left, self.feature, inputs)
        require_array(self.value, np.float32, len(self.left))
        if (abs(self.value[self.left == LEAF] - 0.5) > 0.5).any():
            raise ValueError("a leaf holds no share")

    def margins(self, matrix: Array) -> Array:
        return smoothed_logit(_mean_leaves(self.roots, self.left, self.feature, self.value, matrix))


@kernel
def smoothed_logit(shares: Array) -> Array:
    margins = np.empty(len(shares), np.float32)
    for row, share in enumerate(shares):
        margins[row] = math.log((share + _SMOOTHING) / (1 - share + _SMOOTHING))
    return margins


@kernel
def _mean_leaves(roots: Array, left: Array, feature: Array, value: Array, matrix: Array) -> Array:
    totals = np.zeros(matrix.shape[1])
    for root in roots[:-1]:
        for row in range(len(totals)):
            node = unsigned(root)
            while left[node] != LEAF:
                node = unsigned(left[node] + (matrix[unsigned(feature[node]), row] >= value[node]))
            totals[row] += value[node]
    return totals / (len(roots) - 1)
