"""Exact SHAP values from tables, equal to XGBoost's `pred_contribs`.

What a leaf gives to each input on its path depends only on which of those inputs' conditions a row
meets. A path has few inputs, so every such pattern is worked out once, when the model is loaded.
"""

import math

import numpy as np

from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.trees import LEAF, Trees

# A leaf's table doubles with each level.
MAX_DEPTH = 7
_BLOCK_ROWS = 512

unsigned = np.uint64


class TreeExplainer:
    def __init__(self, trees: Trees) -> None:
        if trees.depth > MAX_DEPTH:
            raise ValueError(f"its trees are {trees.depth} deep, and the limit is {MAX_DEPTH}")
        self._trees = trees
        self._bits, self._paths, self._starts, self._tables, self.base_margin = _tabulate(trees)

    def contributions(self, matrix: Array) -> Array:
        """Shaped like the matrix. With `base_margin`, each column adds up to its margin."""
        return _look_up(self._trees, self._bits, self._paths, self._starts, self._tables, matrix)


@kernel
def _tabulate(trees: Trees) -> tuple[Array, Array, Array, Array, float]:
    """For each node: its path's inputs, and the share of training data that their conditions let through."""
    nodes = len(trees.left)
    paths, widths = np.full((nodes, MAX_DEPTH + 1), LEAF, np.int32), np.zeros(nodes, np.int64)
    passing, bits = np.ones((nodes, MAX_DEPTH)), np.zeros(nodes, np.uint8)
    starts = np.zeros(nodes + 1, np.int64)
    for node in range(nodes):
        width = widths[node]
        starts[node + 1] = starts[node] + (width << width if trees.left[node] == LEAF else 0)
        if trees.left[node] != LEAF:
            place = 0
            while place < width and paths[node, place] != trees.feature[node]:
                place += 1
            bits[node] = 1 << place
            for child in (trees.left[node] + 0, trees.left[node] + 1):
                for earlier in range(width):
                    paths[child, earlier], passing[child, earlier] = paths[node, earlier], passing[node, earlier]
                paths[child, place], widths[child] = trees.feature[node], max(width, place + 1)
                passing[child, place] *= trees.cover[child] / trees.cover[node]

    tables, base_margin = np.empty(starts[-1], np.float32), trees.base_margin
    worth, factorials = np.empty(1 << MAX_DEPTH), np.ones(MAX_DEPTH + 1)
    for count in range(1, MAX_DEPTH + 1):
        factorials[count] = factorials[count - 1] * count
    for node in range(nodes):
        if trees.left[node] == LEAF:
            shares = passing[node, : widths[node]]
            base_margin += trees.value[node] * shares.prod()
            _fill(tables[starts[node] : starts[node + 1]], shares, trees.value[node], worth, factorials)
    return bits, paths, starts, tables, base_margin


@inlined
def _fill(table: Array, shares: Array, value: float, worth: Array, factorials: Array) -> None:
    """A set bit in a pattern is an input whose condition the row fails."""
    width = len(shares)
    for pattern in range(1 << width):
        for own in range(width):
            # worth[k]: over coalitions of k other inputs, the summed chance of reaching the leaf.
            worth[0], degree = 1.0, 0
            for other in range(width):
                if other != own:
                    met = 0.0 if pattern >> other & 1 else 1.0
                    degree += 1
                    worth[degree] = 0.0
                    for size in range(degree, 0, -1):
                        worth[size] = worth[size] * shares[other] + worth[size - 1] * met
                    worth[0] *= shares[other]
            total = 0.0
            for size in range(width):
                total += worth[size] * factorials[size] * factorials[width - 1 - size]
            met = 0.0 if pattern >> own & 1 else 1.0
            table[(own << width) + pattern] = value * (met - shares[own]) * total / factorials[width]


@kernel
def _look_up(trees: Trees, bits: Array, paths: Array, starts: Array, tables: Array, matrix: Array) -> Array:
    roots, lefts, features, values, missing_left = trees[:5]
    inputs, rows = matrix.shape
    result = np.zeros((inputs, rows), np.float32)
    failed = np.zeros((2 << MAX_DEPTH, _BLOCK_ROWS), np.uint8)
    for first in range(0, rows, _BLOCK_ROWS):
        lanes, offset = unsigned(min(_BLOCK_ROWS, rows - first)), unsigned(first)
        for tree in range(len(roots) - 1):
            root = roots[tree]
            for node in range(root, roots[tree + 1]):
                here = unsigned(node - root)
                if lefts[node] != LEAF:
                    left, feature = unsigned(lefts[node] - root), unsigned(features[node])
                    threshold, bit, missing_right = values[node], bits[node], not missing_left[node]
                    for lane in range(lanes):
                        value = matrix[feature, offset + lane]
                        right = (value >= threshold) | (missing_right & math.isnan(value))
                        failed[left, lane] = failed[here, lane] | (bit if right else 0)
                        failed[left + unsigned(1), lane] = failed[here, lane] | (0 if right else bit)
                    continue
                width = 0
                while paths[node, width] != LEAF:
                    width += 1
                for place in range(width):
                    feature, table = unsigned(paths[node, place]), unsigned(starts[node] + (place << width))
                    for lane in range(lanes):
                        result[feature, offset + lane] += tables[table + unsigned(failed[here, lane])]
    return result
