"""Names the kind of drift, from the fields, the labels, the misses and the inputs, in that order."""

from fraudstream_aggregator.features.definitions import WindowedFeature
from fraudstream_retrainer.drift import concept
from fraudstream_retrainer.drift.adversarial import adversarial_validation
from fraudstream_retrainer.drift.data_quality import DataQualityMonitor
from fraudstream_retrainer.drift.monitor import WEEK_MS, DriftPolicy, PsiMonitor
from fraudstream_retrainer.drift.psi import SCORE
from fraudstream_retrainer.state import ExcludedRange, RetrainerState
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW
from fraudstream_schemas.drift import DriftReport, Kind
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.inputs import ATTRIBUTE_PREFIX
from fraudstream_scorer.model.model import Model

# The first labels of a new fraud are too few to learn it from, so the answer is repeated as more come.
ANSWER_DAYS = (0, 1, 3, 6, 12)


class DriftMonitor:
    def __init__(self, policy: DriftPolicy, history: History, progress: RetrainerState) -> None:
        self._policy, self._history, self._progress = policy, history, progress
        self._monitor, self._fields = PsiMonitor(policy, history), DataQualityMonitor(history)

    def report(self, model: Model, since_ms: int, now_ms: int) -> DriftReport:
        """Notes what it finds in the progress. `since_ms` is the time of the report before."""
        report = self._monitor.report(model, now_ms)
        if report.drifted or (now_ms // DAY_MS % 7 == 0 and report.status == "stable"):
            report.adversarial_auc, report.moved = adversarial_validation(self._history, model, now_ms)
        broken = self._broken_fields(model, max(since_ms, now_ms - WEEK_MS), now_ms)
        report.broken_fields = list(broken)
        findings: dict[Kind, str | None] = {
            "field broke": "; ".join(f"{name} {fault}" for name, fault in broken.items()),
            "labels stopped": self._labels_stopped(now_ms),
            "fraud changed": self._fraud_changed(now_ms),
            "customers changed": self._customers_changed(report, now_ms),
        }
        for kind, detail in findings.items():
            if detail:
                report.status, report.kind, report.detail = "alarm", kind, detail
                break
        return report

    def _broken_fields(self, model: Model, since_ms: int, now_ms: int) -> dict[str, str]:
        progress = self._progress
        found: dict[str, str] = {}
        windowed = (name for name in model.inputs.features if name.startswith(("card_", "merchant_")))
        memory_ms = max((WindowedFeature.parse(name).reach_ms for name in windowed), default=0)
        for day in self._history.days(since_ms, now_ms):
            if broken := self._fields.broken(day, model.inputs.names, progress.broken_days):
                in_windows = any(not name.startswith(ATTRIBUTE_PREFIX) for name in broken)
                progress.broken_days.append(day)
                progress.spoilt.append(ExcludedRange(day, day + DAY_MS + in_windows * memory_ms))
                found |= broken
        return found

    def _labels_stopped(self, now_ms: int) -> str | None:
        if detail := concept.labels_stopped(self._history, now_ms):
            self._progress.labels_stopped_at_ms = now_ms
        return detail

    def _fraud_changed(self, now_ms: int) -> str | None:
        """The alarm stands until its last answer is due."""
        progress = self._progress
        if now_ms <= progress.fraud_changed_at_ms + ANSWER_DAYS[-1] * DAY_MS:
            return progress.fraud_change
        # After an answer or a repair, the level of misses is learnt anew.
        since_ms = max(progress.fraud_changed_at_ms, progress.repaired_at_ms)
        detail = concept.fraud_changed(self._history, since_ms, now_ms, self._policy.misses_alarm, progress.broken_days)
        if detail:
            progress.fraud_changed_at_ms, progress.fraud_change = now_ms, detail
            progress.answers_due_ms = [now_ms + days * DAY_MS for days in ANSWER_DAYS]
        return detail

    def _customers_changed(self, report: DriftReport, now_ms: int) -> str | None:
        """Drift that a broken field or a silent feed has left in the windows is not the customers' doing."""
        progress, drifted = self._progress, report.drifted
        if now_ms < progress.labels_stopped_at_ms + MAX_MERCHANT_WINDOW.ms + WEEK_MS:
            drifted = [name for name in drifted if not name.startswith(("merchant_", SCORE))]
        if now_ms < progress.spoilt_until_ms + WEEK_MS:
            drifted = []
        progress.days_drifted = progress.days_drifted + 1 if drifted else 0
        progress.inputs_drifted = progress.days_drifted >= self._policy.persistence_days
        if not progress.inputs_drifted:
            return None
        return (
            f"PSI has been over {self._policy.psi_alarm:g} for {progress.days_drifted} days: {', '.join(drifted[:3])}"
        )
