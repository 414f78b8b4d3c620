"""Measures what groups of inputs add to a small model, on rows that it was not fitted on."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from math import ceil

import numpy as np
from xgboost import Booster

from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.xgb import Hyperparameters, margins_of, train_booster, tree_shape
from fraudstream_schemas.columns import Array

FOLDS = 5
# Folds are held out in turn until they have had this many frauds.
_ENOUGH_FRAUDS = 400
_ROUNDS, _LEARNING_RATE = 40, 0.2


@dataclass(frozen=True)
class Gain:
    """A fall in held-out log loss and its standard error, both as shares of the labels' entropy."""

    mean: float
    error: float


class Trial:
    """Models of these inputs, one for each held-out fold. The rows of one `cluster` count as one observation."""

    def __init__(self, data: Dataset, folds: Array, clusters: Array, without: Collection[str] = ()) -> None:
        self._source, self.without = (data, folds, clusters), set(without)
        kept = [name not in without for name in data.names]
        data = replace(data, names=[name for name in data.names if name not in without], matrix=data.matrix[kept])
        count = min(FOLDS, ceil(FOLDS * _ENOUGH_FRAUDS / data.is_fraud.sum()))
        held_out = [rows for fold in range(count) if (rows := folds == fold).any() and not rows.all()]
        self._folds = [(quick_model(data[~rows]), data[rows]) for rows in held_out]
        self._clusters = np.unique(np.concatenate([clusters[rows] for rows in held_out]), return_inverse=True)[1]
        self._entropy = sum(entropy(unseen) for _, unseen in self._folds)
        self._losses = self._held_out_losses(())

    def refitted_without(self, names: Collection[str]) -> "Trial":
        return Trial(*self._source, self.without.union(names))

    def gain_over(self, other: "Trial") -> Gain:
        return self._gain(other._losses)

    def gain_of(self, names: Collection[str]) -> Gain:
        """Returns the permutation importance of these inputs: what is lost when their values go to other rows."""
        return self._gain(self._held_out_losses(names))

    def _held_out_losses(self, shuffled: Collection[str]) -> Array:
        losses = []
        for model, unseen in self._folds:
            matrix, rows = unseen.matrix.copy(), [name in shuffled for name in unseen.names]
            matrix[rows] = matrix[rows][:, np.random.default_rng(0).permutation(len(unseen))]
            losses.append(class_weights(unseen) * log_losses(margins_of(model, matrix), unseen.is_fraud))
        return np.concatenate(losses)

    def _gain(self, worse_losses: Array) -> Gain:
        gains = np.bincount(self._clusters, worse_losses - self._losses) / self._entropy
        return Gain(float(gains.sum()), float(gains.std() * np.sqrt(len(gains))))


def folds_by_time(data: Dataset) -> Array:
    """Returns each row's fold, from 0 for the latest. The folds are spans of time with equally many frauds."""
    frauds = data.times[data.is_fraud & (data.times <= data.times[~data.is_fraud][-1])]
    return FOLDS - 1 - np.searchsorted(np.quantile(frauds, np.arange(1, FOLDS) / FOLDS), data.times, side="right")


def quick_model(data: Dataset) -> Booster:
    params = tree_shape(Hyperparameters(), data.names) | {"learning_rate": _LEARNING_RATE}
    return train_booster(params, _ROUNDS, (data.matrix.T, data.is_fraud, class_weights(data)))


def class_weights(data: Dataset) -> Array:
    return data.weight * np.where(data.is_fraud, Hyperparameters().fraud_weight, 1)


def log_losses(margins: Array, is_fraud: Array) -> Array:
    return np.logaddexp(0, np.where(is_fraud, -margins, margins))


def entropy(data: Dataset) -> float:
    """Returns the total log loss of a model that knows only the share of fraud."""
    totals = np.bincount(data.is_fraud, class_weights(data), minlength=2) + 1
    return float(-totals @ np.log(totals / totals.sum()))
