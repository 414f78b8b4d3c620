"""When each policy retrains, and what it does about each kind of drift."""

from dataclasses import dataclass
from typing import Literal

from fraudstream_retrainer.drift.monitor import WEEK_MS
from fraudstream_retrainer.state import RetrainerState
from fraudstream_schemas.config import Policy
from fraudstream_schemas.drift import DriftReport, Kind
from fraudstream_schemas.time import DAY_MS, Duration

Schedule = Literal["never", "monthly", "psi", "daily", "auto"]

_SAFEGUARDS: dict[Kind, str] = {
    "field broke": "keep these days out of training, and change neither the model nor its thresholds",
    "labels stopped": "learn nothing from the silence, and keep the model",
}
_RESPONSES: dict[str, dict[Kind, str]] = {
    "psi": {"customers changed": "keep the thresholds to the budget, and retrain"},
    "auto": {
        "customers changed": "keep the thresholds to the budget, and retrain when labels of the change have matured",
        "fraud changed": "retrain now, and again as more labels of it arrive",
    },
}
_MATURED_DAYS = 3


@dataclass(frozen=True)
class Trigger:
    why: str
    # Whether the newest misses and the costliest frauds count many times over.
    urgent: bool = False


class RetrainPolicy(Policy):
    policy: Schedule = "auto"
    refresh: Duration = Duration("30d")
    # The least time between two attempts, except under `daily` and when fraud has changed.
    rest: Duration = Duration("7d")
    online: bool = False

    def response(self, kind: Kind) -> str | None:
        return (_SAFEGUARDS | _RESPONSES.get(self.policy, {})).get(kind)

    def trigger(
        self, now_ms: int, trained_at_ms: int, label_delay_ms: int, report: DriftReport, progress: RetrainerState
    ) -> Trigger | None:
        # A new model takes its thresholds and its reference from the last week, so that must be sound.
        if self.policy == "never" or report.kind in _SAFEGUARDS or now_ms < progress.repaired_at_ms + WEEK_MS:
            return None
        if self.policy == "auto" and any(due_ms <= now_ms for due_ms in progress.answers_due_ms):
            return Trigger("fraud changed", urgent=True)
        if now_ms < progress.spoilt_until_ms + WEEK_MS:
            return None
        if self.policy == "daily":
            return Trigger("daily", urgent=True)
        if now_ms - max(progress.attempted_at_ms, trained_at_ms) < self.rest.ms:
            return None
        patience_days = {"psi": 0, "auto": label_delay_ms / DAY_MS + _MATURED_DAYS}.get(self.policy)
        if patience_days is not None and progress.inputs_drifted and progress.days_drifted >= patience_days:
            return Trigger(f"drift in {', '.join(report.drifted[:3])}")
        return Trigger("monthly") if now_ms - trained_at_ms >= self.refresh.ms else None
