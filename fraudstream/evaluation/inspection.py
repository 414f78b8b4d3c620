"""Describes a trained model: the importance of its inputs, its latency, and notes on its training."""

import timeit
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_scorer.model.model import Model


def importance(model: Model, rows: pa.RecordBatch) -> dict[str, float]:
    """Returns each input's mean absolute contribution to the log-odds, largest first."""
    means = np.abs(model.contributions(model.matrix(rows))).mean(axis=1)
    return {model.inputs.names[position]: float(means[position]) for position in np.argsort(-means)}


def training_notes(details: dict[str, Any]) -> list[str]:
    """Returns sentences on the sampling, resampling and cascade that a manifest's training details record."""
    notes, subjects = [], {details.get("model"): "it"}
    for name, (genuine, frauds) in details.get("sampled", {}).items():
        subject = subjects.get(name, f"its {name}")
        notes.append(f"{subject} learnt from a sample of {genuine:,} genuine rows and {frauds:,} frauds")
    for name in details.get("not_resampled", ()):
        notes.append(f"{subjects.get(name, f'its {name}')} had enough frauds already, so none were added")
    if (cascade := details.get("cascade")) and cascade["passed_share"] == 1:
        notes.append("there is no cascade, since none kept to the allowed loss of recall")
    elif cascade:
        notes.append(
            f"the cascade clears {1 - cascade['passed_share']:.0%} of transactions, and changed recall on the "
            f"validation rows by {0 - 100 * cascade['recall_loss']:+.1f} points"
        )
    return notes


def latency_ms(model: Model, rows: pa.RecordBatch, count: int) -> float:
    """Returns the median time to score `count` rows of features."""
    batch = rows.take(np.arange(count) % len(rows))
    return 1000 * float(np.median(timeit.repeat(lambda: model.scores(model.matrix(batch)), number=1, repeat=25)))
