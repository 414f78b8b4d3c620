"""Imputing, scaling, selecting and resampling. Each sees only the rows that the model is fitted on."""

from typing import Any

import numpy as np
from sklearn.feature_selection import RFECV
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from fraudstream_retrainer.training.baselines.estimator import PreparedData
from fraudstream_retrainer.training.choices import Imbalance
from fraudstream_retrainer.training.dataset import LabelledMatrix
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import importing_extra
from fraudstream_scorer.inference.composites import Preprocessor

FOLDS = 5
_FEWEST_SELECTED = 25
_FRAUDS_TO_GENUINE, _SMOTE_NEIGHBOURS = 0.1, 5
_MEDIAN_ROWS = _SELECTION_ROWS = 10_000


def sample_mask(is_fraud: Array, max_genuine: int, max_frauds: int | None = None) -> Array:
    """Which rows to keep: so many genuine ones, and so many frauds or all of them."""
    kept, rng = np.zeros(len(is_fraud), bool), np.random.default_rng(0)
    for kind, limit in ((~is_fraud, max_genuine), (is_fraud, max_frauds)):
        kept[rng.permutation(np.flatnonzero(kind))[:limit]] = True
    return kept


def fold_masks(is_fraud: Array, count: int = FOLDS) -> list[Array]:
    """The rows that each fold holds out. They are not shuffled, so that the frauds of one theft stay together."""
    splitter = StratifiedKFold(min(count, is_fraud.sum(), (~is_fraud).sum()))
    return [np.bincount(held, minlength=len(is_fraud)) > 0 for _, held in splitter.split(is_fraud, is_fraud)]


def fit_preprocessor(rows: LabelledMatrix) -> Preprocessor:
    """The median fills a gap, and an input that has gaps gets a flag for them."""
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    medians = imputer.fit(rows.matrix.T[sample_mask(rows.is_fraud, _MEDIAN_ROWS)]).statistics_.astype(np.float64)
    gaps = np.isnan(rows.matrix)
    flagged = np.flatnonzero(gaps.any(axis=1))
    scaler = StandardScaler().fit(np.vstack([np.where(gaps, medians[:, None], rows.matrix), gaps[flagged]]).T)
    sources = np.r_[np.arange(len(gaps)), flagged].astype(np.int32)
    return Preprocessor(sources, np.arange(len(sources)) >= len(gaps), medians[sources], scaler.mean_, scaler.scale_)


def select_by_rfecv(columns: Preprocessor, rows: LabelledMatrix) -> Preprocessor:
    """Recursive elimination by a logistic regression, for as long as cross-validated F1 does not suffer."""
    if len(columns) <= _FEWEST_SELECTED:
        return columns
    rows = rows[sample_mask(rows.is_fraud, _SELECTION_ROWS)]
    splits = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in fold_masks(rows.is_fraud)]
    ranker = LogisticRegression(solver="newton-cholesky")
    elimination = RFECV(ranker, step=0.05, min_features_to_select=_FEWEST_SELECTED, cv=splits, scoring="f1")
    return columns[elimination.fit(columns.transform(rows.matrix).T.astype(np.float64), rows.is_fraud).support_]


def rebalance(columns: Preprocessor, rows: LabelledMatrix, imbalance: Imbalance) -> PreparedData:
    """Few models take weights, so a fraud is repeated as often as its weight says. Calibration sees to the rest."""
    untreated = PreparedData(np.ascontiguousarray(columns.transform(rows.matrix).T), rows.is_fraud)
    weights, copies = rows.weight[rows.is_fraud], np.ones(len(rows), int)
    copies[rows.is_fraud] = np.diff(np.rint(np.cumsum(weights / np.median(weights))), prepend=0)
    x, y = untreated.x.repeat(copies, axis=0), rows.is_fraud.repeat(copies)
    frauds, genuine = y.sum(), (~y).sum()
    if imbalance == "weight":
        return PreparedData(x, y, np.where(y, genuine / frauds, 1.0), untreated)
    if imbalance != "none" and has_room_to_resample(imbalance, frauds, genuine):
        x, y = _sampler(imbalance, min(_SMOTE_NEIGHBOURS, int(frauds) - 1)).fit_resample(x, y)
    if imbalance == "smote-tomek":
        linked = tomek_links(x, y)
        x, y = x[~linked], y[~linked]
    return PreparedData(x, y, None, untreated)


def has_room_to_resample(imbalance: Imbalance, frauds: int, genuine: int) -> bool:
    """ADASYN rounds each fraud's share of the new rows, and fails if that leaves none."""
    return (2 * frauds if imbalance == "adasyn" else frauds + 1) <= _FRAUDS_TO_GENUINE * genuine


def tomek_links(x: Array, y: Array) -> Array:
    """The frauds and genuine rows that are each other's nearest. imbalanced-learn would search from every row."""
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
    return (
        ADASYN(n_neighbors=neighbours, **shared) if imbalance == "adasyn" else SMOTE(k_neighbors=neighbours, **shared)
    )
