"""Runs a trial: trains one model on one split as `train` does, and scores the test rows as a worker does."""

import hashlib
import time
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from fraudstream.evaluation.bootstrap import evaluate, precision_recall
from fraudstream.evaluation.comparison.splits import Split
from fraudstream.evaluation.inspection import importance, latency_ms, training_notes
from fraudstream_core.atomic import write_atomically
from fraudstream_retrainer.training.baselines.pipelines import best_f1
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import Array
from fraudstream_scorer.model.model import Model

Metrics = dict[str, Any]

_TOP_CARDS, _EXPLAINED_ROWS = 100, 100
# The traffic sample only sets the alert threshold, which a comparison does not use, so it can be small.
_TRAFFIC_ROWS = 2_000


def run_trial(trainer: Trainer, split: Split) -> Metrics:
    """Returns the trial's metrics. Those that need a threshold use the one with the best F1 on the validation rows."""
    began = time.perf_counter()
    trained = trainer.train(split.train, split.as_of_ms, traffic_rows=_TRAFFIC_ROWS, held_out=split.held_out)
    seconds, model, training = time.perf_counter() - began, Model(trained.bundle), trained.bundle.manifest.training
    assert trained.validation
    validation = trained.validation.examples
    threshold = best_f1(validation.is_fraud, trained.validation.scores, validation.weight)[1]
    scores = model.scores(model.matrix(split.test))
    outcomes = replace(split.outcomes, scores=scores, alerted=scores >= threshold)
    evenly_spaced = np.linspace(0, len(scores) - 1, _EXPLAINED_ROWS, dtype=int)
    explained = np.r_[np.argsort(-scores)[:_EXPLAINED_ROWS], evenly_spaced]
    return evaluate(outcomes, _TOP_CARDS) | {
        "validation_average_precision": training.validation["average_precision"],
        "threshold": threshold,
        "training_seconds": seconds,
        "latency_ms_1_row": latency_ms(model, split.test, 1),
        "latency_ms_1000_rows": latency_ms(model, split.test, 1000),
        "importance": importance(model, split.test.take(explained)),
        "exact_reasons": model.explains_exactly,
        "sampled": bool(training.params.get("sampled")),
        "notes": training_notes(training.params),
        "recipe": training.params,
        "curve": precision_recall(outcomes),
    }


class TrialCache:
    """Keeps finished trials on disk, each under a hash of its data and settings, so that a comparison can resume."""

    def __init__(self, folder: Path, split: Split, *matrices: Array) -> None:
        self._folder, self._digest = folder, hashlib.sha256(version("fraudstream").encode())
        train, tested = split.train, vars(split.outcomes).values()
        for array in (*matrices, train.is_fraud, train.weight, train.times, split.held_out, *tested):
            self._digest.update(array.tobytes())

    def read(self, trainer: Trainer) -> Metrics | None:
        try:
            return msgspec.json.decode(self._path(trainer).read_bytes(), type=Metrics)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def write(self, trainer: Trainer, metrics: Metrics) -> None:
        write_atomically(self._path(trainer), msgspec.json.encode(metrics, enc_hook=float))

    def _path(self, trainer: Trainer) -> Path:
        digest = self._digest.copy()
        digest.update(repr((trainer.policy, trainer.budget)).encode())
        return self._folder / f"{trainer.policy.model}-{digest.hexdigest()[:24]}.json"
