"""The estimators that keep past cases."""

import numpy as np

from fraudstream_retrainer.training.baselines.dense_models import mlp
from fraudstream_retrainer.training.baselines.estimator import FittedEstimator, PreparedData
from fraudstream_retrainer.training.baselines.mars import Mars
from fraudstream_retrainer.training.baselines.preparation import sample_mask
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.composites import Preprocessed, Preprocessor
from fraudstream_scorer.inference.knn import KnnClassifier, KnnOverride

_MARS_ROWS = 10_000


def knn(data: PreparedData, neighbours: int) -> FittedEstimator:
    """A class weight would not change the order of its scores. No library is involved, so it checks itself."""
    part = KnnClassifier(data.x, data.y, min(neighbours, len(data.y)))
    return FittedEstimator(part, part.margins)


def mars_ann_cbr(data: PreparedData, units: int, neighbours: int) -> FittedEstimator:
    """MARS picks the variables, a network classifies on them, and past cases review what the network passes."""
    real = data.untreated or data
    rows = sample_mask(real.y, _MARS_ROWS)
    variables = Mars().fit(real.x[rows], real.y[rows].astype(float)).variables_
    # Where nothing is significant, there is nothing to choose by.
    chosen = np.array(variables or range(real.x.shape[1]), np.int32)
    network = mlp(PreparedData(data.x[:, chosen], data.y, data.weight), [units], rate=0.003)
    knn = KnnClassifier(real.x[:, chosen], real.y, min(neighbours, len(real.y)))
    zeros = np.zeros(len(chosen))
    selection = Preprocessor(chosen, zeros.astype(bool), zeros, zeros, zeros + 1)

    def library_margins(matrix: Array) -> Array:
        margins = network.library_margins(matrix[chosen])
        return np.where(knn.cases.majority_is_fraud(matrix[chosen].T, knn.count), margins.clip(0), margins)

    return FittedEstimator(Preprocessed(selection, KnnOverride(network.part, knn)), library_margins)
