"""`explain` on features of entities, which a rule has requested."""

from unittest.mock import patch

from fraudstream.operations.explain import explain
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_core.control.records import try_decode_control
from fraudstream_schemas.control import Rule, Rules
from tests.support.detector import eventually
from tests.support.rows import payment

NAMES = ["email_distinct_cards_1h", "email_amount_sum_1h", "email_fraud_count_7d"]


def test_explain_recomputes_an_entitys_windows_and_frauds_and_shows_their_payments(detector, first_model):
    request = FeatureSet.of(NAMES, {"email": ["email"]}).request()
    rule = Rule("farm", " and ".join(f"{name} > 0" for name in NAMES), "decline", features=request)
    detector.publish([*first_model.records("first"), Rules(1, (rule,))])
    detector.start("aggregator", "scorer")
    retrainer, ann = detector.start("retrainer"), {"texts": {"email": "ann@example.org"}}
    detector.send(
        [
            payment("old", -7_200, card="c-0", **ann),
            *(payment(number, number, card=f"c-{number}", **ann) for number in (1, 2, 3)),
            payment("other", 4, card="c-4", texts={"email": "bo@example.org"}),
            payment("undo", 5, card="c-3", kind="reversal", original_id="3"),
        ]
    )
    label = {"transaction_id": "old", "is_fraud": True, "reported_at": payment("", 6)["event_time"]}
    detector.send([label], detector.topics.labels)
    probes = iter(range(10, 3_000))

    def declined():
        detector.send([payment(name := str(second := next(probes)), second, 0, card="c-1", **ann)])
        return eventually(lambda: detector.features().get(name))["decided_by"] and name

    name = eventually(declined)
    detector.send([payment("later", 3_100, card="c-9", **ann)])
    eventually(lambda: "later" in detector.features() and not detector.kafka.lag("retrainer", detector.topics.features))
    retrainer.stop()

    shown = detector.cli_json("explain", name)
    assert shown["differences"] == {}
    assert [shown["features"][each] for each in NAMES] == [2, 20, 1]
    email = shown["entities"]["email"]
    assert [each["transaction_id"] for each in email["earlier_payments"]] == [
        "1",
        "2",
        "3",
        *map(str, range(10, int(name))),
    ]
    assert (email["value"], [each["transaction_id"] for each in email["frauds"]]) == ("ann@example.org", ["old"])
    assert "ann@example.org" in detector.cli("explain", name).stdout

    # The archive stands in for payments and reports that Kafka has deleted.
    def unless_deleted(message):
        return None if message.key.startswith((b"frauds/", b"reports/")) else try_decode_control(message)

    detector.delete_records(detector.topics.transactions)
    with patch("fraudstream.operations.explain.try_decode_control", unless_deleted):
        assert explain(detector.kafka, name).differences == {}
