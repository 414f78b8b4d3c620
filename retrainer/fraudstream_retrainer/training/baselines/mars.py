"""Multivariate adaptive regression splines (Friedman, 1991): a sum of products of hinges, grown and then pruned."""

from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from fraudstream_retrainer.training.baselines.hinge_search import DEPENDENT, HingeSearch, Parent
from fraudstream_schemas.columns import Array


class Hinge(NamedTuple):
    """`max(0, sign * (x[variable] - knot))`."""

    variable: int
    knot: float
    sign: int


# A product of hinges. The empty one is the intercept.
Term = tuple[Hinge, ...]


class Mars(SelectorMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A regressor, and in a pipeline a selector: `transform` keeps the columns that the model uses.

    Fitting sets `terms_` and their `coef_`, the `variables_` in use, their `knots_`, and the model's `gcv_`.
    Weights are relative, and a row of weight 0 is left out. Values must be finite.
    """

    def __init__(
        self,
        max_terms: int = 41,
        max_degree: int = 2,
        penalty: float = 3.0,
        min_gain: float = 1e-3,
        candidate_knots: int = 128,
    ) -> None:
        self.max_terms = max_terms
        self.max_degree = max_degree
        # What GCV charges for each knot, in parameters.
        self.penalty = penalty
        # Growth ends when a step would add less than this to R².
        self.min_gain = min_gain
        self.candidate_knots = candidate_knots

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows, target = validate_data(self, X, y, dtype=np.float64, y_numeric=True)
        weights = np.ones(len(rows)) if sample_weight is None else np.asarray(sample_weight, np.float64)
        if weights.shape != target.shape or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise ValueError("sample_weight needs one finite weight for each row, none negative and not all zero")
        used = weights > 0
        rows, weights = rows[used], weights[used] / weights.sum()
        weighted_target = target[used] * np.sqrt(weights)

        grown = self._forward(rows, weighted_target, weights)
        design = _design(grown, rows) * np.sqrt(weights)[:, None]
        kept, self.coef_, self.gcv_ = self._backward(design, weighted_target)
        self.terms_ = [grown[column] for column in kept]
        hinges = {hinge for term in self.terms_ for hinge in term}
        self.variables_ = sorted({hinge.variable for hinge in hinges})
        self.knots_ = {
            variable: sorted({hinge.knot for hinge in hinges if hinge.variable == variable})
            for variable in self.variables_
        }
        return self

    def predict(self, X: Any) -> Array:
        check_is_fitted(self)
        return _design(self.terms_, validate_data(self, X, dtype=np.float64, reset=False)) @ self.coef_

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.variables_)

    def _forward(self, rows: Array, target: Array, weights: Array) -> list[Term]:
        """Adds the mirrored pair of hinges, times an earlier term, that most lowers the squared error."""
        search = HingeSearch(rows, target, weights, self.candidate_knots)
        terms: list[Term] = []
        parents: dict[Term, Parent] = {}

        def add(term: Term) -> None:
            values = _design([term], rows)[:, 0]
            if len(terms) < self.max_terms and search.include(values):
                terms.append(term)
                if len(term) < self.max_degree:
                    parents[term] = search.parent(values, [hinge.variable for hinge in term])

        add(())
        least_gain = max(self.min_gain * search.squared_error, DEPENDENT**2 * float(target @ target))
        while parents and len(terms) < self.max_terms:
            offers = {term: search.best_knot(parent) for term, parent in parents.items()}
            term = max(offers, key=lambda each: offers[each].gain)
            gain, variable, knot = offers[term]
            count = len(terms)
            for sign in (1, -1) if gain > least_gain else ():
                add((*term, Hinge(variable, knot, sign)))
            if len(terms) == count:
                break
        return terms

    def _backward(self, design: Array, target: Array) -> tuple[list[int], Array, float]:
        """Drops the least useful term until none is left, and returns the model on the way with the lowest GCV."""
        # The triangular factor gives the same least squares as the rows do, at a cost that ignores their number.
        norms = np.linalg.norm(design, axis=0)
        factor = np.asarray(np.linalg.qr(np.column_stack([design / norms, target]), mode="r"))

        def solved(columns: list[int]) -> tuple[Array, float]:
            coefficients = np.linalg.lstsq(factor[:, columns], factor[:, -1])[0]
            return coefficients / norms[columns], float(
                np.sum((factor[:, columns] @ coefficients - factor[:, -1]) ** 2)
            )

        def gcv(columns: list[int]) -> float:
            parameters = len(columns) + self.penalty * (len(columns) - 1) / 2
            # Errors at the level of rounding count alike, so that an exact fit is pruned too.
            error = max(solved(columns)[1], DEPENDENT**2 * float(target @ target))
            return error / (1 - parameters / len(target)) ** 2 if parameters < len(target) else np.inf

        path = [list(range(design.shape[1]))]
        while len(columns := path[-1]) > 1:
            smaller = ([column for column in columns if column != dropped] for dropped in columns[1:])
            path.append(min(smaller, key=lambda each: solved(each)[1]))
        best = min(reversed(path), key=gcv)
        return best, solved(best)[0], gcv(best)


def _design(terms: list[Term], rows: Array) -> Array:
    design = np.ones((len(terms), len(rows)))
    for values, term in zip(design, terms, strict=True):
        for variable, knot, sign in term:
            values *= np.maximum(0, sign * (rows[:, variable] - knot))
    return design.T
