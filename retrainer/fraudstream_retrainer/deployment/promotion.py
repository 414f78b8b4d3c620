"""Whether one model may replace another. Models are compared at the same number of false alarms."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fraudstream_retrainer.store.history import card_hashes, decided
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.events import ACTIONS
from fraudstream_schemas.time import DAY_MS, to_ms
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease

EVALUATION_MS = 21 * DAY_MS
_HELD_OUT_CARDS = 0.3
# Two equally good models differ by about this much on a few weeks of frauds.
_TOLERANCE = 0.95
_MIN_FRAUDS = 5
# Standard deviations beyond chance. It is asked daily, so the bar is high.
_CLEARLY = 3


@dataclass(frozen=True)
class ComparisonResult:
    passed: bool
    why: str


def is_holdout(rows: pa.RecordBatch, since_ms: int) -> Array:
    """Some of the cards, over the newest days. Holding out those days whole would hide new fraud from a challenger."""
    return (times_ms(rows) >= since_ms) & (((card_hashes(rows) >> 32) & 0xFFFF) < _HELD_OUT_CARDS * 0x10000)


@dataclass(frozen=True)
class ChampionComparison:
    """Examples, and which of them the champion alerts on."""

    examples: Examples
    champion: str
    alerted: Array

    @classmethod
    def of(cls, examples: Examples, champion: LoadedRelease) -> "ChampionComparison":
        """A row that the champion has trained on would flatter it, so there the decision made at the time stands in."""
        model, rows = champion.model, examples.rows
        unseen = examples.times > to_ms(model.bundle.manifest.training.last_event)
        alerted = decided(rows, "review", "decline")
        alerted = np.where(unseen, model.scores(model.matrix(rows)) >= champion.release.thresholds.review, alerted)
        by_rule = to_numpy(rows["decided_by"].is_valid()) if "decided_by" in rows.schema.names else np.False_
        usable = unseen | (decided(rows, *ACTIONS) & ~by_rule)
        if (examples := examples[usable]).frauds < _MIN_FRAUDS or examples.is_fraud.all():
            raise CannotTrain("too few frauds have been reported of late to judge another model")
        return cls(examples, model.version, alerted[usable])

    def judge(self, challenger: Model) -> ComparisonResult:
        examples, caught = self.examples, self._caught(challenger)
        (old, new), (old_declines, new_declines) = (
            [int(np.count_nonzero(hits & kind)) for hits in (self.alerted, caught)]
            for kind in (examples.is_fraud & ~examples.presumed, examples.presumed)
        )
        why = f"caught {new} of {examples.frauds} held-out frauds, and {self.champion} caught {old}"
        by_luck = self.alerted[~examples.is_fraud].mean() * len(examples.weight[examples.is_fraud])
        if new + new_declines <= 1 + by_luck + _CLEARLY * np.sqrt(by_luck):
            return ComparisonResult(False, f"{why}; that is no better than chance, so the labels may be broken")
        if new_declines < _TOLERANCE * old_declines:
            return ComparisonResult(
                False, f"{why}, but it let through {old_declines - new_declines} payments now declined"
            )
        return ComparisonResult(new >= int(_TOLERANCE * old), why)

    def clearly_better(self, rival: Model) -> ComparisonResult:
        """A paired test over cards, since the frauds of one card are caught or missed together."""
        frauds = self.examples.is_fraud & ~self.examples.presumed
        old, new = self.alerted[frauds], self._caught(rival)[frauds]
        _, card = np.unique(card_hashes(self.examples.rows)[frauds], return_inverse=True)
        gains = np.bincount(card, new.astype(int) - old)
        clear = gains.sum() > _CLEARLY * np.sqrt(np.square(gains).sum()) and old.sum() < _TOLERANCE * new.sum()
        why = f"{rival.version} catches {new.sum()} of {len(new)} recent frauds, and {self.champion} {old.sum()}"
        return ComparisonResult(bool(clear), why)

    def _caught(self, model: Model) -> Array:
        scores, genuine = model.scores(model.matrix(self.examples.rows)), ~self.examples.is_fraud
        false_alarms = np.count_nonzero(self.alerted & genuine)
        return scores > np.sort(scores[genuine])[::-1][: false_alarms + 1][-1]
