"""`rehearse` and `models`, as their users run them."""

import json
from pathlib import Path

import pytest

from fraudstream.evaluation.rehearsal import RehearsalData, rehearse
from fraudstream.offline.files import train_file
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenario_schema import Fraud
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.codecs.json import encode
from fraudstream_scorer.model.bundle import Bundle
from tests.support.detector import cli, eventually
from tests.support.histories import LIGHT, small_scenario
from tests.support.rows import payment


@pytest.mark.slow
def test_a_scenario_over_kafka_gives_the_diagnoses_promotions_and_decisions_of_a_rehearsal(detector):
    staging = RehearsalData.of(small_scenario(Fraud(pattern="gift-cards", incidents=120, from_day=54), days=68))
    light = Settings(**LIGHT)
    settings = detector.settings = detector.settings.model_copy(update={name: getattr(light, name) for name in LIGHT})
    expected = rehearse(staging, settings, ["auto"])["auto"]

    home = DataDir(settings.home)
    with home.staging_folder() as scratch:
        first = train_file(staging.stream, settings, scratch, staging.start_ms, lambda rows: None, keep=True)
        detector.publish(first.records("first"))
        home.submit_import(scratch)
    detector.start("aggregator", "scorer")
    detector.start("retrainer")
    eventually(lambda: detector.kafka.members("retrainer") and detector.kafka.members("aggregator"))
    detector.replay(staging.stream, decide_from_ms=staging.start_ms)
    decisions = detector.wait_for(detector.topics.decisions, len(expected.decided))

    assert ("fraud changed", True) in [(entry.trigger, entry.promoted) for entry in expected.models]
    assert home.registry.list_models() == expected.models
    assert detector.read(detector.topics.drift) == list(map(json.loads, encode(expected.drift)))
    rows = expected.decided.to_pylist()
    assert sorted([each[name] for name in rows[0]] for each in decisions) == sorted([*row.values()] for row in rows)


def test_models_are_promoted_pinned_and_rolled_back_by_hand(detector, first_model):
    first = first_model.bundle
    second, registry = Bundle(first.manifest, first.model + b" "), DataDir(detector.settings.home).registry
    for bundle in (first, second):
        registry.save(bundle, first_model.merchant_risk)
        registry.register(ModelRecord(bundle.version, bundle.manifest.training.as_of, "test", False, ""))

    def models(*arguments):
        done = detector.cli("models", *arguments, "--json")
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    assert "none to roll back to" in models("rollback")
    assert "There is no model nothing" in models("pin", "nothing")
    assert models("promote", first.version) == {"live": first.version, "pinned": False}
    assert models("pin", second.version) == {"live": second.version, "pinned": True}
    assert models("rollback") == {"live": first.version, "pinned": True}
    assert models("unpin") == {"live": first.version, "pinned": False}
    detector.start("aggregator", "scorer")
    detector.send([payment("a")])
    assert detector.wait_for(detector.topics.decisions, 1)[0]["model"] == first.version


def test_rehearse_prints_each_policys_figures_and_writes_a_page():
    Path("<b>.toml").write_text(
        "cards = 200\ndays = 50\nlive_from_day = 42\n"
        "[[fraud]]\npattern = 'stolen-cards'\nincidents = 100\n"
        "[[broken]]\nfield = 'amount'\ntimes = 100\nfrom_day = 45.5"
    )
    done = cli("rehearse", "--scenario", "<b>.toml", "--policies", "never,auto", "--report", "page.html", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["policies"]["auto"]["days_to_detect"] == 0.5
    page = Path("page.html").read_text()
    assert "alarm: field broke" in page
    assert "Rehearsal: &lt;b&gt;" in page


@pytest.mark.parametrize(("option", "words"), [("--policies", "no policy 'x'"), ("--scenario", "no scenario 'x'")])
def test_rehearse_refuses_an_unknown_name(option, words):
    done = cli("rehearse", option, "x")
    assert done.returncode == 1
    assert words in done.stderr
