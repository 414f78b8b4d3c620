"""What a model leans on, how long it takes, and what its user should know of its training."""

import timeit
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_scorer.model.model import Model


def importance(model: Model, rows: pa.RecordBatch) -> dict[str, float]:
    """Each input's mean absolute contribution to the log-odds, largest first."""
    means = np.abs(model.contributions(model.matrix(rows))).mean(axis=1)
    return {model.inputs.names[position]: float(means[position]) for position in np.argsort(-means)}


def training_notes(recipe: dict[str, Any]) -> list[str]:
    def who(name: str) -> str:
        return "it" if name == recipe["model"] else f"its {name}"

    said = [
        f"{who(name)} learnt from a sample of {genuine:,} genuine rows and {frauds:,} frauds"
        for name, (genuine, frauds) in recipe.get("sampled", {}).items()
    ]
    said += [f"{who(name)} had enough frauds already, so none were added" for name in recipe.get("not_resampled", ())]
    if (cascade := recipe.get("cascade")) and cascade["passed_share"] == 1:
        said.append("there is no cascade, since none kept to the allowed loss of recall")
    elif cascade:
        said.append(
            f"the cascade clears {1 - cascade['passed_share']:.0%} of transactions, and changed recall on the "
            f"validation rows by {0 - 100 * cascade['recall_loss']:+.1f} points"
        )
    return said


def latency_ms(model: Model, rows: pa.RecordBatch, count: int) -> float:
    """The median time from so many rows of features to their scores."""
    batch = rows.take(np.arange(count) % len(rows))
    return 1000 * float(np.median(timeit.repeat(lambda: model.scores(model.matrix(batch)), number=1, repeat=25)))
