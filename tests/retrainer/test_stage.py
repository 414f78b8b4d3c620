"""Scenarios from onset to answer, through the real stages."""

import msgspec
import pytest

from fraudstream.evaluation.rehearsal import with_policy
from fraudstream_producer.simulator.scenario_schema import BrokenField, Fraud, Holiday, LabelFault
from fraudstream_retrainer.state import RetrainerState
from fraudstream_schemas.control import Pin
from fraudstream_schemas.time import DAY_MS, to_ms
from tests.support.histories import at, small_scenario, started

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_search")]

ONSET = 58


def day_of(time):
    return (to_ms(time) - at(0)) // DAY_MS


def alarms(result):
    return [(report.kind, day_of(report.window_end)) for report in result.alarms()]


@pytest.fixture(scope="module")
def new_fraud(tmp_path_factory):
    scenario = small_scenario(Fraud(pattern="gift-cards", incidents=120, from_day=ONSET), days=84)
    return started(scenario, tmp_path_factory.mktemp("new-fraud"), retrain={"refresh": "90d"}).advance(at(ONSET))


def run_under(policy, run):
    return run.fork(with_policy(policy, run.settings)).advance().result()


@pytest.fixture(scope="module")
def answered(new_fraud):
    return run_under("auto", new_fraud)


@pytest.fixture(scope="module")
def unanswered(new_fraud):
    return run_under("never", new_fraud)


def test_new_fraud_is_named_soon_after_its_first_labels_and_answered_several_times(answered, unanswered):
    ((kind, day),) = alarms(answered)
    assert kind == "fraud changed"
    assert ONSET + 7 < day <= ONSET + 11
    assert [day_of(entry.trained_at) - day for entry in answered.models] == [0, 1, 3, 6, 12]
    assert answered.figures()["to_new_fraud"] < 0.7 * unanswered.figures()["to_new_fraud"]
    assert unanswered.models == []


def test_a_retrainer_restarted_every_few_days_does_the_same(new_fraud, answered):
    run = new_fraud
    for day in range(ONSET + 4, 90, 4):
        run = run.fork(run.settings).advance(at(day))
        progress = run.driver.retrainer.state
        assert msgspec.json.decode(msgspec.json.encode(progress), type=RetrainerState) == progress
    assert (run.result().models, run.result().drift) == (answered.models, answered.drift)
    assert run.result().decided == answered.decided


def test_a_pinned_model_stays_whatever_the_diagnosis(new_fraud):
    run = new_fraud.fork(new_fraud.settings)
    run.driver.fast_path.publish([Pin(True)])
    result = run.advance().result()
    assert result.models == []
    assert "pinned" in result.alarms()[0].response


def test_the_online_learner_is_released_once_it_is_clearly_better(new_fraud, unanswered):
    result = run_under("never+online", new_fraud)
    assert {entry.trigger for entry in result.models} == {"online"}
    assert day_of(result.models[0].trained_at) > ONSET + 7
    assert result.figures()["to_new_fraud"] < unanswered.figures()["to_new_fraud"]


def test_amounts_in_cents_are_named_that_night_and_change_nothing(tmp_path):
    scenario = small_scenario(broken=[BrokenField(field="amount", times=100, from_day=47.7, days=3)], days=62)
    run = started(scenario, tmp_path, retrain={"policy": "daily"})
    release = run.advance(at(47)).driver.fast_path.controls.releases.latest().release
    assert run.advance(at(51)).driver.fast_path.controls.releases.latest().release == release
    result = run.advance().result()
    assert alarms(result) == [("field broke", 48)]
    assert result.alarms()[0].broken_fields == ["amount"]
    assert all(day_of(entry.trained_at) < 48 for entry in result.models)


def test_nothing_is_learnt_while_labels_have_stopped(tmp_path):
    scenario = small_scenario(labels=[LabelFault(from_day=45)], days=70)
    result = started(scenario, tmp_path, retrain={"refresh": "20d"}).advance().result()
    assert [kind for kind, _ in alarms(result)] == ["labels stopped"]
    assert result.models == []


def test_a_holiday_is_a_change_of_customers_and_is_learnt_only_once_its_labels_have_matured(tmp_path):
    scenario = small_scenario(holidays=[Holiday(from_day=52, more_payments=1)], days=66)
    result = started(scenario, tmp_path, retrain={"refresh": "90d"}).advance().result()
    assert {kind for kind, _ in alarms(result)} == {"customers changed"}
    assert any(name.startswith("card_") for name in result.alarms()[0].moved)
    assert day_of(result.models[0].trained_at) == alarms(result)[0][1] + 7
