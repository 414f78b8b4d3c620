"""Fits any pipeline as the trainer needs it: calibrated, stored, and with its recipe."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from typing import Any

import msgspec
import numpy as np
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from fraudstream_retrainer.training.baselines.catalogue import METHODS
from fraudstream_retrainer.training.baselines.pipelines import Pipeline
from fraudstream_retrainer.training.baselines.preparation import has_room_to_resample
from fraudstream_retrainer.training.choices import CASE_BASED, ModelChoice
from fraudstream_retrainer.training.dataset import CannotTrain, LabelledMatrix
from fraudstream_retrainer.training.fitted import FittedModel, platt
from fraudstream_schemas.errors import BadSetting
from fraudstream_scorer.inference.serialization import serialize
from fraudstream_scorer.model.bundle import Calibration

# In log-odds for a standard deviation of the margins. A model that has learnt nothing still keeps its order.
_LEAST_SLOPE = 0.01


def fit(choice: ModelChoice, train: LabelledMatrix, validation: LabelledMatrix) -> FittedModel:
    pipeline = Pipeline.usual(choice.model, choice.imbalance or "none", choice.rfecv)
    with _fitting(choice.model):
        pipeline = pipeline.tuned(train) if choice.grids else pipeline
        fitted = _fitted(pipeline, Calibration(), train, len(train) / (len(train) + len(validation)))
        margins, is_fraud, weight = fitted.margins(validation.matrix), validation.is_fraud, validation.weight
        calibration = platt(margins, is_fraud, weight)
    if calibration.slope < (least := _LEAST_SLOPE / max(float(margins.std()), 1)):
        odds = weight[is_fraud].sum() / weight[~is_fraud].sum()
        calibration = Calibration(least, float(np.log(odds) - least * margins.mean()))
    return replace(fitted, calibration=calibration)


def refit(recipe: dict[str, Any], calibration: Calibration, rows: LabelledMatrix) -> FittedModel:
    with _fitting(recipe["model"]):
        return _fitted(msgspec.convert(recipe, Pipeline), calibration, rows, 1.0)


def _fitted(pipeline: Pipeline, calibration: Calibration, rows: LabelledMatrix, share: float) -> FittedModel:
    learnt = pipeline.fit(rows, share)
    recipe = asdict(pipeline) | _sampling(pipeline, rows)
    return FittedModel(
        serialize(learnt.part, rows.names), recipe, calibration, learnt.part.margins, learnt.library_margins
    )


def _sampling(pipeline: Pipeline, rows: LabelledMatrix) -> dict[str, Any]:
    """The models that took only some genuine rows and frauds, and those that had too many frauds to make more."""
    sizes = {name: METHODS[name].sample_sizes(rows.is_fraud) for name in pipeline.settings}
    facts: dict[str, Any] = {"sampled": {name: list(size) for name, size in sizes.items() if sum(size) < len(rows)}}
    if pipeline.imbalance not in ("none", "weight"):
        facts["not_resampled"] = [
            name for name, size in sizes.items() if not has_room_to_resample(pipeline.imbalance, size[1], size[0])
        ]
    if pipeline.model in CASE_BASED:
        # Genuine cases that join later must be sampled alike, or they would outvote the frauds.
        genuine, frauds = sizes[pipeline.model]
        facts["genuine_share"] = float(genuine / rows.weight[~rows.is_fraud].sum() * rows.is_fraud.sum() / frauds)
    return facts


@contextmanager
def _fitting(model: str) -> Iterator[None]:
    """A library's refusal must not end a retrainer or a comparison. Iterations are limited on purpose."""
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
