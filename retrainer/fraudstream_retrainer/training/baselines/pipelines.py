"""Fits a baseline end to end: preprocessing, grid search, the estimator or a stack of them, and calibration."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve
from sklearn.model_selection import ParameterGrid
from sklearn.utils.parallel import Parallel, delayed
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from fraudstream_retrainer.training.baselines import preparation
from fraudstream_retrainer.training.baselines.catalogue import METHODS, STACK, STACK_MEMBERS, Settings
from fraudstream_retrainer.training.choices import CASE_BASED, Imbalance, ModelChoice
from fraudstream_retrainer.training.dataset import CannotTrain, Dataset
from fraudstream_retrainer.training.fitted import FittedEstimator, FittedModel, platt_scaling
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.inference.composites import Preprocessed, Stack
from fraudstream_scorer.inference.dense import Linear
from fraudstream_scorer.inference.serialization import serialize
from fraudstream_scorer.model.bundle import Calibration

# The least calibration slope, for a standard deviation of the margins. It keeps a useless model's scores in order.
_LEAST_SLOPE = 0.01
_STACK_FOLDS = 3
# The inputs that pass through are many and the frauds few, so they are shrunk harder than the members' margins.
_PASSTHROUGH_SCALE = 0.05


@dataclass(frozen=True)
class Pipeline:
    """Everything that defines a baseline's training. `settings` holds those of each estimator in it, by name."""

    model: str
    imbalance: Imbalance
    rfecv: bool
    settings: dict[str, Settings]

    @classmethod
    def with_defaults(cls, model: str, imbalance: Imbalance = "none", rfecv: bool = False) -> "Pipeline":
        names = STACK_MEMBERS if model == STACK else (model,)
        return cls(model, imbalance, rfecv, {name: METHODS[name].settings for name in names})

    def tuned(self, rows: Dataset) -> "Pipeline":
        return replace(self, settings={name: self._best_settings(name, rows) for name in self.settings})

    def fit(self, rows: Dataset, share: float = 1.0) -> FittedEstimator:
        """Fits on rows that are this `share` of the final training set, and scales the sample limits to match."""
        if self.model == STACK:
            return self._fit_stack(rows, share)
        return self._fit_single(self.model, rows, share, self.settings[self.model])

    def _fit_single(self, name: str, rows: Dataset, share: float, settings: Settings) -> FittedEstimator:
        method = METHODS[name]
        rows = rows[preparation.sample_mask(rows.is_fraud, *method.sample_sizes(rows.is_fraud, share))]
        # One thread a fit gives the same model on any number of cores. OpenMP's limit holds for one thread only.
        with threadpool_limits(1, "openmp"):
            columns = preparation.fit_preprocessor(rows)
            columns = preparation.select_by_rfecv(columns, rows) if self.rfecv else columns
            inner = method.fit(preparation.rebalance(columns, rows, self.imbalance), **settings)
        predictor = Preprocessed(columns, inner.predictor)
        return FittedEstimator(predictor, lambda matrix: inner.library_margins(columns.transform(matrix)))

    def _held_out_margins(self, name: str, rows: Dataset, held: Array, share: float, settings: Settings) -> Array:
        estimator = self._fit_single(name, rows[~held], share * (1 - held.mean()), settings)
        return estimator.predictor.margins(rows[held].matrix)

    def _best_settings(self, name: str, rows: Dataset) -> Settings:
        """Returns the grid point with the best mean F1 over the folds, each at its best threshold."""
        grid, held_out = list(ParameterGrid(METHODS[name].grid)), preparation.fold_masks(rows.is_fraud)

        def f1(settings: Settings, held: Array) -> float:
            margins = self._held_out_margins(name, rows, held, 1.0, settings)
            return best_f1(rows.is_fraud[held], margins, rows.weight[held])[0]

        results = _in_parallel(f1, ((settings, held) for settings in grid for held in held_out))
        return grid[np.reshape(results, (len(grid), -1)).mean(axis=1).argmax()]

    def _fit_stack(self, rows: Dataset, share: float) -> FittedEstimator:
        """Fits the members, and a logistic regression on their out-of-fold margins and on the inputs."""
        out_of_fold = np.empty((len(self.settings), len(rows)))

        def fill(index: int, name: str, held: Array) -> None:
            out_of_fold[index, held] = self._held_out_margins(name, rows, held, share, self.settings[name])

        held_out = preparation.fold_masks(rows.is_fraud, _STACK_FOLDS)
        _in_parallel(fill, ((*member, held) for member in enumerate(self.settings) for held in held_out))
        members = _in_parallel(self._fit_single, ((name, rows, share, own) for name, own in self.settings.items()))
        preprocessor = preparation.fit_preprocessor(rows)

        def blended(margins: Any, matrix: Array) -> Array:
            return np.vstack([margins, preprocessor.transform(matrix) * _PASSTHROUGH_SCALE], dtype=np.float64).T

        blend = LogisticRegression(solver="newton-cholesky").fit(blended(out_of_fold, rows.matrix), rows.is_fraud)
        of_members, of_inputs = np.split(blend.coef_[0].astype(np.float32), [len(members)])
        passthrough = Preprocessed(preprocessor, Linear(of_inputs, 0.0))
        weights = Linear(np.append(of_members, np.float32(_PASSTHROUGH_SCALE)), float(blend.intercept_[0]))
        return FittedEstimator(
            Stack([*(member.predictor for member in members), passthrough], weights),
            lambda matrix: blend.decision_function(blended([each.library_margins(matrix) for each in members], matrix)),
        )


def tune(choice: ModelChoice, train: Dataset, validation: Dataset) -> FittedModel:
    pipeline = Pipeline.with_defaults(choice.model, choice.imbalance or "none", choice.rfecv)
    with _library_guard(choice.model):
        pipeline = pipeline.tuned(train) if choice.grids else pipeline
        fitted = _fitted(pipeline, Calibration(), train, len(train) / (len(train) + len(validation)))
        margins, is_fraud, weight = fitted.margins(validation.matrix), validation.is_fraud, validation.weight
        calibration = platt_scaling(margins, is_fraud, weight)
    if calibration.slope < (least := _LEAST_SLOPE / max(float(margins.std()), 1)):
        odds = weight[is_fraud].sum() / weight[~is_fraud].sum()
        calibration = Calibration(least, float(np.log(odds) - least * margins.mean()))
    return replace(fitted, calibration=calibration)


def refit(params: dict[str, Any], calibration: Calibration, rows: Dataset) -> FittedModel:
    with _library_guard(params["model"]):
        return _fitted(msgspec.convert(params, Pipeline), calibration, rows, 1.0)


def _fitted(pipeline: Pipeline, calibration: Calibration, rows: Dataset, share: float) -> FittedModel:
    predictor, library_margins = pipeline.fit(rows, share)
    params = asdict(pipeline) | _sampling_summary(pipeline, rows)
    return FittedModel(serialize(predictor, rows.names), params, calibration, predictor.margins, library_margins)


def _sampling_summary(pipeline: Pipeline, rows: Dataset) -> dict[str, Any]:
    """Returns, for the manifest, which estimators took a sample of the rows and which were not resampled."""
    sizes = {name: METHODS[name].sample_sizes(rows.is_fraud) for name in pipeline.settings}
    summary: dict[str, Any] = {"sampled": {name: list(size) for name, size in sizes.items() if sum(size) < len(rows)}}
    if pipeline.imbalance not in ("none", "weight"):
        has_room = partial(preparation.has_room_to_resample, pipeline.imbalance)
        summary["not_resampled"] = [name for name, size in sizes.items() if not has_room(*size)]
    if pipeline.model in CASE_BASED:
        # Genuine cases that join later must be sampled alike, or they would outvote the frauds.
        genuine, frauds = sizes[pipeline.model]
        summary["genuine_share"] = float(genuine / rows.weight[~rows.is_fraud].sum() * rows.is_fraud.sum() / frauds)
    return summary


@contextmanager
def _library_guard(model: str) -> Iterator[None]:
    """Runs a fit on one thread, and turns a library's errors into `CannotTrain`. Iteration limits are intended."""
    try:
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            # The network takes an interruption as its cue to stop early, and would be saved half trained.
            warnings.filterwarnings("error", "Training interrupted by user")
            yield
    except UserWarning as warning:
        raise warning.__context__ or warning from None
    except (ValueError, RuntimeError, BadSetting) as error:
        raise CannotTrain(f"The model {model} cannot be fitted: {error}") from error


def best_f1(is_fraud: Array, scores: Array, weight: Array) -> tuple[float, float]:
    """Returns the highest F1 of any threshold, and that threshold."""
    precision, recall, thresholds = precision_recall_curve(is_fraud, scores, sample_weight=weight)
    f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12))[:-1]
    return float(f1.max()), float(thresholds[f1.argmax()])


def _in_parallel(function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
    return Parallel(n_jobs=-1, prefer="threads")(delayed(function)(*arguments) for arguments in calls)
