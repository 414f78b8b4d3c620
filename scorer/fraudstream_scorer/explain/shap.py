"""Exact SHAP values from tables, equal to XGBoost's `pred_contribs`.

What a leaf gives to each input on its path depends only on which of those inputs' conditions a row
meets. A path has few inputs, so every such pattern is worked out once, when the model is loaded.
"""

import math

import numpy as np

from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.trees import LEAF, Trees, unsigned

# A leaf's table doubles with each level.
MAX_DEPTH = 7
_BLOCK_ROWS = 512


class TreeExplainer:
    def __init__(self, trees: Trees) -> None:
        if trees.depth > MAX_DEPTH:
            raise ValueError(f"its trees are {trees.depth} deep, and the limit is {MAX_DEPTH}")
        self._trees = trees
        self._bits, self._paths, self._starts, self._tables = _tabulate(trees)

    def contributions(self, matrix: Array) -> Array:
        """Returns the SHAP values, shaped like the matrix."""
        return _look_up(self._trees, self._bits, self._paths, self._starts, self._tables, matrix)


@kernel
def _tabulate(trees: Trees) -> tuple[Array, Array, Array, Array]:
    """Returns each split's bit in a pattern, the inputs on each node's path, the tables' offsets, and the tables."""
    nodes = len(trees.left)
    # For each node: the distinct inputs on its path, and the share of training rows that pass their conditions.
    paths, widths = np.full((nodes, MAX_DEPTH + 1), LEAF, np.int32), np.zeros(nodes, np.int64)
    passing, bits = np.ones((nodes, MAX_DEPTH)), np.zeros(nodes, np.uint8)
    starts = np.zeros(nodes + 1, np.int64)
    for node in range(nodes):
        width = widths[node]
        starts[node + 1] = starts[node] + (width << width if trees.left[node] == LEAF else 0)
        if trees.left[node] != LEAF:
            position = 0
            while position < width and paths[node, position] != trees.feature[node]:
                position += 1
            bits[node] = 1 << position
            for child in (trees.left[node] + 0, trees.left[node] + 1):
                for earlier in range(width):
                    paths[child, earlier], passing[child, earlier] = paths[node, earlier], passing[node, earlier]
                paths[child, position], widths[child] = trees.feature[node], max(width, position + 1)
                passing[child, position] *= trees.cover[child] / trees.cover[node]

    tables = np.empty(starts[-1], np.float32)
    reach, factorials = np.empty(1 << MAX_DEPTH), np.ones(MAX_DEPTH + 1)
    for count in range(1, MAX_DEPTH + 1):
        factorials[count] = factorials[count - 1] * count
    for node in range(nodes):
        if trees.left[node] == LEAF:
            shares = passing[node, : widths[node]]
            _fill_table(tables[starts[node] : starts[node + 1]], shares, trees.value[node], reach, factorials)
    return bits, paths, starts, tables


@inlined
def _fill_table(table: Array, shares: Array, value: float, reach: Array, factorials: Array) -> None:
    """Fills one leaf's SHAP values for every pattern. A set bit marks an input whose condition the row fails."""
    width = len(shares)
    for pattern in range(1 << width):
        for own in range(width):
            # reach[k]: over coalitions of k other inputs, the summed chance of reaching the leaf.
            reach[0], degree = 1.0, 0
            for other in range(width):
                if other != own:
                    met = 0.0 if pattern >> other & 1 else 1.0
                    degree += 1
                    reach[degree] = 0.0
                    for size in range(degree, 0, -1):
                        reach[size] = reach[size] * shares[other] + reach[size - 1] * met
                    reach[0] *= shares[other]
            total = 0.0
            for size in range(width):
                total += reach[size] * factorials[size] * factorials[width - 1 - size]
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
                for position in range(width):
                    feature, table = unsigned(paths[node, position]), unsigned(starts[node] + (position << width))
                    for lane in range(lanes):
                        result[feature, offset + lane] += tables[table + unsigned(failed[here, lane])]
    return result
