"""Runs the drift checks at the end of each day.

To add one, write a function like those below, list it in `CHECKS`, and add its name to the reports' `Kind`.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from pydantic import Field

from fraudstream_aggregator.features.definitions import TRANSACTION_FEATURES, LabelMeasure, WindowedFeature
from fraudstream_retrainer.drift import concept
from fraudstream_retrainer.drift.adversarial import adversarial_validation
from fraudstream_retrainer.drift.data_quality import DataQualityMonitor
from fraudstream_retrainer.drift.psi import SCORE, PsiMonitor
from fraudstream_retrainer.drift.segments import categories
from fraudstream_retrainer.state import ExcludedRange, RetrainerState
from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.training.dataset import sample_traffic
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.control import MAX_DAILY_WINDOW
from fraudstream_schemas.drift import DriftReport, Kind
from fraudstream_schemas.time import DAY_MS, WEEK_MS
from fraudstream_scorer.model.model import Model

# The days after a change in fraud on which to retrain. Its first labels are too few to learn it from.
_RETRAIN_DAYS = (0, 1, 3, 6, 12)
_SAMPLED_ROWS = 5_000


class DriftPolicy(SettingsGroup):
    psi_alarm: float = Field(default=0.25, gt=0)
    min_rows: int = Field(default=1_000, ge=1)
    persistence_days: int = Field(default=3, ge=1)
    # The excess of missed frauds, in standard deviations summed over days, that means that fraud has changed.
    misses_alarm: float = Field(default=3.5, gt=0)


class CheckedDay(NamedTuple):
    """A drift check's input: the live model, the report with its PSI, and the previous and current report times."""

    model: Model
    report: DriftReport
    since_ms: int
    now_ms: int


class DriftMonitor:
    def __init__(self, policy: DriftPolicy, history: History, state: RetrainerState) -> None:
        self.policy, self.history, self.state = policy, history, state
        self.psi = PsiMonitor(history, policy.psi_alarm, policy.min_rows)
        self.data_quality = DataQualityMonitor(history)
        self._segmented_for = ""

    def report(self, model: Model, since_ms: int, now_ms: int) -> DriftReport:
        """Runs every check, and reports the first that fires."""
        if model.version != self._segmented_for and (
            traffic := sample_traffic(self.history, now_ms - WEEK_MS, now_ms, _SAMPLED_ROWS)
        ):
            self.history.segment_by(categories(model.features.entities.values(), traffic))
            self._segmented_for = model.version
        report = self.psi.report(model, now_ms)
        if report.drifted or (now_ms // DAY_MS % 7 == 0 and report.status == "stable"):
            report.adversarial_auc, report.moved = adversarial_validation(self.history, model, now_ms)
        day = CheckedDay(model, report, since_ms, now_ms)
        for kind, check in CHECKS.items():
            if (detail := check.detect(self, day)) and not report.kind:
                report.status, report.kind, report.detail = "alarm", kind, detail
        return report


def _field_broke(monitor: DriftMonitor, day: CheckedDay) -> str:
    """Describes the fields that broke since the previous report, and excludes their days from training."""
    state, inputs, found = monitor.state, day.model.inputs, dict[str, str]()
    columns, needed = day.model.bundle.manifest.columns, inputs.required_fields()
    reaches = {name: _reach_ms(columns.get(name, name)) for name in inputs.features}
    key_fields = sorted({field for name in reaches for field in needed[name]} - {"lat", "lon"})
    for day_ms in monitor.history.days(max(day.since_ms, day.now_ms - WEEK_MS), day.now_ms):
        if broken := monitor.data_quality.broken(day_ms, inputs.names, state.broken_days, key_fields):
            # An attribute stays only in the windows of the entities that it is a part of.
            own_field = any(not name.startswith(ATTRIBUTE_PREFIX) for name in broken)
            affected = (ms for name, ms in reaches.items() if own_field or broken.keys() & needed[name])
            state.broken_days.append(day_ms)
            state.excluded_ranges.append(ExcludedRange(day_ms, day_ms + DAY_MS + max(affected, default=0)))
            found |= broken
    day.report.broken_fields = list(found)
    return "; ".join(f"{name} {fault}" for name, fault in found.items())


def _reach_ms(name: str) -> int:
    """Returns how long a broken day spoils a feature. It is a small part of a fraud history of months."""
    if name in TRANSACTION_FEATURES:
        return 0
    feature = WindowedFeature.parse(name)
    return min(feature.reach_ms, MAX_DAILY_WINDOW.ms) if isinstance(feature.measure, LabelMeasure) else feature.reach_ms


def _labels_stopped(monitor: DriftMonitor, day: CheckedDay) -> str | None:
    if detail := concept.labels_stopped(monitor.history, day.now_ms):
        monitor.state.labels_stopped_at_ms = day.now_ms
    return detail


def _fraud_changed(monitor: DriftMonitor, day: CheckedDay) -> str | None:
    """Describes a rise in missed frauds and schedules retrainings. The alarm lasts until the last of them is due."""
    state, now_ms = monitor.state, day.now_ms
    if now_ms <= state.fraud_changed_at_ms + _RETRAIN_DAYS[-1] * DAY_MS:
        return state.fraud_change
    # The usual level of misses is estimated afresh after the last alarm or broken field.
    start_ms, threshold = max(state.fraud_changed_at_ms, state.repaired_at_ms), monitor.policy.misses_alarm
    if detail := concept.fraud_changed(monitor.history, start_ms, now_ms, threshold, state.broken_days):
        state.fraud_changed_at_ms, state.fraud_change = now_ms, detail
        state.retrain_due_ms = [now_ms + days * DAY_MS for days in _RETRAIN_DAYS]
    return detail


def _customers_changed(monitor: DriftMonitor, day: CheckedDay) -> str | None:
    """Describes lasting PSI drift, apart from any that a broken field or a label outage has left in the windows."""
    state, policy, drifted = monitor.state, monitor.policy, day.report.drifted
    if day.now_ms < state.labels_stopped_at_ms + MAX_DAILY_WINDOW.ms + WEEK_MS:
        columns, of_labels = (
            day.model.bundle.manifest.columns,
            {each.name for each in day.model.features.label_features},
        )
        drifted = [name for name in drifted if columns.get(name, name) not in {SCORE, *of_labels}]
    if day.now_ms < state.excluded_until_ms + WEEK_MS:
        drifted = []
    state.days_drifted = state.days_drifted + 1 if drifted else 0
    state.inputs_drifted = state.days_drifted >= policy.persistence_days
    if not state.inputs_drifted:
        return None
    return f"PSI has been over {policy.psi_alarm:g} for {state.days_drifted} days: {', '.join(drifted[:3])}"


class DriftCheck(NamedTuple):
    """`detect` returns the alarm's detail if the check fires. The other fields say what the retrainer then does."""

    detect: Callable[[DriftMonitor, CheckedDay], str | None]
    # The report's response under each policy that reacts. `RetrainPolicy.trigger` decides when it retrains.
    responses: Mapping[str, str] = {}
    # If set, no policy retrains during the alarm, and this is the response.
    safeguard: str = ""
    # Whether rollbacks and threshold changes stop too.
    freezes_release: bool = False


# In order of precedence, since an earlier fault can set off the later checks.
CHECKS: dict[Kind, DriftCheck] = {
    "field broke": DriftCheck(
        _field_broke,
        safeguard="keep these days out of training, and change neither the model nor its thresholds",
        freezes_release=True,
    ),
    "labels stopped": DriftCheck(_labels_stopped, safeguard="learn nothing from the silence, and keep the model"),
    "fraud changed": DriftCheck(_fraud_changed, {"auto": "retrain now, and again as more labels of it arrive"}),
    "customers changed": DriftCheck(
        _customers_changed,
        {
            "psi": "keep the thresholds to the budget, and retrain",
            "auto": "keep the thresholds to the budget, and retrain when labels of the change have matured",
        },
    ),
}
