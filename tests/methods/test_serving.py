"""Every model in a bundle: scored, explained, retrained and served."""

import subprocess
import sys
from collections import deque
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fraudstream.offline.driver import Driver
from fraudstream.offline.files import score_stream, scoring_path
from fraudstream.settings import Settings
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_producer.timeline import timeline
from fraudstream_retrainer.deployment.challenger import train_challenger
from fraudstream_retrainer.fraud_history.snapshot import history_snapshot
from fraudstream_retrainer.stage import release_records
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.training.choices import CASE_BASED, MODELS
from fraudstream_retrainer.training.online import OnlineLearner, uncorrected
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_scorer.explain.reasons import APPROXIMATE
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import LoadedRelease
from tests.support.rows import between

pytestmark = pytest.mark.slow

KINDS = [*MODELS, "mars-ann-cbr+cascade"]
LIGHT = TrainingPolicy(max_genuine_rows=1_000)


@pytest.fixture(scope="module")
def trainer(stream, tmp_path_factory):
    driver = Driver(Settings.model_construct(training=LIGHT), tmp_path_factory.mktemp("history"))
    deque(driver.run(timeline(stream, driver.history.label_delay_ms)), maxlen=0)
    return driver.trainer


@pytest.fixture(scope="module")
def bundle_of(trainer, cut_ms):
    examples = trainer.examples(cut_ms)

    @cache
    def trained(kind):
        model, _, cascade = kind.partition("+")
        policy = LIGHT.model_copy(update={"model": model, "cascade": bool(cascade)})
        return replace(trainer, policy=policy).train(examples, cut_ms, search=False, traffic_rows=1_000).bundle

    return trained


def scored_as_by_the_command(bundle, risk, stream, start_ms, end_ms):
    path = scoring_path(Settings(), Model(bundle), [*risk, *release_records(bundle, None, "score")])
    return list(
        score_stream(between(stream, start_ms, end_ms), path, lambda rows: None, between(stream, end_ms=start_ms))
    )


@pytest.mark.parametrize("kind", KINDS)
def test_alerts_catch_fraud_and_their_reasons_say_whether_they_are_exact(kind, bundle_of, trainer, stream, cut_ms):
    bundle, end_ms = Bundle.unzipped(kind, bundle_of(kind).zipped()), stream.time_at_share(0.85)
    (scored,) = scored_as_by_the_command(
        bundle,
        history_snapshot(trainer.history, Settings().feature_set, EntityKeys(bytes), cut_ms),
        stream,
        cut_ms,
        end_ms,
    )
    is_fraud = np.array(between(stream, cut_ms, end_ms).whole()["is_fraud"])

    assert is_fraud[list(scored.reasons)].mean() > 5 * is_fraud.mean()
    caveats = {reason.text.endswith(APPROXIMATE) for alert in scored.alerts() for reason in alert.reasons}
    assert caveats == {kind not in ("xgboost", "boosting", "logistic", "lda")}


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=pytest.mark.long) if kind in ("stack", "mlp", "forest") else kind for kind in KINDS],
)
def test_retraining_keeps_the_champions_kind_whatever_the_settings_say(kind, bundle_of, trainer, stream):
    champion = bundle_of(kind)
    in_force = LoadedRelease(release_records(champion, None, "first")[-1], Model(champion))
    challenger, _ = train_challenger(trainer, in_force, int(stream.times[-1]), RetrainerState(), urgent=False)

    old, new = champion.manifest.training, Model(challenger).bundle.manifest.training
    assert new.last_event > old.last_event
    assert (new.method, "cascade" in new.params) == (kind.partition("+")[0], "+" in kind)
    assert new.params.get("settings") == old.params.get("settings")


@pytest.mark.parametrize("kind", [*CASE_BASED, "mars-ann-cbr+cascade"])
def test_decided_cases_join_the_case_base(kind, bundle_of, trainer, stream):
    base = bundle_of(kind)
    learner = OnlineLearner(trainer.history, base)
    learner.learn_until(int(stream.times[-1]), [])
    grown = Bundle.unzipped(kind, learner.bundle().zipped())
    frauds = np.array([case.inputs for case in grown.manifest.cases if case.is_fraud], np.float32).T.copy()

    assert Model(grown).scores(frauds).sum() > Model(base).scores(frauds).sum()
    assert uncorrected(grown).version == base.version != grown.version


def test_serving_imports_no_training_library(bundle_of, tmp_path):
    for kind in KINDS:
        (tmp_path / f"{kind}.zip").write_bytes(bundle_of(kind).zipped())
    program = """
import pathlib, sys
import fraudstream.run.roles
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
for path in pathlib.Path().glob("*.zip"):
    model = Model(Bundle.unzipped(path.name, path.read_bytes()))
    print(model.contributions(model.check_matrix).any())
print({"sklearn", "imblearn", "xgboost"} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["True"] * len(KINDS) + ["set()"], done.stderr


def test_each_model_gives_the_same_scores_and_reasons_over_kafka(detector, bundle_of, trainer, stream, cut_ms):
    """One worker serves them in turn, each for its own stretch of the stream."""
    risk, expected, reasons = (
        history_snapshot(trainer.history, Settings().feature_set, EntityKeys(bytes), cut_ms),
        {},
        {},
    )
    ends = [stream.time_at_share(share) for share in np.linspace(0.75, 1, len(KINDS) + 1)]
    detector.publish(risk)
    for kind, start_ms, end_ms in zip(KINDS, ends, ends[1:], strict=False):
        detector.publish(release_records(bundle_of(kind), start_ms, kind))
        for scored in scored_as_by_the_command(bundle_of(kind), risk, stream, start_ms, end_ms):
            expected |= {each.transaction_id: (each.model, each.score, each.decision) for each in scored.decisions()}
            reasons |= {
                each.transaction_id: [(r.text, r.contribution) for r in each.reasons] for each in scored.alerts()
            }

    detector.start("aggregator", "scorer")
    detector.replay(stream, decide_from_ms=cut_ms)
    decisions = detector.wait_for(detector.topics.decisions, len(expected))

    assert {each["transaction_id"]: (each["model"], each["score"], each["decision"]) for each in decisions} == expected
    assert len({each["model"] for each in decisions}) == len(KINDS)
    alerts = detector.read(detector.topics.alerts)
    assert (
        {a["transaction_id"]: [(r["text"], r["contribution"]) for r in a["reasons"]] for a in alerts} == reasons != {}
    )
