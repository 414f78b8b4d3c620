"""A trained model against the history that it came from: PSI, the promotion gate, rollback and pins."""

from dataclasses import replace

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from fraudstream.offline.driver import Driver
from fraudstream.settings import Settings
from fraudstream_retrainer.deployment.challenger import ChampionComparison, train_challenger
from fraudstream_retrainer.drift.adversarial import adversarial_validation
from fraudstream_retrainer.drift.psi import PsiMonitor
from fraudstream_retrainer.stage import release_records
from fraudstream_retrainer.state import Probation, RetrainerState
from fraudstream_retrainer.training.dataset import is_holdout, sample_examples
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.control import Pin
from fraudstream_schemas.errors import BadBundle
from fraudstream_scorer.model.bundle import Bundle, Correction
from fraudstream_scorer.model.model import Model
from tests.support.histories import LIGHT, at, empty_history, small_scenario, started

pytestmark = pytest.mark.usefixtures("without_search")

NOW = at(70)


@pytest.fixture(scope="module")
def settled(tmp_path_factory):
    run = started(small_scenario(), tmp_path_factory.mktemp("settled"), retrain={"policy": "never"})
    return run.advance(NOW).driver


@pytest.fixture
def driver(settled, tmp_path):
    return Driver(Settings(**LIGHT), tmp_path, parent=settled)


def champion(driver):
    return driver.fast_path.controls.releases.latest()


def rewritten(driver, folder, change):
    """The history with its last week changed."""
    history = empty_history(folder / "rewritten")
    for day in driver.history.days(0, NOW):
        rows = driver.history.rows(day)
        history.transactions.add(change(rows) if day >= at(63) else rows)
    return history


def with_column(rows, name, values):
    return rows.set_column(rows.schema.get_field_index(name), name, pa.array(values))


def psi_report(driver, history):
    return PsiMonitor(history, alarm=0.25, min_rows=1_000).report(champion(driver).model, NOW)


def test_steady_weeks_are_stable_and_a_classifier_cannot_tell_them_apart(driver):
    assert {report.status for report in driver.drift_reports} == {"stable"}
    assert adversarial_validation(driver.history, champion(driver).model, NOW)[0] < 0.65


def test_twenty_rows_are_too_little_data(driver, tmp_path):
    report = psi_report(driver, rewritten(driver, tmp_path, lambda rows: rows[:3]))
    assert (report.status, report.feature_psi) == ("too little data", {})


def test_a_feature_that_turns_all_missing_drifts_and_the_others_are_still_reported(driver, tmp_path):
    name = "card_count_24h"
    history = rewritten(driver, tmp_path, lambda rows: with_column(rows, name, np.full(len(rows), np.nan, "f")))
    report = psi_report(driver, history)
    assert set(report.drifted) - {"score"} == {name}
    assert 0 < report.feature_psi["amount"] < 0.05


def test_adversarial_validation_names_the_input_that_moved(driver, tmp_path):
    name = "card_count_24h"
    history = rewritten(driver, tmp_path, lambda rows: with_column(rows, name, to_numpy(rows[name]) + np.float32(3)))
    auc, moved = adversarial_validation(history, champion(driver).model, NOW)
    assert auc > 0.8
    assert moved[0] == name


def shuffled(examples):
    order = np.random.default_rng(0).permutation(len(examples))
    return replace(examples, is_fraud=examples.is_fraud[order], weight=examples.weight[order])


def trained(driver, examples):
    return Model(driver.trainer.train(examples, NOW, template=champion(driver).model.bundle.manifest).bundle)


@pytest.fixture
def trial_rows(driver):
    recent = sample_examples(driver.history, at(42), NOW, 100_000)
    return recent[is_holdout(recent.rows)]


def test_a_sound_challenger_passes(driver):
    bundle, result = train_challenger(driver.trainer, champion(driver), NOW, RetrainerState(), urgent=False)
    assert result.passed, result.why
    assert bundle.manifest.training.frauds == driver.trainer.examples(NOW).frauds


def test_a_challenger_trained_on_shuffled_labels_is_refused_even_on_shuffled_labels(driver, trial_rows):
    challenger = trained(driver, shuffled(driver.trainer.examples(NOW)))
    assert not ChampionComparison.of(trial_rows, champion(driver)).no_worse(challenger).passed
    assert (
        "no better than chance"
        in ChampionComparison.of(shuffled(trial_rows), champion(driver)).no_worse(challenger).why
    )


def test_a_challenger_that_has_forgotten_a_kind_of_fraud_is_refused(driver, trial_rows):
    examples = driver.trainer.examples(NOW)
    challenger = trained(driver, examples[~examples.is_fraud | (to_numpy(examples.rows["amount"]) < 5)])
    assert not ChampionComparison.of(trial_rows, champion(driver)).no_worse(challenger).passed


def test_days_with_a_broken_field_are_left_out_of_training(driver):
    state = RetrainerState(broken_days=[at(day) for day in range(56, 70)])
    assert train_challenger(driver.trainer, champion(driver), NOW, state, True)[0].manifest.training.last_event < (
        train_challenger(driver.trainer, champion(driver), NOW, RetrainerState(), True)[0].manifest.training.last_event
    )


@pytest.mark.parametrize("case", ["worse", "worse but pinned", "worse but chosen by hand", "sound"])
def test_a_promoted_model_is_rolled_back_only_if_clearly_worse_and_not_pinned(driver, case):
    first, examples = champion(driver), driver.trainer.examples(at(55))
    second = trained(driver, examples if case == "sound" else shuffled(examples))
    driver.registry.save_if_missing(first.model.bundle)
    driver.fast_path.publish(release_records(second.bundle, None if "by hand" in case else NOW, "test"))
    driver.retrainer.state.probation = Probation(second.version, first.model.version, first.release.thresholds, at(90))
    if "pinned" in case:
        driver.fast_path.publish([Pin(True)])

    close = driver.retrainer.close_day(at(71), champion(driver))
    driver.fast_path.publish(close.control)
    assert champion(driver).model.version == (first.model if case == "worse" else second).version
    assert close.drift[0].rolled_back == bool(close.release and close.release.rollback) == (case == "worse")


def corrected(model, **corrections):
    return Bundle(msgspec.structs.replace(model.bundle.manifest, corrections=corrections), model.bundle.model)


def test_a_correction_moves_the_log_odds_and_the_reasons_alike(driver):
    plain = champion(driver).model
    model = Model(Bundle.unzipped("x", corrected(plain, amount=Correction([50], [0, 2, 0])).zipped()))
    matrix = model.matrix(rows := driver.history.rows(at(60)))
    assert model.log_odds(matrix) - plain.log_odds(matrix) == pytest.approx(
        2 * (to_numpy(rows["amount"]) > 50), abs=1e-4
    )
    assert np.ptp(model.log_odds(matrix) - model.contributions(matrix).sum(axis=0)) < 1e-3
    with pytest.raises(BadBundle, match="does not fit"):
        Model(corrected(plain, amount=Correction([50], [1])))
