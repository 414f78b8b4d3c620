import numpy as np
import pytest
from pydantic import ValidationError

from fraudstream_retrainer.training.budget import Budget

SCORES, ONES = np.arange(1_000) / 2_000, np.ones(1_000)


@pytest.mark.parametrize(("budget", "alerts"), [(Budget(), 10), (Budget(share=0.05), 50), (Budget(per_day=40), 20)])
def test_the_review_threshold_spends_the_budget(budget, alerts):
    assert (budget.review_threshold(SCORES, ONES, rows_a_day=2_000) <= SCORES).sum() == alerts


def test_costs_give_the_score_at_which_a_review_pays():
    assert Budget(miss_cost=95, false_alarm_cost=5).review_threshold(SCORES, ONES, 2_000) == pytest.approx(0.05)


def test_a_mass_of_equal_scores_does_not_flood_the_queue():
    scores = np.r_[np.full(997, 0.001), 0.5, 0.6, 0.7]
    assert (scores >= Budget().review_threshold(scores, ONES, 2_000)).sum() == 3


def test_nothing_is_declined_without_a_stated_precision_that_the_data_reaches():
    is_fraud = SCORES >= 0.455
    assert Budget().decline_threshold(SCORES, ONES, is_fraud) is None
    assert Budget(decline_precision=0.9).decline_threshold(SCORES, ONES, is_fraud) == 0.45
    assert Budget(decline_precision=0.9).decline_threshold(SCORES, ONES, is_fraud[::-1]) is None


@pytest.mark.parametrize("fields", [{"share": 0.01, "per_day": 5}, {"miss_cost": 10}, {"share": 2}])
def test_a_budget_that_contradicts_itself_is_refused(fields):
    with pytest.raises(ValidationError):
        Budget(**fields)
