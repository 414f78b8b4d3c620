"""Linear models, neural networks and support vector machines."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.predictor import Predictor, require_array


@dataclass(frozen=True)
class Linear(Predictor):
    weights: Array
    intercept: float
    exact = True

    def validate(self, inputs: int) -> None:
        require_array(self.weights, np.float32, inputs)

    def margins(self, matrix: Array) -> Array:
        return _weighted_sums(matrix, self.weights, self.intercept)

    def contributions(self, matrix: Array) -> Array:
        return matrix * self.weights[:, None]


@dataclass(frozen=True)
class Network(Predictor):
    """Dense layers with ReLU between them. A layer's weights have a row for each of its inputs."""

    weights: list[Array]
    biases: list[Array]

    def validate(self, inputs: int) -> None:
        widths = [inputs, *(bias.size for bias in self.biases[:-1]), 1]
        for weights, bias, (before, after) in zip(self.weights, self.biases, pairwise(widths), strict=True):
            require_array(weights, np.float32, before, after)
            require_array(bias, np.float32, after)

    def margins(self, matrix: Array) -> Array:
        rows = np.ascontiguousarray(matrix.T)
        for depth, (weights, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            rows = _layer(np.maximum(rows, 0, out=rows) if depth else rows, weights, bias)
        return rows.reshape(-1)


@dataclass(frozen=True)
class SupportVectors(Predictor):
    """An SVM with a Gaussian kernel, on principal components if it has them. Each vector is a column."""

    vectors: Array
    weights: Array
    intercept: float
    gamma: float
    components: Array | None = None
    offsets: Array | None = None

    def validate(self, inputs: int) -> None:
        if self.components is not None:
            if self.offsets is None:
                raise ValueError("its components have no offsets")
            require_array(self.components, np.float32, inputs, self.offsets.size)
            require_array(self.offsets, np.float32, inputs := self.offsets.size)
        require_array(self.weights, np.float64, None)
        require_array(self.vectors, np.float32, inputs, len(self.weights))

    def margins(self, matrix: Array) -> Array:
        rows = np.ascontiguousarray(matrix.T)
        if self.components is not None and self.offsets is not None:
            rows = _layer(rows, self.components, self.offsets)
        return _gaussian_sums(rows, self.vectors, self.weights, self.intercept, self.gamma)


@kernel
def _weighted_sums(matrix: Array, weights: Array, intercept: float) -> Array:
    sums = np.full(matrix.shape[1], intercept)
    for feature, weight in enumerate(weights):
        for row in range(len(sums)):
            sums[row] += np.float64(weight) * matrix[feature, row]
    return sums.astype(np.float32)


@kernel
def _layer(rows: Array, weights: Array, bias: Array) -> Array:
    """Returns `rows @ weights + bias`. BLAS is avoided, as its order of addition depends on the number of rows."""
    outputs = np.empty((len(rows), len(bias)), np.float32)
    for row in range(len(rows)):
        for output in range(len(bias)):
            outputs[row, output] = bias[output]
        for feature in range(len(weights)):
            value = rows[row, feature]
            if value != 0:
                for output in range(len(bias)):
                    outputs[row, output] += value * weights[feature, output]
    return outputs


@kernel
def _gaussian_sums(rows: Array, vectors: Array, weights: Array, intercept: float, gamma: float) -> Array:
    margins, squared = np.empty(len(rows), np.float32), np.empty(len(weights), np.float32)
    for row in range(len(rows)):
        squared[:] = 0
        for feature in range(len(vectors)):
            value = rows[row, feature]
            for vector in range(len(squared)):
                difference = vectors[feature, vector] - value
                squared[vector] += difference * difference
        total = intercept
        for vector in range(len(squared)):
            total += weights[vector] * math.exp(-gamma * squared[vector])
        margins[row] = total
    return margins
