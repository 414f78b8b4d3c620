"""The retrainer: at the end of each day it reports merchant risk and drift, and answers as its policy says."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from msgspec import Struct

from fraudstream_retrainer.deployment.challenger import recent_examples, train_challenger
from fraudstream_retrainer.deployment.promotion import EVALUATION_MS, ChampionComparison, is_holdout
from fraudstream_retrainer.deployment.registry import ModelRecord, ModelRegistry
from fraudstream_retrainer.deployment.thresholds import adjust_thresholds, budget_overrun
from fraudstream_retrainer.drift.diagnosis import DriftMonitor
from fraudstream_retrainer.drift.monitor import WEEK_MS, DriftPolicy
from fraudstream_retrainer.merchant_stats import MerchantReporter
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.state import Probation, RetrainerState
from fraudstream_retrainer.training.attempts import counted_attempt
from fraudstream_retrainer.training.dataset import CannotTrain, Examples
from fraudstream_retrainer.training.online import OnlineLearner, uncorrected
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.control import ControlRecord, Release, Thresholds, in_chunks
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.errors import BadBundle, NewerFormat
from fraudstream_schemas.time import DAY_MS, day_start, to_date, to_datetime, to_ms
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease, new_release

log = logging.getLogger(__name__)

ONLINE = "online"
_ERROR_LENGTH = 300


class DayClose(Struct, rename={"models": "entries"}):
    """What a day's end gave rise to."""

    control: list[ControlRecord] = []
    drift: list[DriftReport] = []
    models: list[ModelRecord] = []
    # The id of the release that was live when the close began. Its own release stands only while that one does.
    replaces: str = ""
    # The steps that failed, each with its cause.
    errors: list[str] = []

    @property
    def release(self) -> Release | None:
        return next((record for record in self.control if isinstance(record, Release)), None)


def release_records(
    bundle: Bundle,
    effective_from_ms: int | None,
    why: str,
    thresholds: Thresholds | None = None,
    rollback: bool = False,
) -> list[ControlRecord]:
    release = new_release(bundle.version, thresholds or bundle.manifest.thresholds, effective_from_ms, why, rollback)
    return [*in_chunks(release.blob, bundle.zipped()), release]


@contextmanager
def _isolated(step: str, now_ms: int, close: DayClose) -> Iterator[None]:
    """A step that the data makes fail would fail again after a restart, so it is reported and the day goes on."""
    try:
        yield
    except Exception as error:
        # The operator can mend the disk or upgrade, and then loses nothing. Arrow's errors about data have no errno.
        if isinstance(error, NewerFormat) or (isinstance(error, OSError) and error.errno):
            raise
        cause = f"{type(error).__name__}: {error}".splitlines()[0][:_ERROR_LENGTH]
        close.errors.append(f"{step} failed: {cause}")
        log.exception("On %s, %s. The rest of the day's work goes on.", to_date(now_ms), close.errors[-1])


class Retrainer:
    def __init__(
        self,
        trainer: Trainer,
        registry: ModelRegistry,
        policy: RetrainPolicy,
        drift: DriftPolicy,
        progress: RetrainerState,
        attempts_file: Path | None = None,
    ) -> None:
        """`attempts_file` is for a retrainer that is started again if it dies."""
        self._attempts_file = attempts_file
        self.state, self.merchants = progress, MerchantReporter(trainer.history)
        self._trainer, self._registry, self._policy = trainer, registry, policy
        self._diagnostician = DriftMonitor(drift, trainer.history, progress)
        self._learner: OnlineLearner | None = None
        self._predecessor: Model | None = None
        self._overrunning = False

    def close_day(self, now_ms: int, champion: LoadedRelease | None) -> DayClose:
        """All that it publishes takes effect from the time that it closes, and rests on what was known before.

        Past midnight, it only brings merchant risk up to date.
        """
        close, since_ms = DayClose(), self.state.closed_until_ms
        self.state.closed_until_ms = max(now_ms, since_ms)
        if (midnight_ms := day_start(now_ms)) > since_ms:
            self.report_merchants(midnight_ms, close)
            if champion:
                self._at_midnight(day_start(since_ms), midnight_ms, champion, close)
        if now_ms > max(since_ms, midnight_ms):
            self.report_merchants(now_ms, close, only_news=True)
        return close

    def report_merchants(self, now_ms: int, close: DayClose, only_news: bool = False) -> None:
        with _isolated("merchant risk", now_ms, close):
            if uses_merchants(self._trainer.features) and (not only_news or self.merchants.has_news(now_ms)):
                close.control += self.merchants.report(now_ms)

    def _at_midnight(self, since_ms: int, now_ms: int, champion: LoadedRelease, close: DayClose) -> None:
        if champion.release.effective_from is None:
            # A person has chosen this model, so it is not the retrainer's to take back.
            self.state.probation = None
        # A model is left alone for its first day, since it would only be compared with its own reference.
        if now_ms < (trained_ms := to_ms(champion.model.bundle.manifest.training.as_of)) + DAY_MS:
            return

        window = to_datetime(now_ms - WEEK_MS), to_datetime(now_ms)
        report = DriftReport(*window, champion.model.version, 0, "alarm", None, {}, [])
        with _isolated("drift", now_ms, close):
            report = self._diagnostician.report(champion.model, max(since_ms, trained_ms), now_ms)
        with _isolated("the budget check", now_ms, close):
            report.budget_overrun = budget_overrun(self._trainer, now_ms)
        if report.budget_overrun and not self._overrunning:
            log.warning("On %s: %s", to_date(now_ms), report.budget_overrun)
        self._overrunning = bool(report.budget_overrun)
        if report.kind:
            report.response = self._policy.response(report.kind) or f"none under the policy {self._policy.policy}"
        if report.kind != "field broke":
            self._respond(now_ms, champion, report, close)
        report.errors = list(close.errors)
        close.drift.append(report)

    def _respond(self, now_ms: int, champion: LoadedRelease, report: DriftReport, close: DayClose) -> None:
        if champion.pinned:
            report.response = report.response and "keep the thresholds to the budget; the model is pinned"
        else:
            with _isolated("the rollback check", now_ms, close):
                close.control += self._rollback(now_ms, champion, report)
            if not close.release:
                with _isolated("training", now_ms, close):
                    close.control += self._replacement(now_ms, champion, report, close)
        if not close.release:
            with _isolated("setting thresholds", now_ms, close):
                close.control += self._keep_to_budget(now_ms, champion)
        if close.release:
            close.replaces = champion.release.id

    def _replacement(
        self, now_ms: int, champion: LoadedRelease, report: DriftReport, close: DayClose
    ) -> list[ControlRecord]:
        """The release of a new model, if one is called for and proves itself."""
        progress, trained_ms = self.state, to_ms(champion.model.bundle.manifest.training.as_of)
        trigger = self._policy.trigger(now_ms, trained_ms, self._trainer.history.label_delay_ms, report, progress)
        if trigger is None:
            return self._correction(now_ms, champion, close.models) if self._policy.online else []
        progress.attempted_at_ms = now_ms
        progress.answers_due_ms = [due_ms for due_ms in progress.answers_due_ms if due_ms > now_ms]
        try:
            with counted_attempt(self._attempts_file) if self._attempts_file else nullcontext():
                bundle, judgement = train_challenger(self._trainer, champion, now_ms, progress, trigger.urgent)
        except CannotTrain as error:
            log.warning("No retraining on %s (%s): %s", to_date(now_ms), trigger.why, error)
            close.errors.append(f"training failed: {error}")
            return []
        self._registry.save(bundle, merchant_snapshot(self._trainer, now_ms))
        records = self._promotion(now_ms, champion, bundle, trigger.why) if judgement.passed else []
        close.models.append(
            ModelRecord(bundle.version, to_datetime(now_ms), trigger.why, judgement.passed, judgement.why)
        )
        if records:
            progress.days_drifted = 0
        return records

    def _promotion(
        self, now_ms: int, champion: LoadedRelease, bundle: Bundle, why: str, thresholds: Thresholds | None = None
    ) -> list[ControlRecord]:
        self._registry.save_if_missing(champion.model.bundle)
        self._predecessor = champion.model
        until_ms = now_ms + self._trainer.history.label_delay_ms + EVALUATION_MS
        self.state.probation = Probation(bundle.version, champion.model.version, champion.release.thresholds, until_ms)
        return release_records(bundle, now_ms, why, thresholds)

    def _rollback(self, now_ms: int, champion: LoadedRelease, report: DriftReport) -> list[ControlRecord]:
        """Judges the live model against the one that it replaced, on payments that neither has trained on."""
        probation = self.state.probation
        if not probation or probation.model != champion.model.version or now_ms > probation.until_ms:
            return []
        try:
            trial = ChampionComparison.of(self._unseen(now_ms, champion), champion)
            if not (predecessor := self._predecessor) or predecessor.version != probation.predecessor:
                predecessor = self._predecessor = Model(self._registry.read_bundle(probation.predecessor))
        except CannotTrain:
            return []
        except BadBundle as error:
            log.warning("%s cannot be judged against its predecessor: %s", champion.model.version, error)
            self.state.probation = None
            return []
        if not (judgement := trial.clearly_better(predecessor)).passed:
            return []
        thresholds = adjust_thresholds(self._trainer, self.state, now_ms, predecessor, probation.thresholds)[0]
        self.state.probation, self.state.attempted_at_ms = None, now_ms
        why = f"rolled back: {judgement.why}"
        log.warning("On %s, %s was %s", to_date(now_ms), champion.model.version, why)
        report.rolled_back, report.response = True, "; ".join(filter(None, (why, report.response)))
        return release_records(predecessor.bundle, now_ms, why, thresholds, rollback=True)

    def _correction(self, now_ms: int, champion: LoadedRelease, entries: list[ModelRecord]) -> list[ControlRecord]:
        """The release of what the online learner has learnt, if that is clearly better than what is live."""
        base = uncorrected(champion.model.bundle)
        if not self._learner or self._learner.base.version != base.version:
            self._learner = OnlineLearner(self._trainer.history, base)
        self._learner.learn_until(now_ms, self.state.broken_days)
        rival = Model(self._learner.bundle())
        try:
            unseen = self._unseen(now_ms, champion)
            judgement = ChampionComparison.of(unseen[is_holdout(unseen.rows, 0)], champion).clearly_better(rival)
        except CannotTrain:
            return []
        if not judgement.passed or now_ms < self.state.repaired_at_ms + WEEK_MS:
            return []
        thresholds = adjust_thresholds(self._trainer, self.state, now_ms, rival, champion.release.thresholds)[0]
        self._registry.save(rival.bundle, merchant_snapshot(self._trainer, now_ms))
        entries.append(ModelRecord(rival.version, to_datetime(now_ms), ONLINE, True, judgement.why))
        return self._promotion(now_ms, champion, rival.bundle, ONLINE, thresholds)

    def _unseen(self, now_ms: int, champion: LoadedRelease) -> Examples:
        trained_until_ms = to_ms(champion.model.bundle.manifest.training.last_event)
        start_ms = max(trained_until_ms + 1, now_ms - self._trainer.history.label_delay_ms - EVALUATION_MS)
        return recent_examples(self._trainer, start_ms, now_ms, self.state)

    def _keep_to_budget(self, now_ms: int, champion: LoadedRelease) -> list[ControlRecord]:
        thresholds, why = adjust_thresholds(
            self._trainer, self.state, now_ms, champion.model, champion.release.thresholds
        )
        unchanged = thresholds == champion.release.thresholds
        return [] if unchanged else release_records(champion.model.bundle, now_ms, why, thresholds)


def uses_merchants(features: list[str]) -> bool:
    return any(name.startswith("merchant_") for name in features)


def merchant_snapshot(trainer: Trainer, now_ms: int) -> list[ControlRecord]:
    """The whole of merchant risk, for a bundle to carry."""
    return MerchantReporter(trainer.history).report(now_ms) if uses_merchants(trainer.features) else []
