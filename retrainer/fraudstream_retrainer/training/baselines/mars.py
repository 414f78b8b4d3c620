"""Multivariate adaptive regression splines (MARS; Friedman, 1991), which here serve to select variables."""

from typing import NamedTuple

import numpy as np

from fraudstream_retrainer.training.baselines.hinge_search import DEPENDENT, HingeSearch, Parent
from fraudstream_schemas.columns import Array

_MAX_TERMS, _MAX_DEGREE, _CANDIDATE_KNOTS = 41, 2, 128


class Hinge(NamedTuple):
    """`max(0, sign * (x[variable] - knot))`."""

    variable: int
    knot: float
    sign: int


# A product of hinges. The empty one is the intercept.
Term = tuple[Hinge, ...]


def mars_terms(rows: Array, target: Array, penalty: float = 3.0, min_gain: float = 1e-3) -> list[Term]:
    """Returns the terms of the MARS model for these finite rows.

    Growth ends when a step would add less than `min_gain` to R². Pruning goes by generalised cross-validation (GCV),
    which charges `penalty` parameters for each knot.
    """
    rows, target = rows.astype(np.float64), target.astype(np.float64)
    grown = _forward_pass(rows, target, min_gain)
    return [grown[column] for column in _backward_pass(design_matrix(grown, rows), target, penalty)]


def design_matrix(terms: list[Term], rows: Array) -> Array:
    design = np.ones((len(terms), len(rows)))
    for values, term in zip(design, terms, strict=True):
        for variable, knot, sign in term:
            values *= np.maximum(0, sign * (rows[:, variable] - knot))
    return design.T


def _forward_pass(rows: Array, target: Array, min_gain: float) -> list[Term]:
    """Repeatedly adds the mirrored pair of hinges, times an earlier term, that most lowers the squared error."""
    search = HingeSearch(rows, target, _CANDIDATE_KNOTS)
    terms: list[Term] = []
    parents: dict[Term, Parent] = {}

    def add(term: Term) -> None:
        values = design_matrix([term], rows)[:, 0]
        if len(terms) < _MAX_TERMS and search.include(values):
            terms.append(term)
            if len(term) < _MAX_DEGREE:
                parents[term] = search.parent(values, [hinge.variable for hinge in term])

    add(())
    least_gain = max(min_gain * search.squared_error, DEPENDENT**2 * float(target @ target))
    while parents and len(terms) < _MAX_TERMS:
        candidates = {term: search.best_knot(parent) for term, parent in parents.items()}
        term = max(candidates, key=lambda each: candidates[each].gain)
        gain, variable, knot = candidates[term]
        count = len(terms)
        for sign in (1, -1) if gain > least_gain else ():
            add((*term, Hinge(variable, knot, sign)))
        if len(terms) == count:
            break
    return terms


def _backward_pass(design: Array, target: Array, penalty: float) -> list[int]:
    """Drops the least useful term until none is left, and returns the columns on the way with the lowest GCV."""
    # The triangular factor gives the same least squares as the rows do, at a cost that ignores their number.
    factor = np.asarray(np.linalg.qr(np.column_stack([design / np.linalg.norm(design, axis=0), target]), mode="r"))

    def squared_error(columns: list[int]) -> float:
        coefficients = np.linalg.lstsq(factor[:, columns], factor[:, -1])[0]
        return float(np.sum((factor[:, columns] @ coefficients - factor[:, -1]) ** 2))

    def gcv(columns: list[int]) -> float:
        parameters = len(columns) + penalty * (len(columns) - 1) / 2
        # Errors at the level of rounding count alike, so that an exact fit is pruned too.
        error = max(squared_error(columns), DEPENDENT**2 * float(target @ target))
        return error / (1 - parameters / len(target)) ** 2 if parameters < len(target) else np.inf

    path = [list(range(design.shape[1]))]
    while len(columns := path[-1]) > 1:
        smaller = ([column for column in columns if column != dropped] for dropped in columns[1:])
        path.append(min(smaller, key=squared_error))
    return min(reversed(path), key=gcv)
