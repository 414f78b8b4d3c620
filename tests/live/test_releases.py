"""A person's pins, promotions and rollbacks beside a retrainer at work, and what that retrainer stores."""

import shutil

import pytest

from fraudstream.offline.files import load_model, train_file
from fraudstream.settings import Settings
from fraudstream_core.control.index import key_of
from fraudstream_core.control.records import read_index
from fraudstream_retrainer import stage
from fraudstream_retrainer.deployment import manual
from fraudstream_retrainer.deployment.challenger import ComparisonResult
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.store import journal
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.time import DAY_MS, day_start
from tests.support.histories import LIGHT
from tests.support.retraining import (
    close_day,
    closed_until_seconds,
    other_version,
    running_retrainer,
    save_bundles,
    stored_release,
)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def seed(stream, cut_ms, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seed")
    return folder, train_file(stream, Settings(**LIGHT), folder, day_start(cut_ms), lambda rows: None, keep=True).bundle


@pytest.fixture
def live(detector, seed, cut_ms):
    """An installation that retrains daily, in which the model `second` has replaced `first`."""
    folder, detector.first = seed
    detector.second, detector.third = other_version(detector.first, 1), other_version(detector.first, 2)
    detector.change(retrain=RetrainPolicy(policy="daily"), training=Settings(**LIGHT).training)
    detector.registry, detector.day_ms = (
        save_bundles(detector, detector.first, detector.second),
        day_start(cut_ms) + DAY_MS,
    )
    shutil.copytree(folder, detector.settings.home / "seeds" / "0")
    for bundle in (detector.first, detector.second):
        manual.promote(detector.kafka, detector.registry, bundle.version, "by hand")
    return detector


def history_of(live):
    return manual.release_history(live.kafka, live.registry)


def roll_back(live):
    manual.roll_back(live.kafka, live.registry, "by hand")


def pin(live):
    manual.pin(live.kafka, live.registry, None, "by hand")


def winning_challenger(live, monkeypatch, meanwhile=lambda live: None, passed=True):
    monkeypatch.setattr(
        stage, "train_challenger", lambda *_: meanwhile(live) or (live.third, ComparisonResult(passed, "judged"))
    )
    monkeypatch.setattr(stage, "adjust_thresholds", lambda *_: (Thresholds(0.123), "budget"))


@pytest.mark.parametrize(
    ("change", "passed", "winner"),
    [
        (lambda live: None, True, "third"),
        (pin, True, "second"),
        (roll_back, True, "first"),
        (roll_back, False, "first"),
    ],
    ids=["no change", "pin", "rollback", "rollback before new thresholds"],
)
def test_a_change_made_during_training_wins(live, monkeypatch, change, passed, winner):
    winning_challenger(live, monkeypatch, change, passed)
    with running_retrainer(live) as until:
        close_day(live, until, live.day_ms)
    assert history_of(live).live.model == getattr(live, winner).version
    assert [(each.version, each.promoted) for each in live.registry.list_models()[2:]] == [
        (live.third.version, winner == "third")
    ]


def test_a_rollback_wins_over_a_journal_that_is_published_after_a_crash(live, monkeypatch):
    winning_challenger(live, monkeypatch)
    write = journal.Journal.write

    def write_and_die(written, path):
        write(written, path)
        if written.close.release:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed), running_retrainer(live) as until:
        patch.setattr(journal.Journal, "write", write_and_die)
        close_day(live, until, live.day_ms)
    roll_back(live)
    with running_retrainer(live) as until:
        (report,) = until(lambda: live.read(live.topics.drift))
    assert history_of(live).live.model == live.first.version
    assert "by hand" in report["response"] and not live.registry.list_models()[-1].promoted


def test_a_change_that_the_retrainer_fences_is_made_again(live, monkeypatch):
    readings = []

    def read_and_be_fenced(kafka):
        readings.append(read_index(kafka))
        if len(readings) == 2:
            with manual.release_lock(kafka):
                pass
        return readings[-1]

    monkeypatch.setattr(manual, "read_index", read_and_be_fenced)
    roll_back(live)
    assert len(readings) == 4
    assert [each.model for each in history_of(live).releases[1:]] == [live.second.version, live.first.version]


def test_a_pin_and_the_history_outlive_the_retrainers_disk(live, monkeypatch, seed):
    pin(live)
    shutil.rmtree(live.settings.home)
    shutil.copytree(seed[0], live.settings.home / "seeds" / "0")
    winning_challenger(live, monkeypatch)
    bundles_sent = sum(key_of(each).startswith("model/") for each in live.kafka.read_all(live.topics.control))
    with running_retrainer(live) as until:
        close_day(live, until, live.day_ms)
    release = history_of(live).live
    assert (release.model, release.thresholds.review) == (live.second.version, 0.123)
    # The new thresholds came without the bundle.
    assert bundles_sent == sum(key_of(each).startswith("model/") for each in live.kafka.read_all(live.topics.control))
    roll_back(live)
    assert history_of(live).live.model == load_model(live.registry)[0].version == live.first.version


def test_a_stored_pin_file_and_stored_releases_are_taken_over(detector, first_model):
    first, second, third = (other_version(first_model.bundle, number) for number in range(3))
    for bundle, why in ((first, "first"), (second, "second"), (third, "third"), (second, "rolled back: by hand")):
        detector.publish(stored_release(bundle, None, why))
    registry = save_bundles(detector, first)
    registry.pin_file.touch()
    assert manual.release_history(detector.kafka, registry).pinned
    with running_retrainer(detector):
        history = read_index(detector.kafka).history()
    assert history.pinned and history.predecessor.model == first.version and not registry.pin_file.exists()
    assert not manual.unpin(detector.kafka, registry).pinned


def test_a_retrainer_that_has_used_all_that_it_stores_starts_again(live, monkeypatch):
    winning_challenger(live, monkeypatch)
    home = DataDir(live.settings.home)
    with running_retrainer(live) as until:
        live.send(
            [{"transaction_id": "archived", "is_fraud": True, "reported_at": "2025-01-07T00:00:00Z"}, b"?"],
            live.topics.labels,
        )
        until(lambda: live.read(live.topics.dead_letters))
        close_day(live, until, live.day_ms)
    stored, entries = journal.Journal.read(home.journal), live.registry.list_models()
    assert entries[-1].promoted and stored.state.probation.predecessor == live.second.version
    assert not list(home.folder.glob("seeds/*"))

    live.third = other_version(live.first, 3)
    with running_retrainer(live) as until:
        assert closed_until_seconds(until.health) == live.day_ms / 1000
        close_day(live, until, live.day_ms + DAY_MS)
    reports = live.read(live.topics.drift)
    assert [(each["model"], each["errors"]) for each in reports] == [
        (live.second.version, []),
        (entries[-1].version, []),
    ]
    assert live.registry.list_models()[: len(entries)] == entries and len(live.read(live.topics.dead_letters)) == 1

    # With neither its disk nor its group's offsets, it still repeats no day.
    shutil.rmtree(home.folder)
    group = live.kafka.group("retrainer")
    live.kafka.admin.delete_consumer_groups([group])[group].result()
    with running_retrainer(live) as until:
        close_day(live, until, live.day_ms + DAY_MS)
    assert live.read(live.topics.drift) == reports
