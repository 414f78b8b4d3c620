"""The interface of every baseline: a function from `PreparedData` and settings to a `FittedEstimator`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.predictor import Predictor

Settings = dict[str, Any]


@dataclass(frozen=True)
class PreparedData:
    """Imputed, scaled and selected inputs, with a row of `x` for each example as in scikit-learn."""

    x: Array
    y: Array
    weight: Array | None = None
    # The same data before resampling, for a model that must hold no synthetic case.
    original: "PreparedData | None" = None


class FittedEstimator(NamedTuple):
    """The predictor for the scorer, and the training library's own margins, which the predictor must reproduce."""

    predictor: Predictor
    library_margins: Callable[[Array], Array]


@dataclass(frozen=True)
class Method:
    fit: Callable[..., FittedEstimator]
    settings: Settings
    grid: Mapping[str, Sequence[Any]]
    # A slow model learns from at most so many genuine rows, and half as many frauds.
    max_genuine_rows: int | None = None

    def sample_sizes(self, is_fraud: Array, share: float = 1.0) -> tuple[int, int]:
        """Returns how many genuine rows the model takes, and how many frauds."""
        limit = round(self.max_genuine_rows * share) if self.max_genuine_rows else 2 * len(is_fraud)
        return min(limit, int((~is_fraud).sum())), min(limit // 2, int(is_fraud.sum()))
