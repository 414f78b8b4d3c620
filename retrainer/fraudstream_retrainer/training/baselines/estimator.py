"""The contract of every estimator: a function from `PreparedData` and its settings to what it has `FittedEstimator`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.predictor import Predictor

Settings = dict[str, Any]


@dataclass(frozen=True)
class PreparedData:
    """Imputed, scaled and selected, with a row of `x` for each example as scikit-learn has it."""

    x: Array
    y: Array
    weight: Array | None = None
    # The same before its imbalance was treated, for a model that must hold no invented case.
    untreated: "PreparedData | None" = None


@dataclass(frozen=True)
class FittedEstimator:
    """The part that serves, and the training library's own margins for a matrix, which that part must reproduce."""

    part: Predictor
    library_margins: Callable[[Array], Array]


@dataclass(frozen=True)
class Method:
    learn: Callable[..., FittedEstimator]
    settings: Settings
    grid: Mapping[str, Sequence[Any]]
    # A slow model learns from at most so many genuine rows, and half as many frauds.
    max_genuine_rows: int | None = None

    def sample_sizes(self, is_fraud: Array, share: float = 1.0) -> tuple[int, int]:
        """How many genuine rows it takes, and how many frauds."""
        limit = round(self.max_genuine_rows * share) if self.max_genuine_rows else 2 * len(is_fraud)
        return min(limit, int((~is_fraud).sum())), min(limit // 2, int(is_fraud.sum()))
