"""The interface of every model at serving time, with approximate Shapley values as the default explanation."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fraudstream_schemas.columns import Array

_EXPLAINED_ROWS = 64


class Predictor(ABC):
    """Computes margins from a float32 matrix with a row for each input and a column for each transaction.

    No column's result depends on the others, so the batch size never changes a score.
    """

    @abstractmethod
    def validate(self, inputs: int) -> None:
        """Raises ValueError unless its arrays fit each other and this many inputs. Kernels check no bounds."""

    @abstractmethod
    def margins(self, matrix: Array) -> Array:
        """Returns a new float32 array of raw scores, higher for fraud. Calibration turns them into log-odds."""

    @property
    def exact(self) -> bool:
        """Whether `contributions` gives exact Shapley values rather than an estimate."""
        return False

    def contributions(self, matrix: Array) -> Array:
        """Returns each input's contribution, shaped like the matrix. A column sums to its margin less a constant."""
        chunks = np.split(matrix, range(_EXPLAINED_ROWS, matrix.shape[1], _EXPLAINED_ROWS), axis=1)
        return np.hstack([self._estimate_contributions(chunk) for chunk in chunks])

    def with_cases(self, matrix: Array, is_fraud: Array) -> "Predictor":
        """Returns a copy with these labelled cases added to its k-NN model."""
        raise ValueError("it has cases to add, and no case base")

    def _estimate_contributions(self, matrix: Array) -> Array:
        """Estimates Shapley values by switching inputs from zero (the mean) to their values one by one, then back.

        The mean of an input's two changes in margin is exact wherever inputs act alone or in pairs.
        """
        inputs, rows = matrix.shape
        included = np.arange(inputs)[:, None] < np.arange(inputs + 1)
        path_points = matrix[:, :, None] * np.hstack([included, ~included[:, 1:]])[:, None, :]
        margins = self.margins(np.ascontiguousarray(path_points.reshape(inputs, -1)))
        steps = np.diff(margins.reshape(rows, 2 * inputs + 1)).T
        return (steps[:inputs] - steps[inputs:]) / 2


def require_array(array: Array, dtype: Any, *shape: int | None) -> None:
    """Raises ValueError unless the array is finite, with this type and shape. None is any length but zero."""
    fits = array.ndim == len(shape) and all(
        found > 0 if wanted is None else found == wanted for found, wanted in zip(array.shape, shape, strict=True)
    )
    if array.dtype != dtype or not fits or not np.isfinite(array).all():
        raise ValueError("its arrays do not fit together")
