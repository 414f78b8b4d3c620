"""Trains a challenger, and compares it with the champion by the frauds caught at equal false alarms."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.history import card_hashes, decided
from fraudstream_retrainer.training.dataset import CannotTrain, Examples, is_holdout, sample_examples, was_computed
from fraudstream_retrainer.training.fitted import platt_scaling
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.events import ACTIONS
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.bundle import Bundle, Calibration, Manifest
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease

EVALUATION_MS = 21 * DAY_MS
# Two equally good models differ by about this much on a few weeks of frauds.
_TOLERANCE = 0.95
_MIN_FRAUDS = 5
# High, since the test is repeated daily.
_SIGNIFICANT_Z = 3
_NEWEST_MS, _NEWEST_WEIGHT = 3 * DAY_MS, 10
_AMOUNT_WEIGHT_RANGE = 0.25, 8
_EVALUATION_ROWS = 100_000
# The comparison needs no threshold, so the challenger gets only a rough one.
_ROUGH_TRAFFIC_ROWS = 4_000
_MIN_FRAUDS_TO_CALIBRATE = 30
# The first model may have stopped early on fraud that was easy to learn.
_MIN_ROUNDS = 100


@dataclass(frozen=True)
class ComparisonResult:
    passed: bool
    why: str


@dataclass(frozen=True)
class ChampionComparison:
    """Labelled examples and the champion's alerts on them, against which challengers are tested."""

    examples: Examples
    champion: str
    alerted: Array

    @classmethod
    def of(cls, examples: Examples, champion: LoadedRelease) -> "ChampionComparison":
        """Scores the examples with the champion. For rows that it trained on, the archived decision is used."""
        model, rows = champion.model, examples.rows
        unseen = (examples.times > model.last_event_ms) & was_computed(rows, model.features.names)
        alerted = decided(rows, "review", "decline")
        alerted = np.where(unseen, model.scores(model.matrix(rows)) >= champion.release.thresholds.review, alerted)
        by_rule = to_numpy(rows["decided_by"].is_valid()) if "decided_by" in rows.schema.names else np.False_
        usable = unseen | (decided(rows, *ACTIONS) & ~by_rule)
        if (examples := examples[usable]).frauds < _MIN_FRAUDS or examples.is_fraud.all():
            raise CannotTrain("too few frauds have been reported of late to judge another model")
        return cls(examples, model.version, alerted[usable])

    def no_worse(self, challenger: Model) -> ComparisonResult:
        """Passes a challenger that beats chance and catches about as many frauds as the champion, or more."""
        examples, caught = self.examples, self._caught(challenger)
        (old, new), (old_declines, new_declines) = (
            [int(np.count_nonzero(hits & kind)) for hits in (self.alerted, caught)]
            for kind in (examples.is_fraud & ~examples.presumed, examples.presumed)
        )
        why = f"caught {new} of {examples.frauds} held-out frauds, and {self.champion} caught {old}"
        by_chance = self.alerted[~examples.is_fraud].mean() * len(examples.weight[examples.is_fraud])
        if new + new_declines <= 1 + by_chance + _SIGNIFICANT_Z * np.sqrt(by_chance):
            return ComparisonResult(False, f"{why}; that is no better than chance, so the labels may be broken")
        if new_declines < _TOLERANCE * old_declines:
            let_through = old_declines - new_declines
            return ComparisonResult(False, f"{why}, but it let through {let_through} payments now declined")
        return ComparisonResult(new >= int(_TOLERANCE * old), why)

    def clearly_better(self, challenger: Model) -> ComparisonResult:
        """Passes a challenger that catches significantly more. The test pairs by card, as its frauds correlate."""
        frauds = self.examples.is_fraud & ~self.examples.presumed
        old, new = self.alerted[frauds], self._caught(challenger)[frauds]
        _, card = np.unique(card_hashes(self.examples.rows)[frauds], return_inverse=True)
        gains = np.bincount(card, new.astype(int) - old)
        clear = gains.sum() > _SIGNIFICANT_Z * np.sqrt(np.square(gains).sum()) and old.sum() < _TOLERANCE * new.sum()
        why = f"{challenger.version} catches {new.sum()} of {len(new)} recent frauds, and {self.champion} {old.sum()}"
        return ComparisonResult(bool(clear), why)

    def _caught(self, model: Model) -> Array:
        scores, genuine = model.scores(model.matrix(self.examples.rows)), ~self.examples.is_fraud
        false_alarms = np.count_nonzero(self.alerted & genuine)
        return scores > np.sort(scores[genuine])[::-1][: false_alarms + 1][-1]


def train_challenger(
    trainer: Trainer, champion: LoadedRelease, now_ms: int, state: RetrainerState, urgent: bool
) -> tuple[Bundle, ComparisonResult]:
    """Trains without the holdout cards and tests on those. A challenger that passes is refitted on all cards."""
    from fraudstream_retrainer.training.discovery.selection import add_windows

    manifest, policy = champion.model.bundle.manifest, trainer.policy
    exclude = tuple(dict.fromkeys(policy.exclude + manifest.exclude))
    policy = policy.model_copy(update={"discover": policy.discover and manifest.discover, "exclude": exclude})
    examples = _without_excluded(trainer.examples(now_ms), state, urgent)
    trainer = add_windows(replace(trainer, policy=policy), examples)
    examples = trainer.completed(examples)
    matured_ms = int(examples.times[~examples.is_fraud].max(initial=0))
    recent = recent_examples(trainer, matured_ms - EVALUATION_MS, now_ms, state, urgent)
    comparison = ChampionComparison.of(recent[is_holdout(recent.rows)], champion)
    if urgent:
        examples = replace(examples, weight=examples.weight * _urgent_weights(examples, matured_ms))

    if rounds := manifest.training.params.get("rounds"):
        params = manifest.training.params | {"rounds": max(rounds, _MIN_ROUNDS)}
        manifest = structs.replace(manifest, training=structs.replace(manifest.training, params=params))
    rest = examples[~is_holdout(examples.rows, matured_ms - EVALUATION_MS)]
    challenger = Model(trainer.train(rest, now_ms, template=manifest, traffic_rows=_ROUGH_TRAFFIC_ROWS).bundle)
    if not (result := comparison.no_worse(challenger)).passed:
        return challenger.bundle, result
    manifest = _recalibrated(trainer, challenger, comparison.examples[comparison.examples.times <= matured_ms])
    return trainer.train(examples, now_ms, template=manifest).bundle, result


def recent_examples(trainer: Trainer, start_ms: int, now_ms: int, state: RetrainerState, urgent: bool) -> Examples:
    """Returns labelled examples from `start_ms` on which to compare models."""
    examples = sample_examples(trainer.history, start_ms, now_ms, _EVALUATION_ROWS)
    return trainer.completed(_without_excluded(examples, state, urgent))


def _urgent_weights(examples: Examples, matured_ms: int) -> Array:
    """Returns weights that favour the newest missed frauds, and large amounts since the alert budget is limited."""
    frauds, amounts = examples.is_fraud, to_numpy(examples.rows["amount"]).clip(0.01)
    missed = frauds & (examples.times > matured_ms - _NEWEST_MS) & decided(examples.rows, "allow")
    by_amount = (amounts / np.median(amounts[frauds])).clip(*_AMOUNT_WEIGHT_RANGE)
    return np.where(frauds, by_amount, 1) * np.where(missed, _NEWEST_WEIGHT, 1)


def _without_excluded(examples: Examples, state: RetrainerState, urgent: bool) -> Examples:
    """Drops days with a broken field, and days whose windows include one, unless a change in fraud needs those."""
    days = examples.times // DAY_MS * DAY_MS
    excluded = np.isin(days, state.broken_days)
    for span in state.excluded_ranges:
        if not (urgent and span.end_ms + EVALUATION_MS > state.fraud_changed_at_ms > span.start_ms):
            excluded |= (days >= span.start_ms) & (days < span.end_ms)
    return examples[~excluded] if excluded.any() else examples


def _recalibrated(trainer: Trainer, model: Model, unseen: Examples) -> Manifest:
    """Returns the model's manifest, with its calibration and decline threshold refitted on the holdout cards."""
    manifest = model.bundle.manifest
    if unseen.frauds < _MIN_FRAUDS_TO_CALIBRATE or unseen.is_fraud.all():
        return manifest
    log_odds = model.log_odds(model.matrix(unseen.rows))
    old, new = manifest.calibration, platt_scaling(log_odds, unseen.is_fraud, unseen.weight)
    if new.slope <= 0.1:
        return manifest
    decline = trainer.budget.decline_threshold(new.scores(log_odds), unseen.weight, unseen.is_fraud)
    calibration = Calibration(new.slope * old.slope, new.slope * old.intercept + new.intercept)
    thresholds = structs.replace(manifest.thresholds, decline=decline or manifest.thresholds.decline)
    return structs.replace(manifest, calibration=calibration, thresholds=thresholds)
