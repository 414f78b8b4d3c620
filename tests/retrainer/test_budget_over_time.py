"""The nightly budget and the scorer's decisions, over weeks of traffic whose scores are known."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from scipy.special import expit, logit

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.features.requests import FeatureRequests
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.drift.monitor import DriftPolicy
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.stage import Retrainer, release_records
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.training.budget import Budget
from fraudstream_retrainer.training.trainer import Trainer, TrainingPolicy
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.columns import TIME, TRANSACTIONS, batch_with_nulls, to_numpy, with_columns
from fraudstream_schemas.control import Thresholds, decode_control
from fraudstream_schemas.time import DAY_MS, to_datetime
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.inference.dense import Linear
from fraudstream_scorer.inference.serialization import serialize
from fraudstream_scorer.model.bundle import BUNDLE_FORMAT, Bundle, Calibration, CheckRow, Manifest, Training
from fraudstream_scorer.model.inputs import Inputs
from fraudstream_scorer.model.releases import new_release
from fraudstream_scorer.stage import actions, score
from tests.support.histories import at, empty_history

VOLUMES = np.geomspace(100, 100_000, 10).round().astype(int).tolist()
# The model's log-odds are this one feature, so a test chooses the scores.
INPUT = "card_amount_zscore_30d"
BUNDLE = Bundle(
    Manifest(
        BUNDLE_FORMAT,
        Inputs([INPUT], [], {}),
        Calibration(),
        Thresholds(0.5),
        {},
        [CheckRow({INPUT: 0.0}, 0.5)],
        Training(*[to_datetime(at(0))] * 3, 0, 0, {}, {}),
    ),
    serialize(Linear(np.ones(1, np.float32), 0.0), [INPUT]),
)


class Bank:
    """The scorer decides on each day's payments, and the retrainer closes the day and publishes to the scorer."""

    def __init__(self, folder, budget, rows_a_day, seed=0, review=None):
        self.history, self.controls = empty_history(folder), ScorerControls(FeaturePolicy())
        trainer = Trainer(self.history, FeatureSet.of(()), TrainingPolicy(), budget, EntityKeys(bytes))
        policy = RetrainPolicy(policy="never")
        self.retrainer = Retrainer(
            trainer,
            ModelRegistry(folder),
            policy,
            DriftPolicy(),
            RetrainerState(closed_until_ms=at(0)),
            FeatureRequests(FeatureSet.of([])),
            EntityKeys(bytes),
        )
        self.rng, self.rows_a_day, self.day = np.random.default_rng(seed), rows_a_day, 0
        review = review or budget.review_threshold(self.ordinary(100_000), np.ones(100_000), rows_a_day)
        self.publish(release_records(BUNDLE, None, "first", Thresholds(review)))

    def publish(self, records):
        for record in encode(records):
            self.controls.apply(decode_control(record))

    def ordinary(self, rows, shift=0):
        return expit(self.rng.normal(-7 + shift, 1.5, rows))

    def live(self, attack=(), shift=0, rows=None):
        """One day and its midnight. Returns the scores, with the attack's first, and which of them alerted."""
        scores = np.r_[attack, self.ordinary(rows or self.rows_a_day, shift)]
        columns = {
            "transaction_id": pa.array(self.day * 10**7 + np.arange(len(scores))).cast(pa.string()),
            "event_time": pa.array(at(self.day) + self.rng.integers(DAY_MS, size=len(scores)), TIME),
            "amount": np.ones(len(scores)),
            "card_id": pa.repeat("c", len(scores)),
        }
        features = with_columns(batch_with_nulls(TRANSACTIONS, columns), {INPUT: logit(scores)})
        decided = score(ValidatedBatch.whole(features), self.controls, explain=False).rows.batch
        self.history.transactions.add(decided)
        self.day += 1
        close = self.retrainer.close_day(at(self.day), self.controls.releases.latest())
        assert close.errors == []
        self.publish(close.control)
        self.overrun = close.drift[0].budget_overrun
        return to_numpy(decided["score"]), to_numpy(pc.not_equal(decided["decision"], "allow"))

    def alerts_in(self, days, shift=0):
        return sum(self.live(shift=shift)[1].sum() for _ in range(days))

    @property
    def threshold(self):
        return self.controls.releases.latest().release.thresholds.review


def about(expected):
    """A tenth, and three standard deviations of a count whose threshold came from a sample of that size too."""
    return pytest.approx(expected, abs=0.1 * expected + 3 * (2 * expected) ** 0.5)


@pytest.mark.parametrize(
    ("seed", "rows_a_day"),
    [pytest.param(seed, rows, marks=pytest.mark.slow if seed > 1 else ()) for seed, rows in enumerate(VOLUMES)],
)
def test_no_likely_fraud_is_allowed_and_the_budget_holds_a_week_after_a_burst(tmp_path, seed, rows_a_day):
    rng = np.random.default_rng(seed)
    share = rng.choice([0.01, 0.02, 0.05])
    budget = Budget(per_day=share * rows_a_day) if seed % 2 else Budget(share=share)
    bank = Bank(tmp_path, budget, rows_a_day, seed)
    bank.alerts_in(7)

    # A burst of over a week counts as ordinary traffic, and only the cap then keeps the threshold down.
    for days in (rng.integers(1, 7), rng.integers(8, 10))[rows_a_day > 10_000 :]:
        size, lowest = round(rows_a_day * rng.uniform(0.2, 0.6)), rng.choice([0.3, 0.5, 0.99])
        for _ in range(days):
            scores, alerted = bank.live(np.r_[0.5, rng.uniform(lowest, 1, size)])
            assert scores[0] == 0.5 and alerted[scores >= 0.5].all()
            assert bank.overrun
        bank.alerts_in(7)
        assert not bank.overrun
        measured_days = 28 if rows_a_day < 1_000 else 3
        assert bank.alerts_in(measured_days) == about(measured_days * share * rows_a_day)


@pytest.mark.parametrize("rows_a_day", [100, 5_000])
@pytest.mark.parametrize("per_day", [False, True])
def test_an_attack_that_scores_under_a_half_does_not_raise_the_threshold_over_itself(tmp_path, rows_a_day, per_day):
    bank = Bank(tmp_path, Budget(per_day=rows_a_day / 100) if per_day else Budget(), rows_a_day)
    bank.alerts_in(14)
    for _ in range(7):
        attack = bank.rng.uniform(0.1, 0.3, rows_a_day)
        assert bank.live(attack)[1][: len(attack)].all()


@pytest.mark.parametrize("rows_a_day", [10, 100, 1_000])
def test_an_unused_budget_lowers_the_threshold_at_any_volume(tmp_path, rows_a_day):
    bank = Bank(tmp_path, Budget(), rows_a_day, review=0.49)
    bank.alerts_in(7)
    assert bank.threshold < 0.1


def test_a_rise_that_lasts_a_week_is_brought_back_to_the_budget(tmp_path):
    bank = Bank(tmp_path, Budget(), 5_000)
    bank.alerts_in(7)
    assert bank.alerts_in(1, shift=1) > 150
    assert bank.overrun.endswith("against a budget of 50")
    bank.alerts_in(6, shift=1)
    assert bank.alerts_in(7, shift=1) == about(350)
    assert not bank.overrun


def test_a_weekly_day_with_little_traffic_does_not_make_bursts_of_the_others(tmp_path):
    bank = Bank(tmp_path, Budget(), 5_000)
    alerts = [bank.live(shift=1, rows=3 if day % 7 == 0 else None)[1].sum() for day in range(21)]
    assert sum(alerts[14:]) == about(300)


def test_a_wave_of_alerts_that_hold_no_fraud_by_their_scores_is_no_attack(tmp_path):
    bank = Bank(tmp_path, Budget(), 5_000, review=1e-6)
    for _ in range(7):
        bank.live(shift=-10)
    bank.live(np.linspace(1e-4, 5e-4, 1_000), shift=-10)
    assert 1e-4 < bank.threshold < 5e-4


@pytest.mark.parametrize("budget", [Budget(), Budget(per_day=1), Budget(miss_cost=1, false_alarm_cost=99)])
def test_no_way_to_set_a_budget_allows_likely_fraud(budget):
    assert budget.review_threshold(np.linspace(0.6, 1, 1_000), np.ones(1_000), 1_000) == 0.5


def test_a_stored_release_with_a_higher_threshold_allows_no_likely_fraud():
    record = msgspec.to_builtins(new_release("m", Thresholds(0.1), None, "old"))
    release = decode_control(msgspec.json.encode(record | {"thresholds": {"review": 0.99998, "decline": 0.99999}}))
    assert actions(np.array([0.49, 0.5, 0.9, 1]), release.thresholds).tolist() == [0, 1, 1, 2]


@pytest.mark.usefixtures("without_search")
def test_a_budget_too_small_for_the_fraud_is_overrun_and_the_drift_reports_say_so(stream, cut_ms):
    settings = Settings(budget={"per_day": 0.1}, retrain={"policy": "never"}, training={"max_genuine_rows": 2_000})
    run = backtest(stream, settings, Period(cut_ms), explain=False)
    assert run.first_model.bundle.manifest.thresholds.review == 0.5
    assert run.outcomes.alerted.any() and (run.outcomes.alerted == (run.outcomes.scores >= 0.5)).all()
    assert "against a budget of" in run.drift[-1].budget_overrun
