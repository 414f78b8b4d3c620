"""What every part of a model can do, and how one with no exact reasons is explained."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from fraudstream_schemas.columns import Array

_EXPLAINED_ROWS = 64


class Predictor(ABC):
    """A matrix is float32, with a row for each input and a column for each transaction.

    No column's result depends on the others, so the batch size never changes a score.
    """

    @abstractmethod
    def check(self, inputs: int) -> None:
        """Raises ValueError unless its arrays fit each other and so many inputs. Kernels check no bounds."""

    @abstractmethod
    def margins(self, matrix: Array) -> Array:
        """A new float32 array, higher for fraud. Calibration makes log-odds of it."""

    @property
    def exact(self) -> bool:
        """Whether its contributions are Shapley values, and not an estimate of them."""
        return False

    def contributions(self, matrix: Array) -> Array:
        """Shaped like the matrix. Each column adds up to its margin, less one that is the same for all."""
        groups = np.split(matrix, range(_EXPLAINED_ROWS, matrix.shape[1], _EXPLAINED_ROWS), axis=1)
        return np.hstack([self._walked(group) for group in groups])

    def joined(self, matrix: Array, is_fraud: Array) -> "Predictor":
        """The part with these decided cases in its case base."""
        raise ValueError("it has cases to add, and no case base")

    def _walked(self, matrix: Array) -> Array:
        """Goes from the average row, which scaling has made zero, to each row by one input at a time, and back.

        Coming back in the same order makes the mean of the two steps exact wherever inputs act alone or in pairs.
        """
        inputs, rows = matrix.shape
        taken = np.arange(inputs)[:, None] < np.arange(inputs + 1)
        stations = matrix[:, :, None] * np.hstack([taken, ~taken[:, 1:]])[:, None, :]
        margins = self.margins(np.ascontiguousarray(stations.reshape(inputs, -1)))
        steps = np.diff(margins.reshape(rows, 2 * inputs + 1)).T
        return (steps[:inputs] - steps[inputs:]) / 2


def require(array: Array, dtype: Any, *shape: int | None) -> None:
    """None in the shape is any length but zero."""
    fits = array.ndim == len(shape) and all(
        found > 0 if wanted is None else found == wanted for found, wanted in zip(array.shape, shape, strict=True)
    )
    if array.dtype != dtype or not fits or not np.isfinite(array).all():
        raise ValueError("its arrays do not fit together")


def require_places(places: Array, length: int) -> None:
    require(places, np.int32, None)
    if places.min() < 0 or places.max() >= length:
        raise ValueError("it refers to an input that it does not have")
