"""Measures what a retraining policy cost and saved in a rehearsal."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.evaluation.metrics import Outcomes
from fraudstream_producer.simulator.planting import PLANTED
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.stage import ONLINE
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, day_start, to_ms

_WEEK_DAYS = 7
# Detection has recovered when recall is back at this share of what it was before the onset.
_RECOVERED_SHARE = 0.9


@dataclass
class PolicyResult:
    """One policy's results. A reviewed or declined fraud counts as stopped, and an allowed one as lost in full."""

    policy: RetrainPolicy
    onset_ms: int | None
    decided: pa.Table
    outcomes: Outcomes
    models: list[ModelRecord]
    drift: list[DriftReport]

    def __post_init__(self) -> None:
        outcomes = self.outcomes
        self.planted = to_numpy(pc.starts_with(self.decided["transaction_id"], PLANTED))
        self.lost = outcomes.amounts.clip(0) * (outcomes.is_fraud & ~outcomes.alerted)
        self.false_alerts = outcomes.alerted & ~outcomes.is_fraud
        self.days = np.arange(day_start(outcomes.times[0]), outcomes.times[-1] + 1, DAY_MS)

    def figures(self) -> dict[str, float | None]:
        return {
            "money_lost": round(float(self.lost.sum()), 2),
            "to_new_fraud": round(float(self.lost[self.planted].sum()), 2),
            "false_alerts": int(self.false_alerts.sum()),
            "days_to_detect": self._days_to_detect(),
            "days_to_recover": self._days_to_recover(),
            "alarms": len(self.alarms()),
            "retrainings": sum(model.trigger != ONLINE for model in self.models),
            "promotions": sum(model.promoted for model in self.models),
            "rollbacks": len(self.rollbacks()),
        }

    def alarms(self) -> list[DriftReport]:
        return first_alarms(self.drift)

    def rollbacks(self) -> list[DriftReport]:
        return [report for report in self.drift if report.rolled_back]

    def daily(self, values: Array) -> Array:
        """Returns the sum for each day of a value that each transaction has."""
        return np.bincount((self.outcomes.times - self.days[0]) // DAY_MS, values, len(self.days))

    def recall(self) -> Array:
        """Returns, for each day, the share of frauds stopped over the week up to it."""
        frauds = self.outcomes.is_fraud
        counts = self.daily(frauds & self.outcomes.alerted), self.daily(frauds)
        caught, total = (np.convolve(each, np.ones(_WEEK_DAYS))[: len(self.days)] for each in counts)
        return caught / np.where(total > 0, total, np.nan)

    def _days_to_detect(self) -> float | None:
        """Returns the days from the onset to the first alarm that the policy acts on."""
        if self.onset_ms is None:
            return None
        acted_on = (to_ms(each.window_end) for each in self.alarms() if each.kind and self.policy.response(each.kind))
        return next((round((ms - self.onset_ms) / DAY_MS, 1) for ms in acted_on if ms > self.onset_ms), None)

    def _days_to_recover(self) -> int | None:
        """Returns the days from the onset to the end of the first good week after the worst, or 0 if none was bad."""
        outcomes = self.outcomes
        if self.onset_ms is None or not self.planted.any():
            return None
        if not (earlier := outcomes.is_fraud & (outcomes.times < self.onset_ms)).any():
            return None
        onset = (self.onset_ms - int(self.days[0])) // DAY_MS
        weeks = np.nan_to_num(self.recall()[onset + _WEEK_DAYS - 1 :], nan=math.inf)
        good = np.flatnonzero(weeks >= _RECOVERED_SHARE * outcomes.alerted[earlier].mean())
        if len(good) == len(weeks):
            return 0 if len(weeks) else None
        return next((int(week) + _WEEK_DAYS for week in good if week > weeks.argmin()), None)


def first_alarms(reports: list[DriftReport]) -> list[DriftReport]:
    """Returns the drift report that begins each alarm, which is a run of reports of one kind."""
    kinds = pairwise([None, *(report.kind for report in reports)])
    return [report for report, (before, kind) in zip(reports, kinds, strict=True) if kind and kind != before]
