"""Every entrant on every split, and the table that they make."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import stats

from fraudstream.evaluation.comparison.input_profile import InputProfile, profile_inputs
from fraudstream.evaluation.comparison.splits import Split
from fraudstream.evaluation.comparison.trials import Metrics, TrialCache, run_trial
from fraudstream_retrainer.training.dataset import CannotTrain
from fraudstream_retrainer.training.feature_selection import choose_inputs
from fraudstream_retrainer.training.trainer import Trainer, TrainingPolicy
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_scorer.model.inputs import InputReader

log = logging.getLogger(__name__)


@dataclass
class Comparison:
    # For each split, its name and sizes.
    splits: list[dict[str, Any]] = field(default_factory=list)
    # For each entrant, its figures by the split's name.
    trials: dict[TrainingPolicy, dict[str, Metrics]] = field(default_factory=dict)
    failures: list[dict[str, str]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    survey: InputProfile | None = None

    def results(self) -> list[Metrics]:
        """Best first. Over several splits a figure is their mean, and an interval is that of the mean."""
        rows = [named(entrant) | _pooled(list(trials.values())) for entrant, trials in self.trials.items()]
        return sorted(rows, key=lambda row: -row["average_precision"])

    def chosen(self) -> list[dict[str, Any]]:
        """For each split, the entrant that did best on its validation rows, and how it then did on its test rows."""
        rows = []
        for split in (each["split"] for each in self.splits):
            if rivals := {entrant: trials[split] for entrant, trials in self.trials.items() if split in trials}:
                entrant, figures = max(rivals.items(), key=lambda rival: rival[1]["validation_average_precision"])
                rows.append(
                    {"split": split} | named(entrant) | {n: figures[n] for n in ("average_precision", "auc_roc")}
                )
        return rows


def named(entrant: TrainingPolicy) -> dict[str, str]:
    return {"model": entrant.model, "imbalance": entrant.imbalance or ("searched" if entrant.is_default else "none")}


def compare(
    trainer: Trainer,
    splits: Iterable[Split],
    entrants: Sequence[TrainingPolicy],
    folder: Path,
    resume: bool = True,
    on_trials: Callable[[int], None] = lambda count: None,
) -> Comparison:
    comparison = Comparison()
    for split in splits:
        inputs, left_out = choose_inputs(split.train, trainer.features)
        matrices = [InputReader(inputs).matrix(rows) for rows in (split.train.rows, split.test)]
        notebook = TrialCache(folder, split, np.array(inputs.names), *matrices)
        comparison.left_out |= left_out
        comparison.survey = comparison.survey or profile_inputs(inputs.names, matrices[0], split.train)
        comparison.splits.append(_sizes(split))
        for entrant in entrants:
            title = "{model}, imbalance {imbalance}, {}".format(split.name, **named(entrant))
            try:
                figures = _resumed_or_run(replace(trainer, policy=entrant), split, notebook, resume, title)
                comparison.trials.setdefault(entrant, {})[split.name] = figures
            except Exception as error:  # Whatever a library does to one model, the others' results stand.
                why = str(error) if isinstance(error, FraudstreamError) else f"{type(error).__name__}: {error}"
                log.error("%s failed: %s", title, why)
                comparison.failures.append(named(entrant) | {"split": split.name, "why": why})
            on_trials(1)
    if not comparison.trials:
        raise CannotTrain(f"No model could be trained. {comparison.failures[0]['why']}")
    return comparison


def _resumed_or_run(trainer: Trainer, split: Split, notebook: TrialCache, resume: bool, title: str) -> Metrics:
    if resume and (figures := notebook.read(trainer)):
        how = "resumed from an earlier run"
    else:
        notebook.write(trainer, figures := run_trial(trainer, split))
        how = f"trained in {figures['training_seconds']:.0f} s"
    log.info("%s: average precision %.3f, %s", title, figures["average_precision"], "; ".join([how, *figures["notes"]]))
    return figures


def _sizes(split: Split) -> dict[str, Any]:
    return {
        "split": split.name,
        "training_rows": round(split.train.weight.sum()),
        "training_frauds": split.train.frauds,
        "test_rows": len(split.test),
        "test_frauds": int(split.outcomes.is_fraud.sum()),
    }


def _pooled(trials: list[Metrics]) -> Metrics:
    """What is no number, such as a curve, is the first split's."""
    pooled: Metrics = trials[0] | {"splits": len(trials)}
    if len(trials) == 1:
        return pooled
    numeric = [name for name, value in trials[0].items() if value is None or type(value) in (int, float, np.float64)]
    values = {name: [each[name] for each in trials if each[name] is not None] for name in numeric}
    pooled |= {name: float(np.mean(known)) if known else None for name, known in values.items()}
    pooled["intervals"] = {}
    for name in trials[0]["intervals"]:
        if (count := len(known := values[name])) > 1:
            half = float(stats.t.ppf(0.975, count - 1) * np.std(known, ddof=1) / count**0.5)
            pooled["intervals"][name] = [pooled[name] - half, pooled[name] + half]
    cells = trials[0]["confusion_matrix"]
    return pooled | {
        "confusion_matrix": {cell: sum(each["confusion_matrix"][cell] for each in trials) for cell in cells}
    }
