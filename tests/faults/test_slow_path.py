"""The retrainer, killed, doubled, and out of disk."""

import shutil
import signal
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.offline.files import train_file
from fraudstream.settings import Settings
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.time import DAY_MS, day_start
from tests.support.detector import eventually, wait_for_log
from tests.support.histories import LIGHT
from tests.support.rows import between, payment

pytestmark = pytest.mark.slow

STEPS = ("archiving", "saving-bundle", "journal-written", "release-sent", "release-committed")
Plan = namedtuple("Plan", "stream start_ms settings first folder expected")


def _archived(settings):
    archive = DataDir(settings.home).history(settings.label_delay.ms).transactions
    return sorted(name for day in archive.days() for name in archive.read(day)["transaction_id"].to_pylist())


def _plan(stream, folder, start_ms, retrain):
    """A first model with its history, and the backtest that says what the retrainer must come to."""
    settings = Settings(retrain=retrain, training=LIGHT["training"])
    first = train_file(stream, settings, folder, start_ms, lambda rows: None, keep=True)
    expected = backtest(stream, settings, Period(start_ms))
    assert [entry.promoted for entry in expected.models] == [True]
    return Plan(stream, start_ms, settings, first, folder, expected)


@pytest.fixture(scope="module")
def days(stream, cut_ms, tmp_path_factory):
    """Three midnights, at the second of which a model is promoted."""
    start_ms, retrain = day_start(cut_ms), RetrainPolicy(policy="monthly", refresh="2d", rest="2d")
    return _plan(between(stream, 0, start_ms + 7 * DAY_MS // 2), tmp_path_factory.mktemp("days"), start_ms, retrain)


@pytest.fixture(scope="module")
def weeks(stream, tmp_path_factory):
    # An early first model is weak, so that its challenger is promoted.
    retrain = RetrainPolicy(policy="monthly", refresh="30d")
    return _plan(stream, tmp_path_factory.mktemp("weeks"), stream.time_at_share(0.4), retrain)


def _prepare(detector, plan):
    detector.change(retrain=plan.settings.retrain, training=plan.settings.training)
    detector.publish(plan.first.records("first"))
    shutil.copytree(plan.folder, detector.settings.home / "seeds" / "0")
    detector.start("aggregator", "scorer")
    return plan.stream, plan.start_ms, plan.expected


def _assert_as_undisturbed(detector, expected):
    releases = [each for each in detector.read(detector.topics.control) if each["type"] == "release"]
    assert len({each["id"] for each in releases}) == len(releases)
    promoted = [entry.version for entry in expected.models if entry.promoted]
    assert list(dict.fromkeys(each["model"] for each in releases))[1:] == promoted != []
    reports = detector.read(detector.topics.drift)
    assert [each["feature_psi"] for each in reports] == [each.feature_psi for each in expected.drift]


@pytest.mark.parametrize(("plan", "steps"), [("days", STEPS[2:]), pytest.param("weeks", STEPS, marks=pytest.mark.long)])
def test_a_retrainer_killed_at_each_step_loses_and_repeats_nothing(standalone, request, plan, steps):
    with standalone.detector(partitions=3) as detector, ThreadPoolExecutor(1) as pool:
        stream, start_ms, expected = _prepare(detector, request.getfixturevalue(plan))
        registry = DataDir(detector.settings.home).registry
        retrainer = detector.start_with_failpoints("retrainer")
        eventually(lambda: (detector.settings.home / "journal.json").exists() and detector.kafka.members("aggregator"))
        retrainer.failpoint.write_text(f"{steps[0]} SIGKILL")
        replaying = pool.submit(detector.replay, stream, decide_from_ms=start_ms)
        for step in (*steps[1:], "none"):
            eventually(lambda: not retrainer.running, 300)  # noqa: B023
            assert retrainer.stop() == -signal.SIGKILL
            assert registry.list_models() == []
            retrainer = detector.start_with_failpoints("retrainer", failpoint=f"{step} SIGKILL")
        replaying.result()
        detector.drain()
        eventually(lambda: not detector.kafka.lag("retrainer", detector.topics.features))
        assert retrainer.stop() == 0

        _assert_as_undisturbed(detector, expected)
        assert registry.list_models() == expected.models
        assert registry.bundle(expected.models[0].version).version == expected.models[0].version
        assert _archived(detector.settings) == sorted(stream.whole()["transaction_id"].to_pylist())


def test_of_three_retrainers_one_works_and_promotes(standalone, days):
    with standalone.detector(partitions=3) as detector:
        stream, start_ms, expected = _prepare(detector, days)
        leader, settings = detector.start("retrainer"), detector.settings
        wait_for_log(leader, "is at work in")
        wait_for_log(detector.start("retrainer"), "stands by")
        detector.settings = settings.model_copy(update={"home": detector.folder / "elsewhere"})
        elsewhere = detector.start("retrainer")
        wait_for_log(elsewhere, "stands by")
        eventually(lambda: detector.kafka.members("aggregator"))
        detector.replay(stream, decide_from_ms=start_ms)
        assert leader.log.read_text().count("is at work in") == 1

        detector.children[2].stop()
        leader.stop()
        wait_for_log(elsewhere, "is at work in")
        eventually(lambda: _archived(detector.settings))
        assert elsewhere.stop() == 0
        _assert_as_undisturbed(detector, expected)


def test_a_full_disk_stops_the_retrainer_and_not_the_decisions(standalone, first_model):
    with standalone.detector(partitions=3) as detector:
        detector.publish(first_model.records("first"))
        roles = detector.start("aggregator", "scorer", "retrainer")
        wait_for_log(roles, "works on")
        wait_for_log(roles, "is at work in")
        # No file can now grow past this size, which leaves room for the log and none for the archive.
        psutil.Process(roles.process.pid).rlimit(psutil.RLIMIT_FSIZE, (8_000, 8_000))
        detector.send([payment("a")])
        wait_for_log(roles, "The retrainer cannot write to")
        detector.send([payment("b", 1)])
        assert len(detector.wait_for(detector.topics.decisions, 2)) == 2
        assert roles.stop() == 1 and "Traceback" not in roles.log.read_text()

        detector.start("retrainer")
        eventually(lambda: not detector.kafka.lag("retrainer", detector.topics.features))
        assert _archived(detector.settings) == ["a", "b"]
