"""Backtests, their metrics and their report."""

import numpy as np
import pyarrow as pa
import pytest
from sklearn import metrics

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.evaluation.bootstrap import card_precision_by_day, evaluate
from fraudstream.evaluation.metrics import Outcomes
from fraudstream.evaluation.reports.backtest import figures, write_report
from fraudstream.settings import Settings
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.training.budget import Budget
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.control import MAX_REVIEW_THRESHOLD
from fraudstream_schemas.time import DAY_MS

# Retrains within the test period, so that later models are covered too. The budget is above the stream's 1.9% of fraud,
# since a likely fraud alerts whatever the budget, and a lower one would never set the threshold.
SETTINGS = Settings.model_construct(
    retrain=RetrainPolicy(policy="monthly", refresh="12d"),
    training=TrainingPolicy(max_genuine_rows=2_000),
    budget=Budget(share=0.03),
)


@pytest.fixture(scope="module")
def run(stream):
    return backtest(stream, SETTINGS, Period(stream.time_at_share(0.6)))


def rerun_with(stream, name, values):
    rows = stream.whole()
    changed = Stream.of("changed", rows.set_column(rows.schema.get_field_index(name), name, pa.array(values)))
    return backtest(changed, SETTINGS, Period(stream.time_at_share(0.6))).outcomes


@pytest.mark.parametrize("field", ["is_fraud", "amount"])
def test_no_score_depends_on_an_unreported_label_or_a_later_transaction(stream, run, field):
    moment_ms = stream.time_at_share(0.9)
    values = to_numpy(stream.whole()[field]).copy()
    if field == "is_fraud":
        values[stream.times + SETTINGS.label_delay.ms > moment_ms] ^= True
    else:
        values[stream.times > moment_ms] *= 50

    changed, earlier = rerun_with(stream, field, values), run.outcomes.times <= moment_ms

    assert run.models[0].trained_at.timestamp() * 1000 < moment_ms
    np.testing.assert_array_equal(changed.scores[earlier], run.outcomes.scores[earlier])
    assert (changed.scores[~earlier] != run.outcomes.scores[~earlier]).any()


def test_the_model_catches_simulated_fraud_within_its_budget(run):
    result = evaluate(run.outcomes, 10)
    assert result["average_precision"] > 0.5
    assert 0.02 < result["alert_rate"] < 0.04
    assert run.outcomes.scores[run.outcomes.alerted].min() < MAX_REVIEW_THRESHOLD


def test_metrics_equal_scikit_learns():
    rng = np.random.default_rng(0)
    is_fraud = rng.random(2_000) < 0.1
    scores = (rng.random(2_000) * 0.7 + 0.3 * is_fraud).round(2)
    alerted, amounts = scores > 0.65, rng.integers(1, 100, 2_000).astype(float)
    result = evaluate(Outcomes(np.arange(2_000), np.arange(2_000) % 300, amounts, is_fraud, scores, alerted), 10)

    expected = {
        "average_precision": metrics.average_precision_score(is_fraud, scores),
        "auc_roc": metrics.roc_auc_score(is_fraud, scores),
        "precision": metrics.precision_score(is_fraud, alerted),
        "recall": metrics.recall_score(is_fraud, alerted),
        "f1": metrics.f1_score(is_fraud, alerted),
        "mcc": metrics.matthews_corrcoef(is_fraud, alerted),
        "accuracy": metrics.accuracy_score(is_fraud, alerted),
        "money_missed": amounts[is_fraud & ~alerted].sum(),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected)
    assert all(low < result[name] < high for name, (low, high) in result["intervals"].items() if name in expected)
    assert list(result["confusion_matrix"].values()) == metrics.confusion_matrix(is_fraud, alerted).ravel().tolist()


def test_a_card_once_caught_is_not_checked_again():
    #        day 0           day 1
    cards = [1, 1, 2, 3, 1, 2, 3]
    scores, is_fraud = [0.9, 0.8, 0.7, 0.1, 0.9, 0.2, 0.1], [0, 1, 0, 1, 1, 1, 1]
    times = np.array([0, 0, 0, 0, 1, 1, 1]) * DAY_MS
    outcomes = Outcomes(
        times, np.array(cards), np.ones(7), np.array(is_fraud, bool), np.array(scores), np.ones(7, bool)
    )
    assert card_precision_by_day(outcomes, 2).tolist() == [0.5, 1.0]


def test_the_report_is_one_page_that_loads_nothing_and_keeps_names_as_text(run, tmp_path):
    write_report(tmp_path / "report.html", "<b>bank</b>.csv", run, figures(run, 100))
    page = (tmp_path / "report.html").read_text()
    assert page.count("<svg") == 5
    assert "&lt;b&gt;bank" in page
    assert not any(reference in page for reference in ("src=", "href=", "<script", "url("))
