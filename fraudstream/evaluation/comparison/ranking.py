"""Runs every candidate model on every split, and ranks the results."""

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
    # For each candidate, its metrics by the split's name.
    trials: dict[TrainingPolicy, dict[str, Metrics]] = field(default_factory=dict)
    failures: list[dict[str, str]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    profile: InputProfile | None = None

    def results(self) -> list[Metrics]:
        """Returns each candidate's metrics, best first."""
        rows = [_describe(each) | _mean_over_splits(list(trials.values())) for each, trials in self.trials.items()]
        return sorted(rows, key=lambda row: -row["average_precision"])

    def chosen(self) -> list[dict[str, Any]]:
        """Returns, for each split, the candidate that did best on the validation rows, with its test metrics."""
        rows = []
        for split in (each["split"] for each in self.splits):
            if results := {candidate: trials[split] for candidate, trials in self.trials.items() if split in trials}:
                candidate, metrics = max(results.items(), key=lambda result: result[1]["validation_average_precision"])
                tested = {name: metrics[name] for name in ("average_precision", "auc_roc")}
                rows.append({"split": split} | _describe(candidate) | tested)
        return rows


def _describe(candidate: TrainingPolicy) -> dict[str, str]:
    imbalance = candidate.imbalance or ("searched" if candidate.is_default else "none")
    return {"model": candidate.model, "imbalance": imbalance}


def compare(
    splits: Iterable[Split],
    candidates: Sequence[TrainingPolicy],
    folder: Path,
    resume: bool = True,
    on_trials: Callable[[int], None] = lambda count: None,
) -> Comparison:
    comparison = Comparison()
    for split in splits:
        trainer = split.trainer
        inputs, left_out = choose_inputs(split.train, trainer.features, trainer.policy.exclude)
        matrices = [InputReader(inputs).matrix(rows) for rows in (split.train.rows, split.test)]
        cache = TrialCache(folder, split, np.array(inputs.names), *matrices)
        comparison.left_out |= split.left_out | left_out
        comparison.profile = comparison.profile or profile_inputs(inputs.names, matrices[0], split.train)
        comparison.splits.append(_sizes(split))
        for candidate in candidates:
            title = "{model}, imbalance {imbalance}, {}".format(split.name, **_describe(candidate))
            try:
                policy = candidate.model_copy(update={"exclude": trainer.policy.exclude})
                metrics = _cached_or_run(replace(trainer, policy=policy), split, cache, resume, title)
                comparison.trials.setdefault(candidate, {})[split.name] = metrics
            except Exception as error:  # Whatever a library does to one model, the others' results stand.
                why = str(error) if isinstance(error, FraudstreamError) else f"{type(error).__name__}: {error}"
                log.error("%s failed: %s", title, why)
                comparison.failures.append(_describe(candidate) | {"split": split.name, "why": why})
            on_trials(1)
    if not comparison.trials:
        raise CannotTrain(f"No model could be trained. {comparison.failures[0]['why']}")
    return comparison


def _cached_or_run(trainer: Trainer, split: Split, cache: TrialCache, resume: bool, title: str) -> Metrics:
    if resume and (metrics := cache.read(trainer)):
        how = "resumed from an earlier run"
    else:
        cache.write(trainer, metrics := run_trial(trainer, split))
        how = f"trained in {metrics['training_seconds']:.0f} s"
    log.info("%s: average precision %.3f, %s", title, metrics["average_precision"], "; ".join([how, *metrics["notes"]]))
    return metrics


def _sizes(split: Split) -> dict[str, Any]:
    return {
        "split": split.name,
        "training_rows": round(split.train.weight.sum()),
        "training_frauds": split.train.frauds,
        "test_rows": len(split.test),
        "test_frauds": int(split.outcomes.is_fraud.sum()),
    }


def _mean_over_splits(trials: list[Metrics]) -> Metrics:
    """Returns each metric's mean with a 95% interval. Anything else, such as a curve, is the first split's."""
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
    matrices = [each["confusion_matrix"] for each in trials]
    return pooled | {"confusion_matrix": {cell: sum(each[cell] for each in matrices) for cell in matrices[0]}}
