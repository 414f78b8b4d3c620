"""The retrainer's work at the end of each day: fraud history, drift checks, retraining and thresholds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.features.requests import FeatureRequests
from fraudstream_retrainer.deployment.challenger import (
    EVALUATION_MS,
    ChampionComparison,
    recent_examples,
    train_challenger,
)
from fraudstream_retrainer.deployment.registry import ModelRecord, ModelRegistry
from fraudstream_retrainer.deployment.thresholds import adjust_thresholds, budget_overrun
from fraudstream_retrainer.drift.monitor import CHECKS, DriftMonitor, DriftPolicy
from fraudstream_retrainer.fraud_history.outcomes import OutcomeReporter
from fraudstream_retrainer.fraud_history.snapshot import history_snapshot
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.state import Probation, RetrainerState, crash_loop_guard
from fraudstream_retrainer.training.dataset import CannotTrain, Examples, is_holdout
from fraudstream_retrainer.training.online import OnlineLearner, uncorrected
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.control import ControlRecord, Release, Thresholds, to_chunks
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.errors import BadBundle, NewerFormat
from fraudstream_schemas.time import DAY_MS, WEEK_MS, day_start, to_date, to_datetime
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease, new_release

log = logging.getLogger(__name__)

ONLINE = "online"
_ERROR_LENGTH = 300


class DayClose(Struct, rename={"models": "entries"}):
    """The results of closing a day: control records to publish, drift reports, and the models that were trained."""

    control: list[ControlRecord] = []
    drift: list[DriftReport] = []
    models: list[ModelRecord] = []
    # The id of the release that was live when the close began. A new release is withdrawn if that has changed.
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
    """Returns the control records that release a bundle: its chunks, then the release."""
    thresholds, features = thresholds or bundle.manifest.thresholds, bundle.manifest.feature_set.request()
    release = new_release(bundle.version, thresholds, effective_from_ms, why, rollback, features)
    return [*to_chunks(release.blob, bundle.zipped()), release]


@contextmanager
def _reporting_errors(step: str, now_ms: int, close: DayClose) -> Iterator[None]:
    """Records a step's exception in `close` and goes on, since bad data would fail again after a restart."""
    try:
        yield
    except Exception as error:
        # A disk error or a newer format stops the retrainer until it is fixed. Arrow's data errors have no errno.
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
        state: RetrainerState,
        requests: FeatureRequests,
        keys: EntityKeys,
        attempts_file: Path | None = None,
    ) -> None:
        self.state, self.outcomes = state, OutcomeReporter(trainer.history, keys)
        self._requests, self._keys = requests, keys
        self._base_trainer, self._registry, self._policy, self._attempts_file = trainer, registry, policy, attempts_file
        self._drift_monitor = DriftMonitor(drift, trainer.history, state)
        self._learner: OnlineLearner | None = None
        self._predecessor: Model | None = None
        self._overrunning = False

    @property
    def _trainer(self) -> Trainer:
        """A trainer of all the features that the workers compute."""
        return replace(self._base_trainer, features=self._requests.current)

    def close_day(self, now_ms: int, champion: LoadedRelease | None) -> DayClose:
        """Does the work that is due at `now_ms`, using only what was known before it. Results take effect from then.

        It is called every six hours of event time. Between midnights it only updates the daily outcomes.
        """
        close, since_ms = DayClose(), self.state.closed_until_ms
        self.state.closed_until_ms = max(now_ms, since_ms)
        if (midnight_ms := day_start(now_ms)) > since_ms:
            self.report_outcomes(midnight_ms, close)
            if champion:
                self._at_midnight(day_start(since_ms), midnight_ms, champion, close)
        if now_ms > max(since_ms, midnight_ms):
            self.report_outcomes(now_ms, close, if_new_labels=True)
        return close

    def report_outcomes(self, now_ms: int, close: DayClose, if_new_labels: bool = False) -> None:
        with _reporting_errors("fraud history", now_ms, close):
            if not if_new_labels or self.outcomes.has_new_labels(now_ms):
                close.control += self.outcomes.report(self._requests.current.daily_entities, now_ms)

    def report_new_entities(self) -> DayClose:
        """Returns the daily outcomes if a model or a rule has just asked for those of another entity."""
        close, now_ms = DayClose(), self.state.closed_until_ms
        with _reporting_errors("fraud history", now_ms, close):
            close.control += self.outcomes.report_new_entities(self._requests.current.daily_entities, now_ms)
        return close

    def snapshot(self, bundle: Bundle, now_ms: int) -> list[ControlRecord]:
        """Returns the whole fraud history that the bundle and the workers need, to be saved beside it."""
        features = bundle.manifest.feature_set | self._requests.current
        return history_snapshot(self._trainer.history, features, self._keys, now_ms)

    def _at_midnight(self, since_ms: int, now_ms: int, champion: LoadedRelease, close: DayClose) -> None:
        if champion.release.effective_from is None:
            # A person has chosen this model, so it is not the retrainer's to take back.
            self.state.probation = None
        # A model is left alone for its first day, since it would only be compared with its own reference.
        if now_ms < (trained_ms := champion.model.trained_at_ms) + DAY_MS:
            return

        window = to_datetime(now_ms - WEEK_MS), to_datetime(now_ms)
        report = DriftReport(*window, champion.model.version, 0, "alarm", None, {}, [])
        with _reporting_errors("drift", now_ms, close):
            report = self._drift_monitor.report(champion.model, max(since_ms, trained_ms), now_ms)
        with _reporting_errors("the budget check", now_ms, close):
            report.budget_overrun = budget_overrun(self._trainer, now_ms)
        if report.budget_overrun and not self._overrunning:
            log.warning("On %s: %s", to_date(now_ms), report.budget_overrun)
        self._overrunning = bool(report.budget_overrun)
        if report.kind:
            report.response = self._policy.response(report.kind)
        if not (report.kind and CHECKS[report.kind].freezes_release):
            self._respond(now_ms, champion, report, close)
        report.errors = list(close.errors)
        close.drift.append(report)

    def _respond(self, now_ms: int, champion: LoadedRelease, report: DriftReport, close: DayClose) -> None:
        """Publishes at most one release: a rollback, else a new model, else new thresholds."""
        if champion.pinned:
            report.response = report.response and "keep the thresholds to the budget; the model is pinned"
        else:
            with _reporting_errors("the rollback check", now_ms, close):
                close.control += self._roll_back_if_worse(now_ms, champion, report)
            if not close.release:
                with _reporting_errors("training", now_ms, close):
                    close.control += self._retrain(now_ms, champion, report, close)
        if not close.release:
            with _reporting_errors("setting thresholds", now_ms, close):
                close.control += self._adjust_thresholds(now_ms, champion)
        if close.release:
            close.replaces = champion.release.id

    def _retrain(
        self, now_ms: int, champion: LoadedRelease, report: DriftReport, close: DayClose
    ) -> list[ControlRecord]:
        """Trains a challenger if the policy calls for one, and returns its release if it passes."""
        state, trained_ms = self.state, champion.model.trained_at_ms
        trigger = self._policy.trigger(now_ms, trained_ms, self._trainer.history.label_delay_ms, report, state)
        if trigger is None:
            return self._update_online(now_ms, champion, close.models) if self._policy.online else []
        state.attempted_at_ms = now_ms
        state.retrain_due_ms = [due_ms for due_ms in state.retrain_due_ms if due_ms > now_ms]
        try:
            with crash_loop_guard(self._attempts_file) if self._attempts_file else nullcontext():
                bundle, result = train_challenger(self._trainer, champion, now_ms, state, trigger.urgent)
        except CannotTrain as error:
            log.warning("No retraining on %s (%s): %s", to_date(now_ms), trigger.why, error)
            close.errors.append(f"training failed: {error}")
            return []
        self._registry.save(bundle, self.snapshot(bundle, now_ms))
        records = self._promote(now_ms, champion, bundle, trigger.why) if result.passed else []
        close.models.append(ModelRecord(bundle.version, to_datetime(now_ms), trigger.why, result.passed, result.why))
        if records:
            state.days_drifted = 0
        return records

    def _promote(
        self, now_ms: int, champion: LoadedRelease, bundle: Bundle, why: str, thresholds: Thresholds | None = None
    ) -> list[ControlRecord]:
        self._registry.save_if_missing(champion.model.bundle)
        self._predecessor = champion.model
        until_ms = now_ms + self._trainer.history.label_delay_ms + EVALUATION_MS
        self.state.probation = Probation(bundle.version, champion.model.version, champion.release.thresholds, until_ms)
        return release_records(bundle, now_ms, why, thresholds)

    def _roll_back_if_worse(self, now_ms: int, champion: LoadedRelease, report: DriftReport) -> list[ControlRecord]:
        """Returns a release of the predecessor, if it clearly beats the model on probation on unseen payments."""
        probation = self.state.probation
        if not probation or probation.model != champion.model.version or now_ms > probation.until_ms:
            return []
        try:
            comparison = ChampionComparison.of(self._unseen_examples(now_ms, champion), champion)
            if not (predecessor := self._predecessor) or predecessor.version != probation.predecessor:
                predecessor = self._predecessor = Model(self._registry.read_bundle(probation.predecessor))
        except CannotTrain:
            return []
        except BadBundle as error:
            log.warning("%s cannot be judged against its predecessor: %s", champion.model.version, error)
            self.state.probation = None
            return []
        if not (result := comparison.clearly_better(predecessor)).passed:
            return []
        thresholds = adjust_thresholds(self._trainer, self.state, now_ms, predecessor, probation.thresholds)[0]
        self.state.probation, self.state.attempted_at_ms = None, now_ms
        why = f"rolled back: {result.why}"
        log.warning("On %s, %s was %s", to_date(now_ms), champion.model.version, why)
        report.rolled_back, report.response = True, "; ".join(filter(None, (why, report.response)))
        return release_records(predecessor.bundle, now_ms, why, thresholds, rollback=True)

    def _update_online(self, now_ms: int, champion: LoadedRelease, models: list[ModelRecord]) -> list[ControlRecord]:
        """Updates the online learner, and returns its release if it clearly beats the live model."""
        base = uncorrected(champion.model.bundle)
        if not self._learner or self._learner.base.version != base.version:
            self._learner = OnlineLearner(self._trainer.history, base)
        self._learner.learn_until(now_ms, self.state.broken_days)
        challenger = Model(self._learner.bundle())
        try:
            unseen = self._unseen_examples(now_ms, champion)
            result = ChampionComparison.of(unseen[is_holdout(unseen.rows)], champion).clearly_better(challenger)
        except CannotTrain:
            return []
        if not result.passed or now_ms < self.state.repaired_at_ms + WEEK_MS:
            return []
        thresholds = adjust_thresholds(self._trainer, self.state, now_ms, challenger, champion.release.thresholds)[0]
        self._registry.save(challenger.bundle, self.snapshot(challenger.bundle, now_ms))
        models.append(ModelRecord(challenger.version, to_datetime(now_ms), ONLINE, True, result.why))
        return self._promote(now_ms, champion, challenger.bundle, ONLINE, thresholds)

    def _unseen_examples(self, now_ms: int, champion: LoadedRelease) -> Examples:
        start_ms = max(champion.model.last_event_ms + 1, now_ms - self._trainer.history.label_delay_ms - EVALUATION_MS)
        return recent_examples(self._trainer, start_ms, now_ms, self.state, urgent=True)

    def _adjust_thresholds(self, now_ms: int, champion: LoadedRelease) -> list[ControlRecord]:
        current = champion.release.thresholds
        thresholds, why = adjust_thresholds(self._trainer, self.state, now_ms, champion.model, current)
        return [] if thresholds == current else release_records(champion.model.bundle, now_ms, why, thresholds)
