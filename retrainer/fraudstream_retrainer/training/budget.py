"""The alert budget: thresholds from how many alerts a bank can review, or from what its mistakes cost."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from fraudstream_schemas.columns import Array
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.control import MAX_REVIEW_THRESHOLD
from fraudstream_schemas.time import DAY_MS

DEFAULT_SHARE = 0.01
_MIN_DECLINES = 20


class Budget(SettingsGroup):
    share: float | None = Field(default=None, gt=0, le=1)
    per_day: float | None = Field(default=None, gt=0)
    miss_cost: float | None = Field(default=None, gt=0)
    false_alarm_cost: float | None = Field(default=None, gt=0)
    decline_precision: float | None = Field(default=None, gt=0, lt=1)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.miss_cost is None) != (self.false_alarm_cost is None):
            raise ValueError("give both miss_cost and false_alarm_cost")
        if sum(value is not None for value in (self.share, self.per_day, self.miss_cost)) > 1:
            raise ValueError("give only one of share, per_day, and the two costs")
        return self

    def alert_share(self, rows_a_day: float) -> float | None:
        """Returns the share of transactions that may alert, or None if costs set the threshold."""
        if self.miss_cost:
            return None
        return min(1.0, self.per_day / rows_a_day) if self.per_day else self.share or DEFAULT_SHARE

    @property
    def cost_threshold(self) -> float:
        """The score above which a review costs less than the expected loss."""
        assert self.miss_cost and self.false_alarm_cost
        return min(self.false_alarm_cost / (self.false_alarm_cost + self.miss_cost), MAX_REVIEW_THRESHOLD)

    def review_threshold(self, scores: Array, weights: Array, rows_a_day: float) -> float:
        share = self.alert_share(rows_a_day)
        if share is None:
            return self.cost_threshold
        levels, alerts = _at_or_above(scores, weights)
        # A threshold takes in all rows of one score or none, so the nearest to the budget is chosen.
        thresholds = np.r_[np.nextafter(levels[0], 2), levels]
        nearest = thresholds[np.abs(np.r_[0, alerts] - share * weights.sum()).argmin()]
        return min(float(nearest), MAX_REVIEW_THRESHOLD)

    def decline_threshold(self, scores: Array, weights: Array, is_fraud: Array) -> float | None:
        """Returns the lowest score at which the rows reach `decline_precision`, or None."""
        if self.decline_precision is None:
            return None
        levels, declined = _at_or_above(scores, weights)
        caught = _at_or_above(scores, weights * is_fraud)[1]
        precise = (caught >= self.decline_precision * declined) & (caught >= _MIN_DECLINES)
        return float(levels[precise][-1]) if precise.any() else None


@dataclass(frozen=True)
class ScoredTraffic:
    """An even sample of the transactions up to `end_ms`, in time order. `rows_a_day` is the last week's volume."""

    scores: Array
    times: Array
    end_ms: int
    rows_a_day: float

    def without_bursts(self, budget: Budget, threshold: float) -> tuple[Array, float]:
        """Returns the scores and daily volume without burst days, so that an attack cannot raise the threshold.

        A burst is a day with far more alerts than both the budget and the calmest day of the last week, and with at
        least one fraud among them by their scores. So a rise becomes ordinary once it has lasted a whole week.
        `threshold` is the one in force.
        """
        if (share := budget.alert_share(self.rows_a_day)) is None:
            return self.scores, self.rows_a_day
        age = (self.end_ms - 1 - self.times) // DAY_MS
        rows = np.bincount(age)
        if not len(week := np.flatnonzero(rows[:7])):
            return self.scores, self.rows_a_day
        # The threshold in force may be too high to show a burst, so the one that a typical day calls for counts too.
        level = min(threshold, np.median([np.quantile(self.scores[age == day], 1 - share) for day in week]))
        alerted = self.scores >= level
        alerts = np.bincount(age, alerted)
        frauds = np.bincount(age, self.scores * alerted) * self.rows_a_day / rows[week].mean()
        # A day with little traffic, such as a holiday, may have no alerts by chance, so it is never the calmest.
        allowed = (rows - alerts)[week]
        full_days = week[allowed >= np.median(allowed) / 2]
        usual = max(share, (alerts[full_days] / rows[full_days]).min())
        ordinary = ~(is_burst(alerts, usual * rows) & (frauds >= 1))
        volume = rows[ordinary & (rows > 0)].mean() / rows[week].mean() if not ordinary.all() else 1
        return self.scores[ordinary[age]], self.rows_a_day * volume


def is_burst(alerts: Any, expected: Any, times: float = 2) -> Any:
    """Returns whether the alerts exceed `times` those expected, and by more than chance explains."""
    return alerts > np.maximum(times * expected, expected + 3 * np.sqrt(expected) + 1)


def _at_or_above(scores: Array, weights: Array) -> tuple[Array, Array]:
    """Returns each distinct score from the highest down, and the total weight of the rows that reach it."""
    levels, level_of = np.unique(-scores, return_inverse=True)
    return -levels, np.bincount(level_of, weights).cumsum()
