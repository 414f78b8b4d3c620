"""The whole detector on real Kafka and Redis."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.offline.files import train_file
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.store.data_dir import DataDir
from tests.support.detector import eventually
from tests.support.rows import NOT_EXPORTED, between, payment


@pytest.mark.parametrize(
    "processes", [[("aggregator", "scorer")], [("aggregator",), ("scorer",)]], ids=["fused", "apart"]
)
def test_scores_over_kafka_equal_those_of_the_score_command(detector, stream, cut_ms, first_model, processes):
    registry, bundle = DataDir(detector.settings.home).registry, first_model.bundle
    registry.save(bundle, first_model.merchant_risk)
    registry.register(ModelRecord(bundle.version, bundle.manifest.training.as_of, "test", False, ""))
    pq.write_table(_table(between(stream, end_ms=cut_ms)), "history.parquet")
    pq.write_table(_table(between(stream, cut_ms)), "new.parquet")
    done = detector.cli("score", "new.parquet", "--history", "history.parquet", "--out", "scores.parquet")
    assert done.returncode == 0, done.stderr
    expected = pq.read_table("scores.parquet").to_pylist()

    detector.publish(first_model.records("first"))
    for roles in processes:
        detector.start(*roles)
    detector.replay(stream, decide_from_ms=cut_ms)
    decisions = detector.wait_for(detector.topics.decisions, len(expected))

    assert sorted(map(_verdict, decisions)) == sorted(map(_verdict, expected))
    alerts = detector.read(detector.topics.alerts)
    reasons = {alert["transaction_id"]: "; ".join(reason["text"] for reason in alert["reasons"]) for alert in alerts}
    assert reasons == {row["transaction_id"]: row["reasons"] for row in expected if row["decision"] != "allow"} != {}


def _table(stream):
    return pa.table(stream.whole()).drop_columns(NOT_EXPORTED)


def _verdict(row):
    return row["transaction_id"], row["score"], row["decision"]


def test_a_replay_with_the_retrainer_gives_the_models_and_decisions_of_a_backtest(detector, stream):
    start_ms = stream.time_at_share(0.65)
    retrain = RetrainPolicy(policy="monthly", refresh="18d")
    settings = detector.settings = detector.settings.model_copy(update={"retrain": retrain})
    expected = {}

    def note(scored, _driver):
        expected.update((each.transaction_id, (each.score, each.decision, each.model)) for each in scored.decisions())

    offline = backtest(stream, settings, Period(start_ms), on_scored=note)
    home = DataDir(settings.home)
    with home.staging_folder() as scratch:
        detector.publish(train_file(stream, settings, scratch, start_ms, lambda rows: None, keep=True).records("first"))
        home.submit_import(scratch)
    detector.start("aggregator", "scorer")
    detector.start("retrainer")
    eventually(lambda: detector.kafka.members("retrainer") and detector.kafka.members("aggregator"))
    detector.replay(stream, decide_from_ms=start_ms)
    decisions = detector.wait_for(detector.topics.decisions, len(expected))

    assert [entry.promoted for entry in offline.models] == [True]
    assert home.registry.list_models() == offline.models
    assert {each["transaction_id"]: (each["score"], each["decision"], each["model"]) for each in decisions} == expected
    assert [report["feature_psi"] for report in detector.read(detector.topics.drift)] == [
        report.feature_psi for report in offline.drift
    ]
    assert json.loads(detector.cli("models", "--json").stdout)["live"] == offline.models[0].version


def test_without_a_model_the_scorer_says_so_and_waits(detector, first_model):
    worker = detector.start("aggregator", "scorer")
    detector.send([payment("a"), payment("b", 1)])
    eventually(lambda: "works on partitions" in worker.log.read_text())
    assert "No model yet" in worker.log.read_text()
    assert detector.read(detector.topics.decisions) == []

    detector.publish(first_model.records("first"))
    assert [each["transaction_id"] for each in detector.wait_for(detector.topics.decisions, 2)] == ["a", "b"]


def test_bad_records_become_dead_letters_and_the_stream_goes_on(detector, first_model):
    detector.publish(first_model.records("first"))
    detector.start("aggregator", "scorer")
    reused, cardless = payment("a", 5), payment("n", card=None)
    detector.send([payment("a"), b"{broken", b"\xff", reused, cardless, payment("b", 9)])

    letters = detector.wait_for(detector.topics.dead_letters, 4)
    assert sorted(letter["cause"] for letter in letters) == ["id_reused", "malformed", "malformed", "no_card"]
    assert {letter["topic"] for letter in letters} == {detector.topics.transactions}
    assert [each["transaction_id"] for each in detector.wait_for(detector.topics.decisions, 2)] == ["a", "b"]


def test_any_redis_client_can_read_a_cards_figures(detector):
    detector.start("aggregator")
    detector.send([payment("a", 0, 10), payment("b", 7_200, 20), payment("c", 7_260, 40)])
    detector.drain()
    key = f"{detector.settings.bus.namespace}:card:c-1"
    assert eventually(
        lambda: (figures := json.loads(detector.redis.get(key) or "{}")).get("count_24h") == 3 and figures
    ) == {
        "as_of": "2026-03-02T14:01:00.000Z",
        "count_1h": 2,
        "amount_sum_1h": 60,
        "amount_mean_1h": 30,
        "count_24h": 3,
        "amount_sum_24h": 70,
        "amount_mean_24h": 23.333,
    }
