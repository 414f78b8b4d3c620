"""A bundle loaded for scoring."""

import numpy as np
from msgspec import DecodeError

from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.time import to_ms
from fraudstream_scorer.inference.ensembles import Boosted
from fraudstream_scorer.inference.serialization import deserialize
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.inputs import InputReader

# How far a check row's score may differ. Boosted trees sum in XGBoost's order; other libraries round differently.
_TREE_TOLERANCE, _TOLERANCE = 1e-5, 1e-3
_MALFORMED_MODEL_ERRORS = ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError, DecodeError


def bin_indices(values: Array, edges: list[float]) -> Array:
    """Returns the histogram bin of each value. Missing values go in an extra, last bin."""
    return np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))


class Model:
    """Scores and explains with a bundle. It raises `BadBundle` unless the bundle reproduces its check rows."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.version, self.inputs = bundle, bundle.version, bundle.manifest.inputs
        training = bundle.manifest.training
        self.trained_at_ms, self.last_event_ms = to_ms(training.as_of), to_ms(training.last_event)
        try:
            self._predictor, names = deserialize(bundle.model)
            if names != self.inputs.names:
                raise ValueError("its manifest and its model name different inputs, or in a different order")
            self.features = bundle.manifest.feature_set
            self.matrix = InputReader(self.inputs, bundle.manifest.columns).matrix
            self.explains_exactly = self._predictor.exact
            self._corrections: list[tuple[int, list[float], Array]] = []
            self._verify()
            self._load_corrections()
            self._load_cases()
        except _MALFORMED_MODEL_ERRORS as error:
            raise BadBundle(f"The bundle {self.version} is refused: {error}") from error

    def scores(self, matrix: Array) -> Array:
        return self.bundle.manifest.calibration.scores(self._margins(matrix))

    def log_odds(self, matrix: Array) -> Array:
        return self.bundle.manifest.calibration.log_odds(self._margins(matrix))

    def contributions(self, matrix: Array) -> Array:
        """Returns each input's contribution to each row's log-odds, shaped like the matrix."""
        contributions = self._predictor.contributions(matrix)
        for row, edges, margins in self._corrections:
            contributions[row] += margins[bin_indices(matrix[row], edges)]
        return contributions * self.bundle.manifest.calibration.slope

    @property
    def check_matrix(self) -> Array:
        check_rows = self.bundle.manifest.check_rows
        return np.array([[check.inputs[name] for check in check_rows] for name in self.inputs.names], np.float32)

    def _margins(self, matrix: Array) -> Array:
        margins = self._predictor.margins(matrix)
        for row, edges, added in self._corrections:
            margins += added[bin_indices(matrix[row], edges)]
        return margins

    def _load_corrections(self) -> None:
        manifest = self.bundle.manifest
        for name, correction in manifest.corrections.items():
            if name not in self.inputs.names or len(correction.weights) != len(correction.edges) + 2:
                raise ValueError(f"its correction for {name} does not fit its inputs")
            margins = np.array(correction.weights, np.float32) / manifest.calibration.slope
            self._corrections.append((self.inputs.names.index(name), correction.edges, margins))

    def _load_cases(self) -> None:
        if cases := self.bundle.manifest.cases:
            rows = np.array([case.inputs for case in cases], np.float32).reshape(len(cases), len(self.inputs.names))
            self._predictor = self._predictor.with_cases(rows.T, np.array([case.is_fraud for case in cases]))

    def _verify(self) -> None:
        check_rows = self.bundle.manifest.check_rows
        if not check_rows:
            raise ValueError("it has no check rows")
        error = np.abs(self.scores(self.check_matrix) - [check.score for check in check_rows]).max()
        if not error <= (_TREE_TOLERANCE if isinstance(self._predictor, Boosted) else _TOLERANCE):
            raise ValueError(f"its check rows score up to {error:.2g} away from what it recorded")
