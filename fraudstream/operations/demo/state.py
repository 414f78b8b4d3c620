"""The progress of a demo, and its summary at the end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fraudstream.evaluation.metrics import Outcomes, detection
from fraudstream.evaluation.policy_metrics import first_alarms
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Decision
from fraudstream_schemas.time import to_ms

_NEVER_MS = 2**62


@dataclass
class DemoState:
    """The demo writes this, and its view reads it. `addresses` stays empty if the demo runs in process."""

    transactions: int
    stage: str = "Starting"
    addresses: dict[str, str] = field(default_factory=dict)
    decisions: int = 0
    alerts: int = 0
    latest_decision: Decision | None = None
    latest_alerts: list[Alert] = field(default_factory=list)
    # By `time.monotonic`.
    first_alert_at: float = 0
    drift: list[DriftReport] = field(default_factory=list)
    models: list[ModelRecord] = field(default_factory=list)
    on_stage: Callable[[str], None] = lambda stage: None
    on_first_alert: Callable[[Alert], None] = lambda alert: None

    def enter(self, stage: str) -> None:
        if stage != self.stage:
            self.stage = stage
            self.on_stage(stage)

    def add(self, decisions: list[Decision], alerts: list[Alert]) -> None:
        if alerts and not self.alerts:
            self.first_alert_at = time.monotonic()
            self.on_first_alert(alerts[0])
        self.decisions += len(decisions)
        self.alerts += len(alerts)
        self.latest_decision = decisions[-1] if decisions else self.latest_decision
        self.latest_alerts = (self.latest_alerts + alerts)[-5:]

    def summary(self, outcomes: Outcomes, onset_ms: int | None, label_delay_ms: int) -> dict[str, Any]:
        """Returns the results. Given when a new fraud began, it also measures each phase of the recovery."""
        promoted_ms = [to_ms(model.trained_at) for model in self.models if model.promoted]
        summary: dict[str, Any] = detection(outcomes) | {
            "transactions": self.transactions,
            "decisions": self.decisions,
            "alerts": self.alerts,
            "promotions": len(promoted_ms),
            "bus": "kafka" if self.addresses else "in-process",
            "diagnoses": [
                {"day": each.window_end, "diagnosis": each.kind, "detail": each.detail, "response": each.response}
                for each in first_alarms(self.drift)
            ],
            "models": self.models,
        }
        if onset_ms is not None:
            # The last phase begins with the first model that could have seen a label of the new fraud.
            retrained_ms = min((ms for ms in promoted_ms if ms > onset_ms + label_delay_ms), default=_NEVER_MS)
            phases = {"before": (0, onset_ms), "during": (onset_ms, retrained_ms), "after": (retrained_ms, _NEVER_MS)}
            summary["phases"] = {
                name: detection(outcomes[(outcomes.times >= start) & (outcomes.times < end)])
                for name, (start, end) in phases.items()
            }
        return summary
