"""Fits XGBoost to examples by a recipe, and searches for the recipe that suits them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import cpu_count
from typing import Any

import msgspec
import numpy as np
import xgboost

from fraudstream_retrainer.training.dataset import LabelledMatrix
from fraudstream_retrainer.training.fitted import FittedModel, platt
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.bundle import Calibration

_MAX_ROUNDS, _PATIENCE = 400, 25
# Fewer than 255 cuts an input, so that the scorer can work on bytes.
BINS = 240
FIXED: dict[str, Any] = {
    "objective": "binary:logistic",
    "learning_rate": 0.07,
    "subsample": 0.8,
    "colsample_bytree": 0.6,
    "max_delta_step": 2,
    "reg_lambda": 10,
    "max_bin": BINS,
    # One thread a fit gives the same model on any machine. Candidates are fitted side by side.
    "nthread": 1,
}


@dataclass(frozen=True)
class Hyperparameters:
    depth: int = 5
    # Frauds count this many times over. Calibration takes the bias out again.
    fraud_weight: float = 4.0
    # The part of the drawn genuine rows that is used.
    genuine_share: float = 1.0
    half_life_days: float | None = None
    span_days: float | None = None
    rounds: int = _MAX_ROUNDS


_ALTERNATIVES: tuple[dict[str, Any], ...] = (
    {"depth": 4},
    {"depth": 6},
    {"fraud_weight": 16.0},
    {"genuine_share": 0.25},
    {"half_life_days": 14.0},
    {"span_days": 28.0},
)


@dataclass(frozen=True)
class Fit:
    booster: xgboost.Booster
    params: Hyperparameters
    calibration: Calibration
    # Each validation row's weighted log loss.
    losses: Array

    def fitted(self, names: list[str]) -> FittedModel:
        """The names go straight into the saved model, since XGBoost refuses to train on one like `a[0]`."""
        margins, key = partial(margins_of, self.booster), b'"feature_names":'
        saved = bytes(self.booster.save_raw("json")).replace(key + b"[]", key + msgspec.json.encode(names), 1)
        return FittedModel(saved, asdict(self.params), self.calibration, margins, margins)


def search(train: LabelledMatrix, validation: LabelledMatrix) -> Fit:
    """Tries one change at a time, and then all that helped together. Luck on a few frauds is not help."""
    span_days = (train.times[-1] - train.times[0]) / DAY_MS
    changes = [
        change
        for change in _ALTERNATIVES
        if span_days > (change.get("half_life_days") or change.get("span_days") or -1)
    ]
    with ThreadPoolExecutor(min(4, cpu_count() or 1)) as pool:
        base, *others = pool.map(lambda change: _attempt(Hyperparameters(**change), train, validation), [{}, *changes])
    assert base is not None
    helpful = [(other, change) for other, change in zip(others, changes, strict=True) if other and _beats(other, base)]
    helpful.sort(key=lambda pair: -pair[0].losses.sum())
    candidates = [base, *(other for other, _ in helpful)]
    if len(helpful) > 1:
        together = {key: value for _, change in helpful for key, value in change.items()}
        candidates.append(fit(Hyperparameters(**together), train, validation))
    return min(candidates, key=lambda candidate: candidate.losses.sum())


def _attempt(recipe: Hyperparameters, train: LabelledMatrix, validation: LabelledMatrix) -> Fit | None:
    """None where the recipe would leave no fraud to learn from."""
    return fit(recipe, train, validation) if train.is_fraud[_used(recipe, train)].any() else None


def _beats(challenger: Fit, base: Fit) -> bool:
    """By two standard errors of the paired difference, since several are tried."""
    gains = base.losses - challenger.losses
    return bool(gains.sum() > 2 * gains.std() * np.sqrt(len(gains)))


def fit(recipe: Hyperparameters, train: LabelledMatrix, validation: LabelledMatrix) -> Fit:
    """Stops early on the validation rows, and calibrates on them."""
    data = _data(recipe, train)
    weight = validation.weight * np.where(validation.is_fraud, recipe.fraud_weight, 1)
    held_out = xgboost.QuantileDMatrix(
        validation.matrix.T,
        validation.is_fraud,
        weight=weight,
        ref=data,
        max_bin=BINS,
        nthread=1,
    )
    booster = xgboost.train(
        _parameters(recipe),
        data,
        _MAX_ROUNDS,
        evals=[(held_out, "validation")],
        early_stopping_rounds=_PATIENCE,
        verbose_eval=False,
    )
    booster = booster[: booster.best_iteration + 1]
    margins = margins_of(booster, validation.matrix)
    calibration = calibrate(margins, validation, recipe)
    log_odds = calibration.slope * margins.astype(np.float64) + calibration.intercept
    losses = np.logaddexp(0, np.where(validation.is_fraud, -log_odds, log_odds))
    # The final fit has a quarter more rows, and so can take as many more rounds.
    rounds = booster.num_boosted_rounds() * 5 // 4
    return Fit(booster, replace(recipe, rounds=rounds), calibration, losses * validation.weight)


def refit(recipe: Hyperparameters, calibration: Calibration, rows: LabelledMatrix) -> FittedModel:
    """A settled recipe on all the rows, since the newest are worth most."""
    booster = xgboost.train(_parameters(recipe), _data(recipe, rows), recipe.rounds)
    return Fit(booster, recipe, calibration, np.empty(0)).fitted(rows.names)


def _parameters(recipe: Hyperparameters) -> dict[str, Any]:
    return FIXED | {"max_depth": recipe.depth}


def _age_days(rows: LabelledMatrix) -> Array:
    return (rows.times[-1] - rows.times) / DAY_MS


def _used(recipe: Hyperparameters, rows: LabelledMatrix) -> Array:
    sampled = np.random.default_rng(0).random(len(rows.times)) < recipe.genuine_share
    return (rows.is_fraud | sampled) & (_age_days(rows) <= (recipe.span_days or np.inf))


def _data(recipe: Hyperparameters, rows: LabelledMatrix) -> xgboost.DMatrix:
    weight = rows.weight * np.where(rows.is_fraud, recipe.fraud_weight, 1 / recipe.genuine_share)
    if recipe.half_life_days:
        weight *= 0.5 ** (_age_days(rows) / recipe.half_life_days)
    used = _used(recipe, rows)
    return xgboost.QuantileDMatrix(
        rows.matrix.T[used],
        rows.is_fraud[used],
        weight=weight[used],
        max_bin=BINS,
        nthread=1,
    )


def margins_of(booster: xgboost.Booster, matrix: Array) -> Array:
    return booster.inplace_predict(np.ascontiguousarray(matrix.T), predict_type="margin")


def calibrate(margins: Array, validation: LabelledMatrix, recipe: Hyperparameters) -> Calibration:
    """Platt scaling. A model that has learnt nothing only has its fraud weight taken out."""
    calibration = platt(margins, validation.is_fraud, validation.weight)
    return calibration if calibration.slope > 0.1 else Calibration(1.0, -float(np.log(recipe.fraud_weight)))
