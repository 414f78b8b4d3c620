"""The baselines that fit weights: linear models, support vector machines, and the neural network."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from fraudstream_retrainer.training.baselines.preparation import PreparedData
from fraudstream_retrainer.training.fitted import FittedEstimator
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.dense import Linear, Network, SupportVectors

# scikit-learn has no dropout, so a penalty on the weights stands in for it.
_WEIGHT_PENALTY = 0.1
_BATCH_ROWS, _STEPS, _EPOCHS = 256, 2_000, (10, 60)
# scikit-learn 1.10, which needs Python 3.12, deprecates liblinear and adds its replacement.
_L1_SOLVER = "liblinear" if sklearn.__version__.startswith(("1.8.", "1.9.")) else "newton-cd-gram"


def logistic(data: PreparedData, c: float, penalty: str) -> FittedEstimator:
    solver = {"l1_ratio": 1, "solver": _L1_SOLVER, "tol": 1e-3} if penalty == "l1" else {"solver": "newton-cholesky"}
    model = LogisticRegression(C=c, random_state=0, **solver)
    return _linear(model.fit(data.x.astype(np.float64), data.y, sample_weight=data.weight))


def lda(data: PreparedData, shrinkage: float) -> FittedEstimator:
    """Fits linear discriminant analysis, shrunk for collinear inputs. Class weights would only move its intercept."""
    model = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
    return _linear(model.fit(data.x.astype(np.float64), data.y))


def svm(data: PreparedData, c: float, gamma: float) -> FittedEstimator:
    predictor, model = _support_vectors(data, c, gamma)
    return FittedEstimator(predictor, lambda matrix: model.decision_function(matrix.T))


def pca_svm(data: PreparedData, variance: float, c: float, gamma: float) -> FittedEstimator:
    pca = PCA(variance, svd_solver="covariance_eigh").fit(data.x.astype(np.float64))
    predictor, model = _support_vectors(replace(data, x=pca.transform(data.x)), c, gamma)
    predictor = replace(predictor, components=_floats(pca.components_.T), offsets=_floats(-pca.components_ @ pca.mean_))
    return FittedEstimator(predictor, lambda matrix: model.decision_function(pca.transform(matrix.T)))


def mlp(data: PreparedData, layers: Sequence[int], rate: float) -> FittedEstimator:
    model = MLPClassifier(
        tuple(layers),
        alpha=_WEIGHT_PENALTY,
        batch_size=min(_BATCH_ROWS, len(data.y)),
        learning_rate_init=rate,
        max_iter=int(np.clip(_STEPS * _BATCH_ROWS // len(data.y), *_EPOCHS)),
        random_state=0,
    )
    # In float32, the weights of idle units decay into subnormal numbers, which are slow.
    model.fit(data.x.astype(np.float64), data.y, sample_weight=data.weight)
    # So that its output is the margin, which a probability would round away.
    model.out_activation_ = "identity"
    predictor = Network(list(map(_floats, model.coefs_)), list(map(_floats, model.intercepts_)))
    return FittedEstimator(predictor, lambda matrix: model.predict_proba(matrix.T)[:, 1].copy())


def _linear(model: Any) -> FittedEstimator:
    predictor = Linear(_floats(model.coef_[0]), float(model.intercept_[0]))
    return FittedEstimator(predictor, lambda matrix: model.decision_function(matrix.T))


def _support_vectors(data: PreparedData, c: float, gamma: float) -> tuple[SupportVectors, Any]:
    model = SVC(C=c, gamma=gamma).fit(data.x, data.y, sample_weight=data.weight)
    vectors, weights = _floats(model.support_vectors_.T), model.dual_coef_[0].copy()
    return SupportVectors(vectors, weights, float(model.intercept_[0]), gamma), model


def _floats(array: Array) -> Array:
    """Converts to float32, with zero for values so tiny that multiplying by them would be slow."""
    return np.ascontiguousarray(np.where(np.abs(array) < 1e-12, 0, array), np.float32)
