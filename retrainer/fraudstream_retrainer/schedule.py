"""Retraining policies: when each one calls for a new model."""

from dataclasses import dataclass
from typing import Literal

from fraudstream_retrainer.drift.monitor import CHECKS
from fraudstream_retrainer.state import RetrainerState
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.drift import DriftReport, Kind
from fraudstream_schemas.time import DAY_MS, WEEK_MS, Duration

Schedule = Literal["never", "monthly", "psi", "daily", "auto"]

# Under `auto`, drifted inputs are retrained on once this many days of them have mature labels.
_MATURED_DAYS = 3


@dataclass(frozen=True)
class Trigger:
    why: str
    # Whether training gives extra weight to the newest missed frauds and to large amounts.
    urgent: bool = False


class RetrainPolicy(SettingsGroup):
    policy: Schedule = "auto"
    refresh: Duration = Duration("30d")
    # The least time between two attempts, except under `daily` and when fraud has changed.
    rest: Duration = Duration("7d")
    online: bool = False

    def response(self, kind: Kind) -> str:
        """Returns the text for a drift report's `response`: what this policy does about this kind of alarm."""
        return CHECKS[kind].safeguard or CHECKS[kind].responses.get(self.policy, f"none under the policy {self.policy}")

    def trigger(
        self, now_ms: int, trained_at_ms: int, label_delay_ms: int, report: DriftReport, state: RetrainerState
    ) -> Trigger | None:
        """Returns the reason to retrain now, or None."""
        blocked = report.kind and CHECKS[report.kind].safeguard
        # A new model takes its thresholds and PSI reference from the last week, so no field may have broken in it.
        if self.policy == "never" or blocked or now_ms < state.repaired_at_ms + WEEK_MS:
            return None
        if self.policy == "auto" and any(due_ms <= now_ms for due_ms in state.retrain_due_ms):
            return Trigger("fraud changed", urgent=True)
        if now_ms < state.excluded_until_ms + WEEK_MS:
            return None
        if self.policy == "daily":
            return Trigger("daily", urgent=True)
        if now_ms - max(state.attempted_at_ms, trained_at_ms) < self.rest.ms:
            return None
        patience_days = {"psi": 0, "auto": label_delay_ms / DAY_MS + _MATURED_DAYS}.get(self.policy)
        if patience_days is not None and state.inputs_drifted and state.days_drifted >= patience_days:
            return Trigger(f"drift in {', '.join(report.drifted[:3])}")
        return Trigger("monthly") if now_ms - trained_at_ms >= self.refresh.ms else None
