"""XGBoost's trees as flat arrays, and kernels that score them faster than XGBoost does.

Both kernels add the trees in order in float32, as XGBoost does, so the batch size never changes a score.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

LEAF = -1
_MISSING_BIN = 255
_BLOCK_ROWS = 1024
# Below this many rows, walking each tree beats visiting every node.
_FEW_ROWS = 48

unsigned = np.uint64


class Trees(NamedTuple):
    """Trees as node arrays. Tree `t` has nodes `roots[t]` to `roots[t + 1]`; a right child follows the left one."""

    roots: Array
    left: Array
    feature: Array
    # A split's threshold, or a leaf's value.
    value: Array
    missing_left: Array
    cover: Array
    base_margin: float

    @property
    def depth(self) -> int:
        depth, level = 0, self.roots[:-1]
        while len(level := self.left[level][self.left[level] != LEAF]):
            depth, level = depth + 1, np.concatenate([level, level + 1])
        return depth

    def rescaled(self, slope: float, intercept: float) -> "Trees":
        value = np.where(self.left == LEAF, self.value * np.float32(slope), self.value)
        return self._replace(value=value, base_margin=self.base_margin * slope + intercept)

    @classmethod
    def parse(cls, learner: dict[str, Any]) -> "Trees":
        """Reads the `learner` object of XGBoost's JSON format."""
        trees = learner["gradient_booster"]["model"]["trees"]
        if learner["objective"]["name"] != "binary:logistic" or any(any(t["split_type"]) for t in trees):
            raise ValueError("only binary:logistic trees with numeric splits are supported")

        def nodes(field: str, dtype: type) -> Array:
            return np.concatenate([np.array(tree[field], dtype) for tree in trees])

        sizes = [len(tree["left_children"]) for tree in trees]
        roots = np.cumsum([0, *sizes]).astype(np.int32)
        left, feature = nodes("left_children", np.int32), nodes("split_indices", np.int32)
        splits = left != LEAF
        if (nodes("right_children", np.int32) != left + 1)[splits].any():
            raise ValueError("its trees are not laid out as XGBoost grows them")
        left = np.where(splits, left + np.repeat(roots[:-1], sizes), LEAF).astype(np.int32)
        base_score = np.float32(learner["learner_model_param"]["base_score"].strip("[]"))
        value, missing_left = nodes("split_conditions", np.float32), nodes("default_left", np.uint8)
        base_margin = float(-np.log(np.float32(1) / base_score - np.float32(1)))
        return cls(roots, left, feature, value, missing_left, nodes("sum_hessian", np.float64), base_margin)


def require_tree_layout(roots: Array, left: Array, feature: Array, inputs: int) -> None:
    """Raises ValueError unless each node but a root has one earlier parent, so that traversal stays in bounds."""
    if not (
        all(array.dtype == np.int32 and array.ndim == 1 for array in (roots, left, feature))
        and len(roots) > 1
        and (roots[0], roots[-1]) == (0, len(left))
        and len(feature) == len(left)
        and (roots[:-1] < roots[1:]).all()
    ):
        raise ValueError("the arrays of its trees do not fit together")
    splits = np.flatnonzero(left != LEAF)
    children, ends = left[splits].astype(np.int64), np.repeat(roots[1:], np.diff(roots))[splits]
    in_range = (children > splits) & (children + 1 < ends) & (feature[splits] >= 0) & (feature[splits] < inputs)
    reached = np.sort(np.concatenate([roots[:-1], children, children + 1]))
    if not (in_range.all() and np.array_equal(reached, np.arange(len(left)))):
        raise ValueError("its trees are not laid out as trees")


class TreeScorer:
    def __init__(self, trees: Trees, inputs: int) -> None:
        self._trees, self._depth = trees, trees.depth
        splits = trees.left != LEAF
        cuts = [np.unique(trees.value[splits & (trees.feature == feature)]) for feature in range(inputs)]
        self._fits_bytes = max(map(len, cuts)) < _MISSING_BIN and np.diff(trees.roots).max() <= 256
        self._cuts, self._cut_starts = np.concatenate(cuts), np.cumsum([0, *map(len, cuts)])
        self._last_left_bin = np.zeros(len(splits), np.uint8)
        for feature, values in enumerate(cuts if self._fits_bytes else ()):
            nodes = splits & (trees.feature == feature)
            self._last_left_bin[nodes] = np.searchsorted(values, trees.value[nodes])

        # For `_margins_by_row`: each node's left child, input, threshold and value. A leaf leads to itself, as its
        # threshold is NaN. Inputs from `inputs` up are copies whose missing values go right.
        self._steps = np.empty((len(splits), 4), np.uint32)
        self._steps[:, 0] = np.where(splits, trees.left, np.arange(len(splits)))
        self._steps[:, 1] = np.where(splits, trees.feature + inputs * (trees.missing_left == 0), 0)
        self._steps[:, 2] = np.where(splits, trees.value, np.float32("nan")).view(np.uint32)
        self._steps[:, 3] = trees.value.view(np.uint32)

    def margins(self, matrix: Array) -> Array:
        trees = self._trees
        if matrix.shape[1] < _FEW_ROWS or not self._fits_bytes:
            return _margins_by_row(self._steps, trees.roots, self._depth, trees.base_margin, matrix)
        return _margins_by_block(trees, self._cuts, self._cut_starts, self._last_left_bin, matrix)


@kernel
def _margins_by_row(steps: Array, roots: Array, depth: int, base_margin: float, matrix: Array) -> Array:
    """Scores a row at a time, taking all trees down one level together so that their memory reads overlap."""
    inputs, rows = matrix.shape
    flat = steps.reshape(-1)
    floats = flat.view(np.float32)
    margins, current = np.empty(rows, np.float32), np.empty(len(roots) - 1, np.uint32)
    values = np.empty(2 * inputs, np.float32)
    for row in range(rows):
        for feature in range(inputs):
            value = matrix[feature, row]
            values[feature] = -np.inf if math.isnan(value) else value
            values[inputs + feature] = np.inf if math.isnan(value) else value
        for tree in range(len(current)):
            current[tree] = roots[tree]
        for _ in range(depth):
            for tree in range(len(current)):
                node = unsigned(4) * current[tree]
                current[tree] = flat[node] + (values[flat[node + unsigned(1)]] >= floats[node + unsigned(2)])
        margin = np.float32(base_margin)
        for node in current:
            margin += floats[unsigned(4) * node + unsigned(3)]
        margins[row] = margin
    return margins


@kernel
def _margins_by_block(trees: Trees, cuts: Array, cut_starts: Array, last_left_bin: Array, matrix: Array) -> Array:
    """Bins the inputs into bytes, then moves a whole block of rows through each node at once."""
    roots, lefts, features, values, missing_left = trees[:5]
    inputs, rows = matrix.shape
    margins = np.full(rows, trees.base_margin, np.float32)
    bins, current = np.zeros((inputs, _BLOCK_ROWS), np.uint8), np.empty(_BLOCK_ROWS, np.uint8)
    counts = np.empty(_BLOCK_ROWS, np.int32)
    for first in range(0, rows, _BLOCK_ROWS):
        block = margins[first : first + _BLOCK_ROWS]
        padded = unsigned(min(_BLOCK_ROWS, (len(block) + 127) // 128 * 128))
        for feature in range(inputs):
            column = matrix[feature, first : first + _BLOCK_ROWS]
            counts[:] = 0
            for cut in cuts[cut_starts[feature] : cut_starts[feature + 1]]:
                for row in range(len(column)):
                    counts[row] += column[row] >= cut
            for row in range(len(column)):
                bins[feature, row] = _MISSING_BIN if math.isnan(column[row]) else counts[row]

        for tree in range(len(roots) - 1):
            root = roots[tree]
            current[:] = 0
            for node in range(root, roots[tree + 1]):
                if lefts[node] == LEAF:
                    continue
                # Adding one wraps the missing bin round to zero, which sends it left.
                shift = missing_left[node]
                limit, split_feature = np.uint8(last_left_bin[node] + shift), unsigned(features[node])
                here, left = np.uint8(node - root), np.uint8(lefts[node] - root)
                for lane in range(padded):
                    child = np.uint8(left + (np.uint8(bins[split_feature, lane] + shift) > limit))
                    current[lane] = max(current[lane], np.uint8(child * (current[lane] == here)))
            leaves = values[root:]
            for row in range(len(block)):
                block[row] += leaves[current[row]]
    return margins


@kernel
def probabilities(margins: Array, slope: float, intercept: float) -> Array:
    scores = np.empty(len(margins))
    for row, margin in enumerate(margins):
        scores[row] = 1 / (1 + math.exp(-(slope * margin + intercept)))
    return scores
