"""Imputing, scaling, selecting and resampling. Each sees only the rows that the model is fitted on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.feature_selection import RFECV
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from fraudstream_retrainer.training.choices import Imbalance
from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import importing_extra
from fraudstream_scorer.inference.composites import Preprocessor

FOLDS = 5
_FEWEST_SELECTED = 25
_FRAUDS_TO_GENUINE, _SMOTE_NEIGHBOURS = 0.1, 5
_MEDIAN_ROWS = _SELECTION_ROWS = 10_000


@dataclass(frozen=True)
class PreparedData:
    """Imputed, scaled and selected inputs, with a row of `x` for each example as in scikit-learn."""

    x: Array
    y: Array
    weight: Array | None = None
    # The same data before resampling, for a model that must hold no synthetic case.
    original: "PreparedData | None" = None


def sample_mask(is_fraud: Array, max_genuine: int, max_frauds: int | None = None) -> Array:
    """Returns a mask that keeps at most so many genuine rows and frauds, at random with a fixed seed."""
    kept, rng = np.zeros(len(is_fraud), bool), np.random.default_rng(0)
    for kind, limit in ((~is_fraud, max_genuine), (is_fraud, max_frauds)):
        kept[rng.permutation(np.flatnonzero(kind))[:limit]] = True
    return kept


def fold_masks(is_fraud: Array, count: int = FOLDS) -> list[Array]:
    """Returns the rows that each fold holds out. They are not shuffled, so that one theft's frauds stay together."""
    splitter = StratifiedKFold(min(count, is_fraud.sum(), (~is_fraud).sum()))
    return [np.bincount(held, minlength=len(is_fraud)) > 0 for _, held in splitter.split(is_fraud, is_fraud)]


def fit_preprocessor(rows: Dataset) -> Preprocessor:
    """Fits median imputation and standard scaling, with a missing-value flag for each input that has gaps."""
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    medians = imputer.fit(rows.matrix.T[sample_mask(rows.is_fraud, _MEDIAN_ROWS)]).statistics_.astype(np.float64)
    gaps = np.isnan(rows.matrix)
    flagged = np.flatnonzero(gaps.any(axis=1))
    scaler = StandardScaler().fit(np.vstack([np.where(gaps, medians[:, None], rows.matrix), gaps[flagged]]).T)
    sources = np.r_[np.arange(len(gaps)), flagged].astype(np.int32)
    return Preprocessor(sources, np.arange(len(sources)) >= len(gaps), medians[sources], scaler.mean_, scaler.scale_)


def select_by_rfecv(columns: Preprocessor, rows: Dataset) -> Preprocessor:
    """Returns the columns that recursive feature elimination keeps, by a logistic regression's cross-validated F1."""
    if len(columns) <= _FEWEST_SELECTED:
        return columns
    rows = rows[sample_mask(rows.is_fraud, _SELECTION_ROWS)]
    splits = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in fold_masks(rows.is_fraud)]
    ranker = LogisticRegression(solver="newton-cholesky")
    elimination = RFECV(ranker, step=0.05, min_features_to_select=_FEWEST_SELECTED, cv=splits, scoring="f1")
    return columns[elimination.fit(columns.transform(rows.matrix).T.astype(np.float64), rows.is_fraud).support_]


def rebalance(columns: Preprocessor, rows: Dataset, imbalance: Imbalance) -> PreparedData:
    """Preprocesses the rows and treats class imbalance. As few models take weights, frauds are repeated by weight."""
    original = PreparedData(np.ascontiguousarray(columns.transform(rows.matrix).T), rows.is_fraud)
    weights, copies = rows.weight[rows.is_fraud], np.ones(len(rows), int)
    copies[rows.is_fraud] = np.diff(np.rint(np.cumsum(weights / np.median(weights))), prepend=0)
    x, y = original.x.repeat(copies, axis=0), rows.is_fraud.repeat(copies)
    frauds, genuine = y.sum(), (~y).sum()
    if imbalance == "weight":
        return PreparedData(x, y, np.where(y, genuine / frauds, 1.0), original)
    if imbalance != "none" and has_room_to_resample(imbalance, genuine, frauds):
        x, y = _sampler(imbalance, min(_SMOTE_NEIGHBOURS, int(frauds) - 1)).fit_resample(x, y)
    if imbalance == "smote-tomek":
        linked = tomek_links(x, y)
        x, y = x[~linked], y[~linked]
    return PreparedData(x, y, None, original)


def has_room_to_resample(imbalance: Imbalance, genuine: int, frauds: int) -> bool:
    """Returns whether frauds are rare enough to oversample. ADASYN needs them rarer, or it generates no rows."""
    return (2 * frauds if imbalance == "adasyn" else frauds + 1) <= _FRAUDS_TO_GENUINE * genuine


def tomek_links(x: Array, y: Array) -> Array:
    """Returns which rows are in a Tomek link. It searches from frauds only, where imbalanced-learn uses every row."""
    index = NearestNeighbors(n_neighbors=2).fit(x)
    frauds = np.flatnonzero(y)
    nearest = index.kneighbors(x[frauds], return_distance=False)[:, 1]
    mutual = ~y[nearest] & (index.kneighbors(x[nearest], return_distance=False)[:, 1] == frauds)
    return np.bincount(np.r_[frauds[mutual], nearest[mutual]], minlength=len(y)) > 0


def _sampler(imbalance: Imbalance, neighbours: int) -> Any:
    with importing_extra("methods"):
        from imblearn.over_sampling import ADASYN, SMOTE, RandomOverSampler

    shared = {"sampling_strategy": _FRAUDS_TO_GENUINE, "random_state": 0}
    if imbalance == "oversample":
        return RandomOverSampler(**shared)
    if imbalance == "adasyn":
        return ADASYN(n_neighbors=neighbours, **shared)
    return SMOTE(k_neighbors=neighbours, **shared)
