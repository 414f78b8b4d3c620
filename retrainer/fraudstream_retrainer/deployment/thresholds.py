"""Keeps a live model's thresholds to the alert budget, and notices when alerts overrun it."""

import numpy as np
from msgspec import structs

from fraudstream_retrainer.drift.monitor import WEEK_MS
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.history import History, decided
from fraudstream_retrainer.training.budget import ScoredTraffic, is_burst
from fraudstream_retrainer.training.dataset import sample_traffic
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import times_ms, to_numpy
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.time import DAY_MS, to_date, to_ms
from fraudstream_scorer.model.model import Model

_SAMPLE_ROWS = 100_000
# A week that holds fewer alerts than this is too noisy to set a threshold by, so up to four weeks are taken.
_ENOUGH_ALERTS, _MAX_DAYS = 100, 28
# Thresholds move when alerts miss the budget by one standard deviation, kept within these shares of it.
_MIN_SLACK, _MAX_SLACK = 0.08, 0.5
# A week has overrun the budget when it holds this many times the budget's alerts.
_OVERRUN_TIMES = 1.25


def adjust_thresholds(
    trainer: Trainer, progress: RetrainerState, now_ms: int, model: Model, thresholds: Thresholds
) -> tuple[Thresholds, str]:
    """The thresholds that the latest sound and ordinary days call for, and why if they differ."""
    budget = trainer.budget
    if not (rows_a_day := trainer.rows_a_day(now_ms)):
        return thresholds, ""
    if (share := budget.alert_share(rows_a_day)) is None:
        return structs.replace(thresholds, review=budget.cost_threshold), "the budget's costs call for it"
    days = int(np.clip(_ENOUGH_ALERTS / (share * rows_a_day), 7, _MAX_DAYS))
    # Earlier rows were trained on, so they score lower than new ones will.
    unseen_from_ms = min(to_ms(model.bundle.manifest.training.as_of), now_ms) - WEEK_MS
    start_ms = max(now_ms - days * DAY_MS, unseen_from_ms, progress.repaired_at_ms)
    if (rows := sample_traffic(trainer.history, start_ms, now_ms, _SAMPLE_ROWS)) is None:
        return thresholds, ""
    traffic = ScoredTraffic(model.scores(model.matrix(rows)), times_ms(rows), now_ms, rows_a_day)
    scores, rows_a_day = traffic.without_bursts(budget, thresholds.review)
    share = budget.alert_share(rows_a_day) or share
    alerts, expected = np.count_nonzero(scores >= thresholds.review), share * len(scores)
    if abs(alerts - expected) <= np.clip(expected**0.5, _MIN_SLACK * expected, _MAX_SLACK * expected):
        return thresholds, ""
    review = budget.review_threshold(scores, np.ones(len(scores)), rows_a_day)
    why = f"{alerts / len(scores):.2%} of recent transactions alerted, against a budget of {share:.2%}"
    return structs.replace(thresholds, review=review), why


def budget_overrun(trainer: Trainer, now_ms: int) -> str:
    """Says how the model's alerts overran the budget in the day or the week before midnight, if they did."""
    history = trainer.history
    counts = {day: _model_alerts(history, day) for day in history.days(now_ms - WEEK_MS, now_ms)}
    for days, period in ((1, "on"), (7, "in the week to")):
        judged = [count for day, count in counts.items() if day >= now_ms - days * DAY_MS]
        alerts, rows = sum(count[0] for count in judged), sum(count[1] for count in judged)
        if not rows or (share := trainer.budget.alert_share(rows / days)) is None:
            continue
        if is_burst(alerts, share * rows) if days == 1 else is_burst(alerts, share * rows, _OVERRUN_TIMES):
            return (
                f"The model raised {alerts:,} alerts {period} {to_date(now_ms - DAY_MS)}, "
                f"against a budget of {share * rows:,.0f}"
            )
    return ""


def _model_alerts(history: History, day: int) -> tuple[int, int]:
    """The alerts that no rule or list decided, and the day's transactions."""
    table, places = history.transactions.read(day), history.day_index(day).rows
    alerted = decided(table, "review", "decline")
    if "decided_by" in table.schema.names:
        alerted = alerted & to_numpy(table["decided_by"].is_null())
    return int(np.count_nonzero(alerted[places])), len(places)
