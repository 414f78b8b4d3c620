"""Trains a challenger without some cards, judges it on those, and if it passes fits it again on them all."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from fraudstream_retrainer.deployment.promotion import EVALUATION_MS, ChampionComparison, ComparisonResult, is_holdout
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.history import decided
from fraudstream_retrainer.training.dataset import Examples, sample_examples
from fraudstream_retrainer.training.fitted import platt
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.inference.trees import probabilities
from fraudstream_scorer.model.bundle import Bundle, Calibration, Manifest
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease

_NEWEST_MS, _NEWEST_WEIGHT = 3 * DAY_MS, 10
_WORTH_RANGE = 0.25, 8
_TRIAL_ROWS = 100_000
# The trial needs no threshold, so the challenger gets only a rough one.
_ROUGH_TRAFFIC_ROWS = 4_000
_MIN_FRAUDS_TO_CALIBRATE = 30
# The first model may have stopped early on fraud that was easy to learn.
_MIN_ROUNDS = 100


def train_challenger(
    trainer: Trainer, champion: LoadedRelease, now_ms: int, progress: RetrainerState, urgent: bool
) -> tuple[Bundle, ComparisonResult]:
    examples = _sound(trainer.examples(now_ms), progress, urgent)
    matured_ms = int(examples.times[~examples.is_fraud].max(initial=0))
    recent = recent_examples(trainer, matured_ms - EVALUATION_MS, now_ms, progress, urgent)
    trial = ChampionComparison.of(recent[is_holdout(recent.rows, 0)], champion)
    if urgent:
        examples = replace(examples, weight=examples.weight * _emphasis(examples, matured_ms))

    manifest = champion.model.bundle.manifest
    if rounds := manifest.training.params.get("rounds"):
        recipe = manifest.training.params | {"rounds": max(rounds, _MIN_ROUNDS)}
        manifest = structs.replace(manifest, training=structs.replace(manifest.training, params=recipe))
    rest = examples[~is_holdout(examples.rows, matured_ms - EVALUATION_MS)]
    challenger = Model(trainer.train(rest, now_ms, recipe=manifest, traffic_rows=_ROUGH_TRAFFIC_ROWS).bundle)
    if not (judgement := trial.judge(challenger)).passed:
        return challenger.bundle, judgement
    manifest = _recalibrated(trainer, challenger, trial.examples[trial.examples.times <= matured_ms])
    return trainer.train(examples, now_ms, recipe=manifest).bundle, judgement


def recent_examples(
    trainer: Trainer, start_ms: int, now_ms: int, progress: RetrainerState, urgent: bool = True
) -> Examples:
    """To judge models on."""
    return _sound(sample_examples(trainer.history, start_ms, now_ms, _TRIAL_ROWS), progress, urgent)


def _emphasis(examples: Examples, matured_ms: int) -> Array:
    """The newest misses count most. New fraud also crowds the alert budget, so cheap frauds must give way first."""
    frauds, amounts = examples.is_fraud, to_numpy(examples.rows["amount"]).clip(0.01)
    missed = frauds & (examples.times > matured_ms - _NEWEST_MS) & decided(examples.rows, "allow")
    worth = (amounts / np.median(amounts[frauds])).clip(*_WORTH_RANGE)
    return np.where(frauds, worth, 1) * np.where(missed, _NEWEST_WEIGHT, 1)


def _sound(examples: Examples, progress: RetrainerState, urgent: bool) -> Examples:
    """Never a day with a broken field. Rows whose windows still hold one are kept only when it cannot wait."""
    days = examples.times // DAY_MS * DAY_MS
    spoilt = np.isin(days, progress.broken_days)
    for span in progress.spoilt:
        if not (urgent and span.end_ms + EVALUATION_MS > progress.fraud_changed_at_ms > span.start_ms):
            spoilt |= (days >= span.start_ms) & (days < span.end_ms)
    return examples[~spoilt] if spoilt.any() else examples


def _recalibrated(trainer: Trainer, model: Model, unseen: Examples) -> Manifest:
    """The model's manifest, with the calibration and the decline threshold that the held-out cards bear out."""
    manifest = model.bundle.manifest
    if unseen.frauds < _MIN_FRAUDS_TO_CALIBRATE or unseen.is_fraud.all():
        return manifest
    log_odds = model.log_odds(model.matrix(unseen.rows))
    (slope, intercept), old = structs.astuple(platt(log_odds, unseen.is_fraud, unseen.weight)), manifest.calibration
    if slope <= 0.1:
        return manifest
    decline = trainer.budget.decline_threshold(
        probabilities(log_odds, slope, intercept), unseen.weight, unseen.is_fraud
    )
    return structs.replace(
        manifest,
        calibration=Calibration(slope * old.slope, slope * old.intercept + intercept),
        thresholds=structs.replace(manifest.thresholds, decline=decline or manifest.thresholds.decline),
    )
