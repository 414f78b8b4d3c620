"""A whole pipeline from rows to a model, its grid search, and the stack of four of them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import ParameterGrid
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from fraudstream_retrainer.training.baselines.catalogue import METHODS, STACK, STACK_MEMBERS
from fraudstream_retrainer.training.baselines.estimator import FittedEstimator, Settings
from fraudstream_retrainer.training.baselines.preparation import (
    fit_preprocessor,
    fold_masks,
    rebalance,
    sample_mask,
    select_by_rfecv,
)
from fraudstream_retrainer.training.choices import Imbalance
from fraudstream_retrainer.training.dataset import LabelledMatrix
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.composites import Preprocessed, Stack
from fraudstream_scorer.inference.dense import Linear

_STACK_FOLDS = 3
# The inputs that pass through are many and the frauds few, so they are shrunk harder than the members' margins.
_PASSTHROUGH_SCALE = 0.05


@dataclass(frozen=True)
class Pipeline:
    """`settings` has those of each single model in it, by name."""

    model: str
    imbalance: Imbalance
    rfecv: bool
    settings: dict[str, Settings]

    @classmethod
    def usual(cls, model: str, imbalance: Imbalance = "none", rfecv: bool = False) -> "Pipeline":
        names = STACK_MEMBERS if model == STACK else (model,)
        return cls(model, imbalance, rfecv, {name: METHODS[name].settings for name in names})

    def tuned(self, rows: LabelledMatrix) -> "Pipeline":
        return replace(self, settings={name: self._best_settings(name, rows) for name in self.settings})

    def fit(self, rows: LabelledMatrix, share: float = 1.0) -> FittedEstimator:
        """Rows that are a `share` of the whole are sampled as the whole will be, which keeps their odds of fraud."""
        return self._fit_stack(rows, share) if self.model == STACK else self._fit_single(self.model, rows, share)

    def _fit_single(
        self, name: str, rows: LabelledMatrix, share: float, settings: Settings | None = None
    ) -> FittedEstimator:
        method = METHODS[name]
        rows = rows[sample_mask(rows.is_fraud, *method.sample_sizes(rows.is_fraud, share))]
        # One thread a fit gives the same model on any number of cores. OpenMP's limit holds for one thread only.
        with threadpool_limits(1, "openmp"):
            columns = fit_preprocessor(rows)
            columns = select_by_rfecv(columns, rows) if self.rfecv else columns
            inner = method.learn(rebalance(columns, rows, self.imbalance), **settings or self.settings[name])
        return FittedEstimator(
            Preprocessed(columns, inner.part), lambda matrix: inner.library_margins(columns.transform(matrix))
        )

    def _held_out_margins(
        self, name: str, rows: LabelledMatrix, held: Array, share: float, settings: Settings
    ) -> Array:
        learnt = self._fit_single(name, rows[~held], share * (1 - held.mean()), settings)
        return learnt.part.margins(rows[held].matrix)

    def _best_settings(self, name: str, rows: LabelledMatrix) -> Settings:
        """By the mean F1 of the folds, each at its best threshold."""
        grid, held_out = list(ParameterGrid(METHODS[name].grid)), fold_masks(rows.is_fraud)

        def f1(settings: Settings, held: Array) -> float:
            margins = self._held_out_margins(name, rows, held, 1.0, settings)
            return best_f1(rows.is_fraud[held], margins, rows.weight[held])[0]

        results = _side_by_side(f1, ((settings, held) for settings in grid for held in held_out))
        return grid[np.reshape(results, (len(grid), -1)).mean(axis=1).argmax()]

    def _fit_stack(self, rows: LabelledMatrix, share: float) -> FittedEstimator:
        """A logistic regression on the members' margins for rows that they were not fitted on, and on the inputs."""
        unseen = np.empty((len(self.settings), len(rows)))

        def fill(place: int, name: str, held: Array) -> None:
            unseen[place, held] = self._held_out_margins(name, rows, held, share, self.settings[name])

        held_out = fold_masks(rows.is_fraud, _STACK_FOLDS)
        _side_by_side(fill, ((*member, held) for member in enumerate(self.settings) for held in held_out))
        members: list[FittedEstimator] = _side_by_side(
            self._fit_single, ((name, rows, share) for name in self.settings)
        )
        columns = fit_preprocessor(rows)

        def blended(margins: Any, matrix: Array) -> Array:
            return np.vstack([margins, columns.transform(matrix) * _PASSTHROUGH_SCALE], dtype=np.float64).T

        blend = LogisticRegression(solver="newton-cholesky").fit(blended(unseen, rows.matrix), rows.is_fraud)
        of_members, of_inputs = np.split(blend.coef_[0].astype(np.float32), [len(members)])
        passthrough = Preprocessed(columns, Linear(of_inputs, 0.0))
        weights = Linear(np.append(of_members, np.float32(_PASSTHROUGH_SCALE)), float(blend.intercept_[0]))
        return FittedEstimator(
            Stack([*(member.part for member in members), passthrough], weights),
            lambda matrix: blend.decision_function(blended([each.library_margins(matrix) for each in members], matrix)),
        )


def best_f1(is_fraud: Array, scores: Array, weight: Array) -> tuple[float, float]:
    """The highest F1 of any threshold, and that threshold."""
    precision, recall, thresholds = precision_recall_curve(is_fraud, scores, sample_weight=weight)
    f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12))[:-1]
    return float(f1.max()), float(thresholds[f1.argmax()])


def _side_by_side(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    return Parallel(n_jobs=-1, prefer="threads")(delayed(function)(*arguments) for arguments in calls)
