"""The retrainer: at the end of each day it reports merchant risk and drift, and answers as its policy says."""

import logging

from msgspec import Struct

from fraudstream_retrainer.challenge import challenge, recent_examples
from fraudstream_retrainer.diagnosis import Diagnostician
from fraudstream_retrainer.drift import WEEK_MS, DriftPolicy
from fraudstream_retrainer.examples import CannotTrain, Examples
from fraudstream_retrainer.online import OnlineLearner, uncorrected
from fraudstream_retrainer.progress import Probation, Progress
from fraudstream_retrainer.promotion import TRIAL_MS, Trial, held_out
from fraudstream_retrainer.registry import ROLLED_BACK, Entry, Registry
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.tallies import MerchantReporter
from fraudstream_retrainer.thresholds import budgeted
from fraudstream_retrainer.training import Trainer
from fraudstream_schemas.control import ControlRecord, Release, Thresholds, in_chunks
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.time import DAY_MS, day_start, to_date, to_datetime, to_ms
from fraudstream_scorer.bundle import Bundle
from fraudstream_scorer.model import Model
from fraudstream_scorer.releases import InForce, new_release

__all__ = ["DayClose", "Progress", "RetrainPolicy", "Retrainer", "merchant_snapshot", "release_records"]

log = logging.getLogger(__name__)

ONLINE = "online"


class DayClose(Struct):
    """What a day's end gave rise to."""

    control: list[ControlRecord] = []
    drift: list[DriftReport] = []
    entries: list[Entry] = []


def release_records(
    bundle: Bundle, effective_from_ms: int | None, why: str, thresholds: Thresholds | None = None
) -> list[ControlRecord]:
    release = new_release(bundle.version, thresholds or bundle.manifest.thresholds, effective_from_ms, why)
    return [*in_chunks(release.blob, bundle.zipped()), release]


class Retrainer:
    def __init__(
        self,
        trainer: Trainer,
        registry: Registry,
        policy: RetrainPolicy,
        drift: DriftPolicy,
        progress: Progress,
    ) -> None:
        self.progress = progress
        self._trainer, self._registry, self._policy = trainer, registry, policy
        self._merchants = MerchantReporter(trainer.history)
        self._diagnostician = Diagnostician(drift, trainer.history, progress)
        self._learner: OnlineLearner | None = None
        self._predecessor: Model | None = None

    def close_day(self, now_ms: int, champion: InForce | None) -> DayClose:
        """All that it publishes takes effect from the time that it closes, and rests on what was known before.

        Past midnight, it only brings merchant risk up to date.
        """
        close, since_ms = DayClose(), self.progress.closed_until_ms
        self.progress.closed_until_ms = max(now_ms, since_ms)
        if (midnight_ms := day_start(now_ms)) > since_ms:
            close = self._at_midnight(day_start(since_ms), midnight_ms, champion)
        if now_ms > max(since_ms, midnight_ms) and self._merchants.has_news(now_ms):
            close.control += self._merchant_changes(now_ms)
        return close

    def _merchant_changes(self, now_ms: int) -> list[ControlRecord]:
        return self._merchants.report(now_ms) if uses_merchants(self._trainer.features) else []

    def _at_midnight(self, since_ms: int, now_ms: int, champion: InForce | None) -> DayClose:
        close = DayClose(self._merchant_changes(now_ms))
        # A model is left alone for its first day, since it would only be compared with its own reference.
        if champion is None or now_ms < (trained_ms := to_ms(champion.model.bundle.manifest.training.as_of)) + DAY_MS:
            return close

        close.drift.append(report := self._diagnostician.report(champion.model, max(since_ms, trained_ms), now_ms))
        if report.kind:
            report.response = self._policy.response(report.kind) or f"none under the policy {self._policy.policy}"
        if report.kind == "field broke":
            return close
        if self._registry.pinned:
            report.response = report.response and "keep the thresholds to the budget; the model is pinned"
        elif replacement := self._replacement(now_ms, champion, report, close.entries):
            close.control += replacement
            return close
        close.control += self._keep_to_budget(now_ms, champion)
        return close

    def _replacement(
        self, now_ms: int, champion: InForce, report: DriftReport, entries: list[Entry]
    ) -> list[ControlRecord]:
        """The release of another model, if one is called for and proves itself."""
        if rollback := self._rollback(now_ms, champion):
            log.warning("On %s, %s was %s", to_date(now_ms), champion.model.version, _why(rollback))
            report.response = "; ".join(filter(None, (_why(rollback), report.response)))
            return rollback
        progress, trained_ms = self.progress, to_ms(champion.model.bundle.manifest.training.as_of)
        trigger = self._policy.trigger(now_ms, trained_ms, self._trainer.history.label_delay_ms, report, progress)
        if trigger is None:
            return self._correction(now_ms, champion, entries) if self._policy.online else []
        progress.attempted_at_ms = now_ms
        progress.answers_due_ms = [due_ms for due_ms in progress.answers_due_ms if due_ms > now_ms]
        try:
            bundle, judgement = challenge(self._trainer, champion, now_ms, progress, trigger.urgent)
        except CannotTrain as error:
            log.warning("No retraining on %s (%s): %s", to_date(now_ms), trigger.why, error)
            return []
        # Training takes a while, and someone may have pinned the model meanwhile.
        why = "the live model was pinned" if (pinned := self._registry.pinned) else judgement.why
        entries.append(Entry(bundle.version, to_datetime(now_ms), trigger.why, judgement.passed and not pinned, why))
        self._registry.save(bundle, merchant_snapshot(self._trainer, now_ms))
        if not entries[-1].promoted:
            return []
        progress.days_drifted = 0
        return self._promotion(now_ms, champion, bundle, trigger.why)

    def _promotion(
        self, now_ms: int, champion: InForce, bundle: Bundle, why: str, thresholds: Thresholds | None = None
    ) -> list[ControlRecord]:
        self._registry.keep(champion.model.bundle)
        self._predecessor = champion.model
        until_ms = now_ms + self._trainer.history.label_delay_ms + TRIAL_MS
        self.progress.probation = Probation(
            bundle.version, champion.model.version, champion.release.thresholds, until_ms
        )
        return release_records(bundle, now_ms, why, thresholds)

    def _rollback(self, now_ms: int, champion: InForce) -> list[ControlRecord]:
        """Judges the live model against the one that it replaced, on payments that neither has trained on."""
        probation = self.progress.probation
        if not probation or probation.model != champion.model.version or now_ms > probation.until_ms:
            return []
        try:
            trial = Trial.of(self._unseen(now_ms, champion), champion)
            if not (predecessor := self._predecessor) or predecessor.version != probation.predecessor:
                predecessor = self._predecessor = Model(self._registry.saved(probation.predecessor))
        except CannotTrain:
            return []
        except BadBundle as error:
            log.warning("%s cannot be judged against its predecessor: %s", champion.model.version, error)
            self.progress.probation = None
            return []
        if not (judgement := trial.clearly_better(predecessor)).passed:
            return []
        self.progress.probation, self.progress.attempted_at_ms = None, now_ms
        thresholds = budgeted(self._trainer, self.progress, now_ms, predecessor, probation.thresholds)[0]
        return release_records(predecessor.bundle, now_ms, f"{ROLLED_BACK}: {judgement.why}", thresholds)

    def _correction(self, now_ms: int, champion: InForce, entries: list[Entry]) -> list[ControlRecord]:
        """The release of what the online learner has learnt, if that is clearly better than what is live."""
        base = uncorrected(champion.model.bundle)
        if not self._learner or self._learner.base.version != base.version:
            self._learner = OnlineLearner(self._trainer.history, base)
        self._learner.learn_until(now_ms, self.progress.broken_days)
        rival = Model(self._learner.bundle())
        try:
            unseen = self._unseen(now_ms, champion)
            judgement = Trial.of(unseen[held_out(unseen.rows, 0)], champion).clearly_better(rival)
        except CannotTrain:
            return []
        if not judgement.passed or now_ms < self.progress.repaired_at_ms + WEEK_MS:
            return []
        thresholds = budgeted(self._trainer, self.progress, now_ms, rival, champion.release.thresholds)[0]
        self._registry.save(rival.bundle, merchant_snapshot(self._trainer, now_ms))
        entries.append(Entry(rival.version, to_datetime(now_ms), ONLINE, True, judgement.why))
        return self._promotion(now_ms, champion, rival.bundle, ONLINE, thresholds)

    def _unseen(self, now_ms: int, champion: InForce) -> Examples:
        trained_until_ms = to_ms(champion.model.bundle.manifest.training.last_event)
        start_ms = max(trained_until_ms + 1, now_ms - self._trainer.history.label_delay_ms - TRIAL_MS)
        return recent_examples(self._trainer, start_ms, now_ms, self.progress)

    def _keep_to_budget(self, now_ms: int, champion: InForce) -> list[ControlRecord]:
        thresholds, why = budgeted(self._trainer, self.progress, now_ms, champion.model, champion.release.thresholds)
        unchanged = thresholds == champion.release.thresholds
        return [] if unchanged else release_records(champion.model.bundle, now_ms, why, thresholds)


def _why(release: list[ControlRecord]) -> str:
    return next(record.why for record in release if isinstance(record, Release))


def uses_merchants(features: list[str]) -> bool:
    return any(name.startswith("merchant_") for name in features)


def merchant_snapshot(trainer: Trainer, now_ms: int) -> list[ControlRecord]:
    """The whole of merchant risk, for a bundle to carry."""
    return MerchantReporter(trainer.history).report(now_ms) if uses_merchants(trainer.features) else []
