"""Keeps a live model's thresholds to the alert budget, and notices when alerts overrun it."""

import numpy as np
from msgspec import structs

from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.history import History, decided
from fraudstream_retrainer.training.budget import ScoredTraffic, is_burst
from fraudstream_retrainer.training.dataset import sample_traffic, was_computed
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import times_ms, to_numpy
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.time import DAY_MS, WEEK_MS, to_date
from fraudstream_scorer.model.model import Model

_SAMPLE_ROWS = 100_000
# A week that holds fewer alerts than this is too noisy to set a threshold by, so up to four weeks are taken.
_ENOUGH_ALERTS, _MAX_DAYS = 100, 28
# Thresholds move when alerts miss the budget by one standard deviation, kept within these shares of it.
_MIN_SLACK, _MAX_SLACK = 0.08, 0.5
# A week has overrun the budget when it holds this many times the budget's alerts.
_OVERRUN_TIMES = 1.25


def adjust_thresholds(
    trainer: Trainer, state: RetrainerState, now_ms: int, model: Model, thresholds: Thresholds
) -> tuple[Thresholds, str]:
    """Returns the thresholds that fit the budget on recent days without bursts, and the reason if they changed."""
    budget = trainer.budget
    if not (rows_a_day := trainer.rows_a_day(now_ms)):
        return thresholds, ""
    if (share := budget.alert_share(rows_a_day)) is None:
        return structs.replace(thresholds, review=budget.cost_threshold), "the budget's costs call for it"
    days = int(np.clip(_ENOUGH_ALERTS / (share * rows_a_day), 7, _MAX_DAYS))
    # Earlier rows were trained on, so they score lower than new ones will.
    unseen_from_ms = min(model.trained_at_ms, now_ms) - WEEK_MS
    start_ms = max(now_ms - days * DAY_MS, unseen_from_ms, state.repaired_at_ms)
    if (rows := sample_traffic(trainer.history, start_ms, now_ms, _SAMPLE_ROWS)) is None:
        return thresholds, ""
    if not (computed := was_computed(rows, model.features.names)).all():
        # The model's features are new to the workers, so its thresholds stand until they have had a week.
        rows = rows.filter(computed)
        if not len(rows) or times_ms(rows)[0] > now_ms - WEEK_MS + DAY_MS:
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
    """Returns a message if the model's alerts overran the budget in the last day or week, or else an empty text."""
    history = trainer.history
    counts = {day: _model_alerts(history, day) for day in history.days(now_ms - WEEK_MS, now_ms)}
    for days, period in ((1, "on"), (7, "in the week to")):
        in_period = [count for day, count in counts.items() if day >= now_ms - days * DAY_MS]
        alerts, rows = sum(count[0] for count in in_period), sum(count[1] for count in in_period)
        if not rows or (share := trainer.budget.alert_share(rows / days)) is None:
            continue
        if is_burst(alerts, share * rows) if days == 1 else is_burst(alerts, share * rows, _OVERRUN_TIMES):
            return (
                f"The model raised {alerts:,} alerts {period} {to_date(now_ms - DAY_MS)}, "
                f"against a budget of {share * rows:,.0f}"
            )
    return ""


def _model_alerts(history: History, day: int) -> tuple[int, int]:
    """Returns the day's number of alerts that no rule or list decided, and its number of transactions."""
    table, positions = history.transactions.read(day), history.day_index(day).rows
    alerted = decided(table, "review", "decline")
    if "decided_by" in table.schema.names:
        alerted = alerted & to_numpy(table["decided_by"].is_null())
    return int(np.count_nonzero(alerted[positions])), len(positions)
