"""Compares a challenger with the champion, by the frauds that each catches at the same number of false alarms."""

from dataclasses import dataclass

import numpy as np

from fraudstream_retrainer.store.history import card_hashes, decided
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.events import ACTIONS
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease

EVALUATION_MS = 21 * DAY_MS
# Two equally good models differ by about this much on a few weeks of frauds.
_TOLERANCE = 0.95
_MIN_FRAUDS = 5
# High, since the test is repeated daily.
_SIGNIFICANT_Z = 3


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
        unseen = examples.times > model.last_event_ms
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
            return ComparisonResult(
                False, f"{why}, but it let through {old_declines - new_declines} payments now declined"
            )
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
