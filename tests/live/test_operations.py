"""explain, status, dead-letters and warm, on a running detector."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest

from fraudstream.operations.explain import NoDecision, explain
from fraudstream.operations.status import status
from fraudstream_core.control.records import try_decode_control
from tests.support.detector import eventually
from tests.support.rows import payment

DAY = 86_400


@pytest.fixture
def live(detector, first_model):
    detector.publish(first_model.records("first"))
    detector.start("aggregator", "scorer")
    return detector


def _file(payments):
    rows = (",".join(map(str, each.values())) for each in payments)
    Path("past.csv").write_text("\n".join([",".join(payments[0]), *rows]))
    return "past.csv"


def test_explain_computes_a_decision_again_from_the_topics_or_the_archive(live, stream, cut_ms, first_model):
    live.replay(stream, decide_from_ms=cut_ms)
    live.drain()
    alert = live.read(live.topics.alerts)[-1]
    live.publish(first_model.records("a later release"))

    shown = live.cli_json("explain", alert["transaction_id"])
    assert shown["matches"] and shown["differences"] == {}
    assert shown["decision"].items() <= alert.items()
    assert (shown["transaction"], shown["reasons"]) == (alert["transaction"], alert["reasons"])
    assert sum(each["amount"] >= 0 for each in shown["earlier_payments"]) == shown["features"]["card_count_30d"] > 0
    assert alert["model"] in live.cli("explain", alert["transaction_id"]).stdout
    with pytest.raises(NoDecision, match="no decision on 'unknown'"):
        explain(live.kafka, "unknown")

    retrainer = live.start("retrainer")
    eventually(lambda: not live.kafka.lag("retrainer", live.topics.features))
    retrainer.stop()
    live.delete_records(live.topics.features)
    archived = live.cli_json("explain", alert["transaction_id"])
    assert archived["matches"] and shown["nearest_cases"] == [] and len(archived["nearest_cases"]) == 5
    assert all(each["event_time"] < alert["event_time"] for each in archived["nearest_cases"])
    assert "nearest past case" in live.cli("explain", alert["transaction_id"]).stdout

    # The home folder stands in for a release and a bundle that have left the control topic.
    def unless_deleted(message):
        return None if message.key.startswith((b"release/", b"model/")) else try_decode_control(message)

    with patch("fraudstream.operations.explain.try_decode_control", unless_deleted):
        assert explain(live.kafka, alert["transaction_id"]).matches

    # Without the history that warmed the card, the features cannot come out the same.
    live.delete_records(live.kafka.history_topic)
    altered = explain(live.kafka, alert["transaction_id"])
    assert not altered.matches and "card_count_30d" in altered.differences


def test_status_and_dead_letters_show_what_was_refused_and_send_it_again(live, first_model):
    live.send([payment("a", merchant_id="\x1b[2J"), payment("b", 1, amount="ten"), b"\x1b[2J"])
    live.drain()
    seen = live.cli_json("status", "--seconds", "0")
    assert (seen["live_model"], seen["dead_letters"], seen["drift"]) == (first_model.bundle.version, 2, None)
    states = {role: (figures["state"], figures["lag"] > 0) for role, figures in seen["roles"].items()}
    assert states == {
        "aggregator": ("running", False),
        "scorer": ("running, fused", False),
        "retrainer": ("stopped", True),
    }

    assert "merchant_id: \\x1b[2J" in live.cli("explain", "a").stdout
    listed = live.cli_json("dead-letters", "list")
    assert listed["causes"] == {"malformed": 2}
    assert "\\x1b[2J" in [letter["record"] for letter in listed["letters"]]
    again = live.cli_json("dead-letters", "resend", "--cause", "malformed")
    assert (again["sent"], len(again["still_refused"])) == (0, 2)
    (name,) = (letter["name"] for letter in listed["letters"] if "ten" in letter["record"])
    Path("fixed.json").write_text(json.dumps(payment("b", 1)))
    assert live.cli_json("dead-letters", "resend", name, "--fixed", "fixed.json")["sent"] == 1
    live.drain()
    assert live.features()["b"]["card_count_1h"] == 1

    live.children[0].stop()
    live.send([payment("c", 2), payment("d", 3)])
    aggregator = status(live.kafka, 0)["roles"]["aggregator"]
    assert (aggregator["state"], aggregator["lag"]) == ("stopped", 2)


def test_warming_leaves_the_transactions_topic_alone_and_outlasts_redis(detector, first_model):
    past = [payment("long ago", -40 * DAY), payment("earlier", -60), payment("in both", 0)]
    detector.send(past[-1:])
    assert detector.cli_json("warm", _file(past))["warmed"] == 2
    assert len(detector.read(detector.topics.transactions)) == 1

    detector.publish(first_model.records("first"))
    detector.start("aggregator", "scorer")
    detector.checkpointed()
    detector.redis.delete(*detector.redis.keys(f"*{detector.settings.bus.namespace}*"))
    detector.send([payment("later", 60), payment("new card", card="c-2")])
    detector.checkpointed()
    rows = detector.features()
    assert {name: row["card_count_1h"] for name, row in rows.items()} == {"in both": 1, "later": 2, "new card": 0}
    assert not rows["in both"]["partial_history"] and not rows["later"]["partial_history"]

    absent = [f"--column={field}=" for field in ("merchant_id", "category", "country", "device_id", "lat", "lon")]
    refusal = detector.cli("warm", _file(past[:1]), *absent)
    assert refusal.returncode == 1 and "would miss the days between" in refusal.stderr


def test_where_retention_is_short_the_archive_fills_the_windows(live):
    live.start("retrainer")
    live.send([payment("a", 0), payment("b", 60)])
    live.drain()
    eventually(lambda: not live.kafka.lag("retrainer", live.topics.features))
    live.delete_records(live.topics.transactions)
    live.send([payment("c", 120)])
    live.checkpointed()
    assert explain(live.kafka, "c").matches
    live.redis.delete(*live.redis.keys(f"*{live.settings.bus.namespace}*"))

    assert live.cli_json("warm")["warmed"] == 2
    live.checkpointed()
    live.send([payment("d", 180)])
    live.drain()
    assert live.features()["d"]["card_count_1h"] == 3
