"""The search in MARS's forward pass: what each possible pair of hinges would take off the squared error.

The model so far is held as an orthonormal basis. A candidate's gain follows from its inner products with that basis
and with the target. One pass over the rows gives those for every knot, and a later step adds only the new vectors'.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

# A column with less than this share of its squared length outside the basis adds nothing to it.
DEPENDENT = 1e-8


class Candidate(NamedTuple):
    gain: float
    variable: int
    knot: float


@dataclass
class Parent:
    """A term that hinges may multiply. Its inner products, by variable and knot, are of what lies outside the basis.

    The first knot is the variable's minimum, so its hinge is the straight line. A mirrored pair of hinges spans the
    same space as that line and one hinge.
    """

    values: Array
    allowed: Array
    floor: Array
    squared: Array
    with_line: Array
    with_target: Array
    vectors_seen: int = 0


class HingeSearch:
    def __init__(self, rows: Array, target: Array, candidate_knots: int) -> None:
        self._target = target
        self._basis = np.empty((0, len(rows)))
        shares = np.arange(candidate_knots) / candidate_knots
        self._knots = np.array([np.quantile(x, shares, method="inverted_cdf") for x in rows.T])
        bins = [np.searchsorted(knots, x, "right") - 1 for knots, x in zip(self._knots, rows.T, strict=True)]
        self._bins = np.array(bins, np.int32)
        # Measured from its own bin's knot, a value loses no digits to a large offset.
        self._past_knot = np.ascontiguousarray(rows.T - np.take_along_axis(self._knots, self._bins, axis=1))
        # Friedman's end span: a knot needs this many rows on each side, lest it fit a run of noise.
        self._end_span = 3 + np.log2(rows.shape[1] / 0.05)

    @property
    def squared_error(self) -> float:
        return float(np.sum(self._outside(self._target) ** 2))

    def include(self, column: Array) -> bool:
        """Adds a term to the basis, unless it lies there already."""
        # Twice, as one pass leaves rounding errors that grow with each vector.
        rest = self._outside(self._outside(column))
        if not rest @ rest > DEPENDENT * (column @ column):
            return False
        self._basis = np.vstack([self._basis, rest / np.linalg.norm(rest)])
        return True

    def parent(self, values: Array, own_variables: list[int]) -> Parent:
        squared, with_line, above = _lengths(self._bins, self._past_knot, self._knots, values)
        allowed = (above >= self._end_span) & (above[:, :1] - above >= self._end_span)
        allowed[:, 0] = True
        allowed[own_variables] = False
        with_target = self._products(values, self._target[None])[:, :, 0]
        return Parent(values, allowed, DEPENDENT * squared, squared, with_line, with_target)

    def best_knot(self, parent: Parent) -> Candidate:
        self._catch_up(parent)
        line_is_new = parent.squared[:, :1] > parent.floor[:, :1]
        line_squared = np.where(line_is_new, parent.squared[:, :1], np.inf)
        along_line = parent.with_line / line_squared
        squared = parent.squared - along_line * parent.with_line
        with_target = parent.with_target - along_line * parent.with_target[:, :1]
        gains = with_target**2 / np.where(squared > parent.floor, squared, np.inf)
        gains = np.where(parent.allowed, gains + parent.with_target[:, :1] ** 2 / line_squared, 0)
        variable, knot = np.unravel_index(np.argmax(gains), gains.shape)
        return Candidate(float(gains[variable, knot]), int(variable), float(self._knots[variable, knot]))

    def _catch_up(self, parent: Parent) -> None:
        vectors = self._basis[parent.vectors_seen :]
        products = self._products(parent.values, vectors)
        parent.squared = parent.squared - np.sum(products**2, axis=2)
        parent.with_line = parent.with_line - np.sum(products * products[:, :1], axis=2)
        parent.with_target = parent.with_target - products @ (vectors @ self._target)
        parent.vectors_seen = len(self._basis)

    def _products(self, values: Array, vectors: Array) -> Array:
        rows = np.flatnonzero(values)
        scaled = np.ascontiguousarray((vectors[:, rows] * values[rows]).T)
        return _hinge_products(self._bins, self._past_knot, self._knots, rows, scaled)

    def _outside(self, column: Array) -> Array:
        return column - (self._basis @ column) @ self._basis


@kernel
def _hinge_products(bins: Array, past_knot: Array, knots: Array, rows: Array, vectors: Array) -> Array:
    """Returns for each variable, knot and vector the sum over the rows of the hinge times the vector."""
    products = np.zeros((*knots.shape, vectors.shape[1]))
    for variable in range(len(knots)):
        sums, moments = np.zeros(products.shape[1:]), products[variable]
        for position, row in enumerate(rows):
            knot, past = bins[variable, row], past_knot[variable, row]
            for vector in range(vectors.shape[1]):
                sums[knot, vector] += vectors[position, vector]
                moments[knot, vector] += vectors[position, vector] * past
        for knot in range(knots.shape[1] - 2, -1, -1):
            gap = knots[variable, knot + 1] - knots[variable, knot]
            for vector in range(vectors.shape[1]):
                moments[knot, vector] += moments[knot + 1, vector] + gap * sums[knot + 1, vector]
                sums[knot, vector] += sums[knot + 1, vector]
    return products


@kernel
def _lengths(bins: Array, past_knot: Array, knots: Array, values: Array) -> tuple[Array, Array, Array]:
    """Returns for each hinge times `values` its squared length, its product with the line, and its number of rows."""
    squared, with_line, above = np.zeros(knots.shape), np.zeros(knots.shape), np.zeros(knots.shape)
    for variable in range(len(knots)):
        sums, moments, squares = np.zeros(knots.shape[1]), np.zeros(knots.shape[1]), squared[variable]
        for row in np.flatnonzero(values):
            knot, past, weight = bins[variable, row], past_knot[variable, row], values[row] ** 2
            above[variable, knot] += 1
            sums[knot] += weight
            moments[knot] += weight * past
            squares[knot] += weight * past * past
        for knot in range(knots.shape[1] - 2, -1, -1):
            gap = knots[variable, knot + 1] - knots[variable, knot]
            squares[knot] += squares[knot + 1] + gap * (2 * moments[knot + 1] + gap * sums[knot + 1])
            moments[knot] += moments[knot + 1] + gap * sums[knot + 1]
            sums[knot] += sums[knot + 1]
            above[variable, knot] += above[variable, knot + 1]
        with_line[variable] = squares + (knots[variable] - knots[variable, 0]) * moments
    return squared, with_line, above
