"""No data can stop a day from closing."""

import errno
import sys
from copy import deepcopy

import pytest

from fraudstream.offline.driver import Driver
from fraudstream.settings import Settings
from fraudstream_retrainer import stage
from fraudstream_retrainer.drift.monitor import DriftMonitor, DriftPolicy
from fraudstream_retrainer.fraud_history.outcomes import OutcomeReporter
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.state import MAX_ATTEMPTS
from fraudstream_retrainer.store.archive import Archive
from fraudstream_schemas.control import OutcomeChanges
from tests.support.histories import LIGHT, at, small_scenario, started
from tests.support.rows import batch_of, payment

pytestmark = pytest.mark.usefixtures("without_search")

STEPS = {
    "fraud history": (OutcomeReporter, "report"),
    "drift": (DriftMonitor, "report"),
    "training": (stage, "train_challenger"),
    "setting thresholds": (stage, "adjust_thresholds"),
}


@pytest.fixture(scope="module")
def settled(tmp_path_factory):
    run = started(small_scenario(days=52), tmp_path_factory.mktemp("settled"), retrain={"policy": "never"})
    return run.advance(at(50)).driver


def driver_under(policy, settled, folder):
    return Driver(Settings(**LIGHT, retrain={"policy": policy}), folder, parent=settled)


def close_next_day(driver):
    return driver.retrainer.close_day(at(51), driver.fast_path.controls.releases.latest())


def raising(error):
    def step(*_, **__):
        raise error

    return step


@pytest.mark.parametrize("step", STEPS)
def test_a_failed_step_is_reported_and_the_others_go_on(settled, tmp_path, monkeypatch, caplog, step):
    driver, budgets, budgeted = (
        driver_under("daily" if step == "training" else "never", settled, tmp_path),
        [],
        stage.adjust_thresholds,
    )
    monkeypatch.setattr(stage, "adjust_thresholds", lambda *arguments: budgets.append(1) or budgeted(*arguments))
    monkeypatch.setattr(*STEPS[step], raising(ValueError("odd data\nand a long trace")))
    close = close_next_day(driver)

    (report,) = close.drift
    assert report.errors == [f"{step} failed: ValueError: odd data"] and report.errors[0] in caplog.text
    assert driver.retrainer.state.closed_until_ms == at(51)
    assert any(isinstance(record, OutcomeChanges) for record in close.control) == (step != "fraud history")
    assert bool(report.feature_psi) == (step != "drift")
    assert bool(budgets) == (step != "setting thresholds")


def test_a_damaged_file_in_the_archive_is_named_in_the_report(settled, tmp_path):
    (driver := driver_under("daily", settled, tmp_path)).flush()
    part = sorted(tmp_path.glob("transactions/*/*.parquet"))[-2]
    part.write_bytes(b"\xff" * (part.stat().st_size - 8) + part.read_bytes()[-8:])
    (report,) = close_next_day(driver).drift
    assert report.status == "alarm" and "is damaged" in report.errors[0]


def test_a_training_that_keeps_killing_the_process_is_given_up(settled, tmp_path, monkeypatch):
    attempts_file, driver = tmp_path / "attempts", driver_under("daily", settled, tmp_path)

    def close_after_a_start():
        progress, policy = deepcopy(settled.retrainer.state), RetrainPolicy(policy="daily")
        driver.retrainer = stage.Retrainer(
            driver.trainer,
            driver.registry,
            policy,
            DriftPolicy(),
            progress,
            driver.fast_path.requests,
            driver.fast_path.keys,
            attempts_file,
        )
        return close_next_day(driver)

    # What a process that is killed in training leaves on disk.
    left = []
    monkeypatch.setattr(stage, "train_challenger", lambda *_: left.append(attempts_file.read_bytes()) or sys.exit())
    for _ in range(MAX_ATTEMPTS):
        with pytest.raises(SystemExit):
            close_after_a_start()
        attempts_file.write_bytes(left[-1])

    (report,) = close_after_a_start().drift
    assert "ended 3 times in a row while it trained" in report.errors[0]
    assert driver.retrainer.state.closed_until_ms == driver.retrainer.state.attempted_at_ms == at(51)
    assert not attempts_file.exists()


def test_a_full_disk_is_no_fault_of_the_data(settled, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "train_challenger", raising(OSError(errno.ENOSPC, "No space left on device")))
    with pytest.raises(OSError, match="No space"):
        close_next_day(driver_under("daily", settled, tmp_path))


def test_a_damaged_file_does_not_stop_the_merging_of_other_days(tmp_path):
    archive = Archive(tmp_path, "event_time", 0)
    for number in range(1, 17):
        archive.add(batch_of([payment(number), payment(-number, 86_400)]))
        archive.flush(number)
    first, second = sorted(tmp_path.iterdir())
    max(first.iterdir()).write_bytes(b"damaged")
    archive.compact()
    assert [len(list(day.iterdir())) for day in (first, second)] == [16, 1]
