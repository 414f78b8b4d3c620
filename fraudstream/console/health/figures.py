"""Computes the figures of the health page."""

from dataclasses import dataclass

import msgspec
from sqlalchemy import Connection, func, select

from fraudstream.console.db.tables import alerts, drift_reports, labels, stream_clock, unsent_labels
from fraudstream.console.sync import counters
from fraudstream.settings import Settings
from fraudstream_retrainer.training.budget import is_burst
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, MINUTE_MS, day_start

_DAYS = 30
_RATE_SPAN_MS = 10 * MINUTE_MS


@dataclass(frozen=True)
class Day:
    """One day's figures. `precision` is final once the day's labels have `matured`, and a lower bound until then."""

    start_ms: int
    decisions: int
    alerts: int
    budget: float | None
    precision: float | None
    matured: bool

    @property
    def is_over_budget(self) -> bool:
        """Whether the alerts exceed the budget by a quarter, and by more than chance explains."""
        return bool(self.budget and is_burst(self.alerts, self.budget * self.decisions, times=1.25))


def rates(connection: Connection, now_ms: int) -> dict[int, float]:
    """Returns decisions per second in each bucket of the last ten minutes, except the one that is still filling."""
    step = counters.RATE_STEP_MS
    end_ms = (now_ms - 1_000) // step * step
    counts = counters.series(connection, counters.RATE, end_ms - _RATE_SPAN_MS, end_ms)
    return {start: counts.get(start, 0) * 1000 / step for start in range(end_ms - _RATE_SPAN_MS, end_ms, step)}


def days(connection: Connection, settings: Settings) -> list[Day]:
    """Returns the figures of the last days of event time, oldest first."""
    clock_ms = connection.scalar(select(stream_clock.c.time_ms)) or 0
    start_ms = day_start(clock_ms) - (_DAYS - 1) * DAY_MS
    decided = counters.series(connection, counters.DECISIONS, start_ms, clock_ms)
    alerted = counters.series(connection, counters.ALERTS, start_ms, clock_ms)
    # A declined payment brings no chargeback, so without a label it says nothing either way.
    labelled = (
        select((alerts.c.event_ms // DAY_MS).label("day"), func.count().filter(labels.c.is_fraud), func.count())
        .outerjoin_from(alerts, labels, labels.c.transaction_id == alerts.c.transaction_id)
        .where(alerts.c.event_ms >= start_ms, ~alerts.c.declined | labels.c.is_fraud.is_not(None))
        .group_by("day")
    )
    precisions = {day * DAY_MS: frauds / total for day, frauds, total in connection.execute(labelled)}
    budget, last_matured = settings.budget.alert_share, clock_ms - settings.label_delay.ms - DAY_MS
    return [
        Day(day, decisions, alerted.get(day, 0), budget(decisions), precisions.get(day), day <= last_matured)
        for day, decisions in decided.items()
    ]


def latest_drift_report(connection: Connection) -> DriftReport | None:
    body = connection.scalar(select(drift_reports.c.body).order_by(drift_reports.c.id.desc()).limit(1))
    return msgspec.json.decode(body, type=DriftReport) if body else None


def unsent_verdicts(connection: Connection) -> int:
    return connection.scalar(select(func.count()).select_from(unsent_labels)) or 0
