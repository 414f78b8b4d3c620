"""Each baseline with its default settings and its search grid. Where a paper gives them, they are the paper's."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fraudstream_retrainer.training.baselines.dense_models import lda, logistic, mlp, pca_svm, svm
from fraudstream_retrainer.training.baselines.knn_models import knn, mars_ann_cbr
from fraudstream_retrainer.training.baselines.tree_models import cart, forest, gradient_boosting, xgboost_trees
from fraudstream_retrainer.training.fitted import FittedEstimator
from fraudstream_schemas.columns import Array

Settings = dict[str, Any]

STACK = "stack"
STACK_MEMBERS = ("xgboost", "forest", "boosting", "mlp")

_SVM, _SVM_GRID = {"c": 10, "gamma": 0.01}, {"c": (0.1, 1, 10), "gamma": (0.001, 0.01, 0.1)}


@dataclass(frozen=True)
class Method:
    """A baseline. `fit` takes `PreparedData`, and the settings as keywords."""

    fit: Callable[..., FittedEstimator]
    settings: Settings
    grid: Mapping[str, Sequence[Any]]
    # A slow model learns from at most so many genuine rows, and half as many frauds.
    max_genuine_rows: int | None = None

    def sample_sizes(self, is_fraud: Array, share: float = 1.0) -> tuple[int, int]:
        """Returns how many genuine rows the model takes, and how many frauds."""
        limit = round(self.max_genuine_rows * share) if self.max_genuine_rows else 2 * len(is_fraud)
        return min(limit, int((~is_fraud).sum())), min(limit // 2, int(is_fraud.sum()))


METHODS: dict[str, Method] = {
    "xgboost": Method(
        xgboost_trees,
        {"trees": 300, "rate": 0.1, "depth": 5},
        {"trees": (100, 200, 300), "rate": (0.01, 0.1), "depth": (3, 5, 7)},
    ),
    "logistic": Method(logistic, {"c": 1, "penalty": "l2"}, {"c": (0.01, 0.1, 1, 10, 100), "penalty": ("l1", "l2")}),
    "svm": Method(svm, _SVM, _SVM_GRID, 30_000),
    "forest": Method(
        forest,
        {"trees": 200, "depth": 20, "split": 2},
        {"trees": (100, 200, 300), "depth": (10, 20, None), "split": (2, 5, 10)},
        20_000,
    ),
    "boosting": Method(
        gradient_boosting,
        {"trees": 200, "rate": 0.1, "depth": 5},
        {"trees": (100, 200), "rate": (0.01, 0.1, 0.2), "depth": (3, 5, 7)},
    ),
    "mlp": Method(
        mlp,
        {"layers": (256, 128, 64), "rate": 0.001},
        {"layers": ((128,), (256, 128), (256, 128, 64)), "rate": (0.001, 0.01)},
        40_000,
    ),
    "lda": Method(lda, {"shrinkage": 0.01}, {"shrinkage": (0.01, 0.1, 0.5)}),
    "cart": Method(cart, {"depth": 6, "leaf": 20}, {"depth": (4, 6, 10), "leaf": (5, 20, 50)}),
    "knn": Method(knn, {"neighbours": 15}, {"neighbours": (5, 15, 45)}, 30_000),
    "pca-svm": Method(pca_svm, {"variance": 0.95, **_SVM}, {"variance": (0.8, 0.95), **_SVM_GRID}, 30_000),
    "mars-ann-cbr": Method(
        mars_ann_cbr, {"units": 32, "neighbours": 5}, {"units": (8, 32, 128), "neighbours": (3, 5, 9)}, 30_000
    ),
}
