"""The tree kernels against XGBoost's `inplace_predict`, each on one thread and in its own memory layout."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import numpy as np
import xgboost

from benchmarks.streaming.loads import FEW
from benchmarks.streaming.models import COMMON_INPUTS, common_matrix
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.trees import Trees, TreeScorer, probabilities
from fraudstream_scorer.model.bundle import Bundle

_ROUNDS = 7
# By the rows in a call, the number of different calls in a round.
_CALLS = {1: 500, 4_096: 8}


@dataclass(frozen=True)
class TreeTiming:
    """In microseconds a call."""

    ours: float
    xgboost: float
    score_gap: float


def measure_trees(bundle: Bundle) -> dict[int, TreeTiming]:
    booster = xgboost.Booster({"nthread": 1}, model_file=bytearray(bundle.model))
    scorer = TreeScorer(Trees.parse(json.loads(bundle.model)["learner"]), len(COMMON_INPUTS))
    matrix = common_matrix(FEW.shrunk(25).rows())

    def our_scores(columns: Array) -> Array:
        return probabilities(scorer.margins(columns), 1.0, 0.0)

    def their_scores(rows: Array) -> Array:
        return booster.inplace_predict(rows, validate_features=False)

    timings = {}
    for size, calls in _CALLS.items():
        by_row = np.split(matrix[-size * calls :], calls)
        by_column = [np.array(rows.T, order="C") for rows in by_row]
        gap = max(np.abs(our_scores(a) - their_scores(b)).max() for a, b in zip(by_column, by_row, strict=True))
        rounds = [(_timed(our_scores, by_column), _timed(their_scores, by_row)) for _ in range(_ROUNDS)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        timings[size] = TreeTiming(ours, theirs, float(gap))
    return timings


def _timed(score: Callable[[Array], Array], inputs: list[Array]) -> float:
    start = time.perf_counter()
    for each in inputs:
        score(each)
    return (time.perf_counter() - start) / len(inputs) * 1e6
