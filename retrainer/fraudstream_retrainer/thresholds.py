"""Keeps a live model's thresholds to the alert budget."""

import numpy as np
from msgspec import structs

from fraudstream_retrainer.drift import WEEK_MS
from fraudstream_retrainer.examples import draw_traffic
from fraudstream_retrainer.progress import Progress
from fraudstream_retrainer.training import Trainer
from fraudstream_schemas.control import Thresholds
from fraudstream_scorer.model import Model

# Thresholds move when a week's alerts miss the budget by this much, and by more than chance explains.
_BUDGET_SLACK = 0.08
_BUDGET_ROWS = 100_000


def budgeted(
    trainer: Trainer, progress: Progress, now_ms: int, model: Model, thresholds: Thresholds
) -> tuple[Thresholds, str]:
    """The thresholds that the last week's sound days call for, and why if they differ."""
    traffic = draw_traffic(trainer.history, max(now_ms - WEEK_MS, progress.repaired_at_ms), now_ms, _BUDGET_ROWS)
    if traffic is None or (share := trainer.budget.alert_share(rows_a_day := trainer.rows_a_day(now_ms))) is None:
        return thresholds, ""
    scores, expected = model.scores(model.matrix(traffic)), share * len(traffic)
    alerts = np.count_nonzero(scores >= thresholds.review)
    if abs(alerts - expected) <= max(_BUDGET_SLACK * expected, 3 * expected**0.5):
        return thresholds, ""
    review = trainer.budget.review_threshold(scores, np.ones(len(scores)), rows_a_day)
    why = f"{alerts / len(traffic):.2%} of a week's transactions alerted, against a budget of {share:.2%}"
    return structs.replace(thresholds, review=review), why
