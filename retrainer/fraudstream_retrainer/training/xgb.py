"""Trains XGBoost models, and searches for their hyperparameters."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from os import cpu_count
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xgboost
from xgboost import Booster

from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.fitted import FittedModel, platt_scaling
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.bundle import Calibration

# Inputs with a row for each example, labels, and weights.
Sample = tuple[Array, Array, Array | None]

_MAX_ROUNDS, _PATIENCE = 400, 25
_REPORTED_FRAUD = re.compile(r"\w+_fraud_(count|rate)_\w+")
# Fewer than 255 cuts an input, so that the scorer can work on bytes.
BINS = 240
FIXED: dict[str, Any] = {
    "objective": "binary:logistic",
    "learning_rate": 0.07,
    "subsample": 0.6,
    "colsample_bynode": 0.3,
    "max_delta_step": 2,
    # Frauds come in bursts, so a few in a leaf are far less evidence than their number says.
    "reg_lambda": 20,
    "reg_alpha": 4,
    "max_bin": BINS,
    # One thread a fit gives the same model on any machine. Candidates are fitted side by side.
    "nthread": 1,
}


@dataclass(frozen=True)
class Hyperparameters:
    depth: int = 5
    # The class weight of frauds. Calibration takes the bias out again.
    fraud_weight: float = 2.0
    # The share of the sampled genuine rows that is used.
    genuine_share: float = 1.0
    half_life_days: float | None = None
    span_days: float | None = None
    rounds: int = _MAX_ROUNDS


_ALTERNATIVES: tuple[dict[str, Any], ...] = (
    {"depth": 4},
    {"depth": 6},
    {"fraud_weight": 8.0},
    {"genuine_share": 0.25},
    {"half_life_days": 14.0},
    {"span_days": 28.0},
)


class _Candidate(NamedTuple):
    model: FittedModel
    # Each validation row's weighted log loss.
    losses: Array


def tune(train: Dataset, validation: Dataset, search: bool) -> FittedModel:
    """Fits the defaults. With `search` it also tries each alternative, then those that helped together."""
    changes = [change for change in _ALTERNATIVES if search and _is_feasible(change, train)]
    with ThreadPoolExecutor(min(4, cpu_count() or 1)) as pool:
        base, *others = pool.map(lambda change: _fit(Hyperparameters(**change), train, validation), [{}, *changes])
    helpful = [(other, change) for other, change in zip(others, changes, strict=True) if _beats(other, base)]
    helpful.sort(key=lambda pair: -pair[0].losses.sum())
    candidates = [base, *(other for other, _ in helpful)]
    if len(helpful) > 1:
        together = {key: value for _, change in helpful for key, value in change.items()}
        candidates.append(_fit(Hyperparameters(**together), train, validation))
    return min(candidates, key=lambda candidate: candidate.losses.sum()).model


def refit(params: Hyperparameters, calibration: Calibration, rows: Dataset) -> FittedModel:
    booster = train_booster(tree_shape(params, rows.names), params.rounds, _sample(params, rows))
    return _fitted(booster, params, calibration, rows.names)


def tree_shape(params: Hyperparameters, names: list[str]) -> dict[str, Any]:
    """Returns XGBoost's parameters for the depth, and those by which more reported fraud never lowers a score."""
    rising = tuple(int(bool(_REPORTED_FRAUD.fullmatch(name))) for name in names)
    return {"max_depth": params.depth} | ({"monotone_constraints": rising} if any(rising) else {})


def train_booster(overrides: dict[str, Any], rounds: int, train: Sample, stop_on: Sample | None = None) -> Booster:
    """Trains with the fixed parameters and these overrides. With `stop_on` it stops early, at the best round."""
    data = xgboost.QuantileDMatrix(*train[:2], weight=train[2], max_bin=BINS, nthread=1)
    if stop_on is None:
        return xgboost.train(FIXED | overrides, data, rounds)
    evals = [(xgboost.QuantileDMatrix(*stop_on[:2], weight=stop_on[2], ref=data, max_bin=BINS, nthread=1), "stop")]
    booster = xgboost.train(
        FIXED | overrides, data, rounds, evals=evals, early_stopping_rounds=_PATIENCE, verbose_eval=False
    )
    return booster[: booster.best_iteration + 1]


def margins_of(booster: Booster, matrix: Array) -> Array:
    return booster.inplace_predict(np.ascontiguousarray(matrix.T), predict_type="margin")


def model_json(booster: Booster, names: list[str]) -> bytes:
    """Returns XGBoost's JSON with these input names. They go in last, as it refuses to train on one like `a[0]`."""
    key = b'"feature_names":'
    return bytes(booster.save_raw("json")).replace(key + b"[]", key + msgspec.json.encode(names), 1)


def calibrate(margins: Array, validation: Dataset, params: Hyperparameters) -> Calibration:
    """Returns the Platt scaling or, if its slope is 0.1 or less, only the correction for the fraud class weight."""
    calibration = platt_scaling(margins, validation.is_fraud, validation.weight)
    return calibration if calibration.slope > 0.1 else Calibration(1.0, -float(np.log(params.fraud_weight)))


def _is_feasible(change: dict[str, Any], train: Dataset) -> bool:
    """Returns whether the rows span more days than the change needs, and it leaves a fraud to learn from."""
    days = change.get("half_life_days") or change.get("span_days") or -1
    return _age_days(train)[0] > days and bool(train.is_fraud[_used(Hyperparameters(**change), train)].any())


def _beats(challenger: _Candidate, base: _Candidate) -> bool:
    """Returns whether the challenger's loss is lower by two standard errors of the paired difference."""
    gains = base.losses - challenger.losses
    return bool(gains.sum() > 2 * gains.std() * np.sqrt(len(gains)))


def _fit(params: Hyperparameters, train: Dataset, validation: Dataset) -> _Candidate:
    """Fits with early stopping on the validation rows, and calibrates on them."""
    weight = validation.weight * np.where(validation.is_fraud, params.fraud_weight, 1)
    stop_on = validation.matrix.T, validation.is_fraud, weight
    booster = train_booster(tree_shape(params, train.names), _MAX_ROUNDS, _sample(params, train), stop_on)
    margins = margins_of(booster, validation.matrix)
    calibration = calibrate(margins, validation, params)
    log_odds = calibration.log_odds(margins)
    losses = np.logaddexp(0, np.where(validation.is_fraud, -log_odds, log_odds))
    # The final fit has a quarter more rows, and so can take as many more rounds.
    params = replace(params, rounds=booster.num_boosted_rounds() * 5 // 4)
    return _Candidate(_fitted(booster, params, calibration, train.names), losses * validation.weight)


def _fitted(booster: Booster, params: Hyperparameters, calibration: Calibration, names: list[str]) -> FittedModel:
    margins = partial(margins_of, booster)
    return FittedModel(model_json(booster, names), asdict(params), calibration, margins, margins)


def _age_days(rows: Dataset) -> Array:
    return (rows.times[-1] - rows.times) / DAY_MS


def _used(params: Hyperparameters, rows: Dataset) -> Array:
    sampled = np.random.default_rng(0).random(len(rows)) < params.genuine_share
    return (rows.is_fraud | sampled) & (_age_days(rows) <= (params.span_days or np.inf))


def _sample(params: Hyperparameters, rows: Dataset) -> Sample:
    weight = rows.weight * np.where(rows.is_fraud, params.fraud_weight, 1 / params.genuine_share)
    if params.half_life_days:
        weight *= 0.5 ** (_age_days(rows) / params.half_life_days)
    used = _used(params, rows)
    return rows.matrix.T[used], rows.is_fraud[used], weight[used]
