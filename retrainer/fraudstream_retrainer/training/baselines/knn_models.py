"""The baselines that use k nearest neighbours."""

import numpy as np

from fraudstream_retrainer.training.baselines.dense_models import mlp
from fraudstream_retrainer.training.baselines.mars import mars_terms
from fraudstream_retrainer.training.baselines.preparation import PreparedData, sample_mask
from fraudstream_retrainer.training.fitted import FittedEstimator
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.composites import Preprocessed, Preprocessor
from fraudstream_scorer.inference.knn import KnnClassifier, KnnOverride

_MARS_ROWS = 10_000


def knn(data: PreparedData, neighbours: int) -> FittedEstimator:
    """Keeps the rows as cases. It ignores class weights, which would not change the order of its scores."""
    predictor = KnnClassifier(data.x, data.y, min(neighbours, len(data.y)))
    return FittedEstimator(predictor, predictor.margins)


def mars_ann_cbr(data: PreparedData, units: int, neighbours: int) -> FittedEstimator:
    """Selects variables by MARS and fits a network on them, with a k-NN override (case-based reasoning)."""
    real = data.original or data
    rows = sample_mask(real.y, _MARS_ROWS)
    variables = sorted({hinge.variable for term in mars_terms(real.x[rows], real.y[rows]) for hinge in term})
    # If MARS keeps no variable, all are used.
    chosen = np.array(variables or range(real.x.shape[1]), np.int32)
    network = mlp(PreparedData(data.x[:, chosen], data.y, data.weight), [units], rate=0.003)
    knn = KnnClassifier(real.x[:, chosen], real.y, min(neighbours, len(real.y)))
    zeros = np.zeros(len(chosen))
    selection = Preprocessor(chosen, zeros.astype(bool), zeros, zeros, zeros + 1)

    def library_margins(matrix: Array) -> Array:
        margins = network.library_margins(matrix[chosen])
        return np.where(knn.cases.majority_is_fraud(matrix[chosen].T, knn.count), margins.clip(0), margins)

    return FittedEstimator(Preprocessed(selection, KnnOverride(network.predictor, knn)), library_margins)
