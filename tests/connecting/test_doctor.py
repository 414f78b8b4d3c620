"""`doctor` against real servers, each with something wrong."""

import json
import re
from datetime import datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from confluent_kafka import TopicPartition
from redis import Redis

from fraudstream.operations.doctor.examination import examine
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.pan.key_check import CheckedTokens
from fraudstream_schemas.time import DAY_MS, to_ms
from tests.support.card_numbers import card_number
from tests.support.detector import Detector, cli
from tests.support.rows import between, transactions_of


@pytest.fixture
def payments(stream, cut_ms):
    rows = transactions_of(between(stream, cut_ms, cut_ms + DAY_MS)).to_pylist()
    return [row | {"event_time": row["event_time"].isoformat()} for row in rows]


@pytest.fixture
def installation(bank, first_model, tmp_path):
    def install(*arguments, **others):
        detector = Detector(bank(*arguments, **others), tmp_path)
        detector.publish(first_model.records("first"))
        return detector

    return install


def problems(kafka, check):
    """Returns the warnings and faults of the named checks, one to a line. Each must come with a fix."""
    findings = [each for each in examine(kafka, 2_000) if each.level != "ok"]
    assert all(each.mend for each in findings)
    return "\n".join(f"{each.level}: {each.detail} {each.mend}" for each in findings if each.check in check.split("|"))


def test_a_healthy_installation_passes_and_the_doctor_writes_and_shows_no_card_number(installation, payments, broker):
    detector, numbers = installation(), {}
    detector.send(
        [each | {"card_id": numbers.setdefault(each["card_id"], card_number(len(numbers)))} for each in payments]
    )
    detector.send([{"card_id": card_number(0), "transaction_id": "t", "event_time": card_number(0), "amount": 1}])
    label = {"transaction_id": "t", "is_fraud": True, "reported_at": "2026-03-06T09:00:00Z"}
    detector.send([label], detector.topics.labels)

    def state():
        ends = {plan.name: detector.kafka.offsets(plan.name) for plan in detector.kafka.plans.values()}
        return ends, broker.topics(), detector.redis.dbsize(), detector.settings.home.exists()

    before, as_json, as_text = state(), detector.cli("doctor", "--json"), detector.cli("doctor")

    assert state() == before
    assert (as_json.returncode, as_text.returncode) == (0, 0)
    findings = json.loads(as_json.stdout)["findings"]
    assert [(each["check"], each["level"]) for each in findings if each["level"] != "ok"] == [("records", "warning")]
    assert {"kafka", "redis", "topics", "acls", "retention", "model", "keys", "fields", "labels"} < {
        each["check"] for each in findings
    }
    assert "Mend: " in as_text.stdout
    assert "400000" not in as_json.stdout + as_json.stderr + as_text.stdout + as_text.stderr


class Unauthorised(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(401)


def test_each_server_that_refuses_is_a_finding_of_its_own_without_the_password(bank):
    with HTTPServer(("127.0.0.1", 0), Unauthorised) as registry:
        Thread(target=registry.handle_request, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{registry.server_port}"
        settings = bank(redis_password="hunter2", schema_registry={"url": url})
        wrong = {"FRAUDSTREAM_BUS__CLIENT__SASL_PASSWORD": "hunter2"}
        done = cli("doctor", "--json", environment=settings.environment() | wrong)
    mends = {each["check"]: each["mend"] for each in json.loads(done.stdout)["findings"] if each["level"] == "fault"}
    assert done.returncode == 1 and mends.keys() == {"kafka", "redis", "registry"}
    assert all("refused the credentials" in mend for mend in mends.values())
    assert "hunter2" not in done.stdout + done.stderr


def test_before_the_first_run_it_names_what_is_missing_and_creates_nothing(bank, broker, namespace):
    before, output = broker.topics(), problems(Kafka(bank({"labels": f"{namespace}.chargebacks"})), "topics|model")
    assert f"fault: Kafka has no topic {namespace}.chargebacks. Correct topics.labels" in output
    assert "warning: These topics of ours do not exist yet" in output
    assert "train FILE --promote" in output
    assert broker.topics() == before


def test_topics_that_would_lose_records_are_named_with_the_command_that_fixes_them(bank, broker, namespace):
    broker.create_topic(f"{namespace}.transactions", config={"retention.ms": str(3 * DAY_MS)})
    broker.create_topic(f"{namespace}.control", partitions=2)
    broker.create_topic(f"{namespace}.alerts", config={"cleanup.policy": "compact"})
    broker.create_topic(f"{namespace}.features", config={"max.message.bytes": "10000", "retention.bytes": "1000000"})
    output = problems(Kafka(bank()), "topics|retention")
    for words in (
        "transactions keeps 3 days",
        f"--topic {namespace}.transactions --add-config retention.ms={39 * DAY_MS}",
        "control has 2 partitions",
        "control expires its records",
        "alerts is compacted",
        "at most 10,000 bytes",
        "features is limited by size",
    ):
        assert words in output


def test_missing_rights_are_faults_unless_only_an_extra_needs_them(installation, namespace):
    withheld = {("WRITE", f"{namespace}.alerts"), ("WRITE", f"{namespace}.labels")}
    detector = installation(
        allowed=lambda grant: (grant.operation, grant.name) not in withheld and grant.operation != "DESCRIBE_CONFIGS"
    )
    output = problems(detector.kafka, "acls|retention")
    assert f"fault: This user may not write {namespace}.alerts." in output
    assert f"warning: This user may not write {namespace}.labels. That is needed only for analysts" in output
    assert "Allow DescribeConfigs" in output


def test_a_group_that_may_not_be_joined_is_a_fault(bank, namespace):
    kafka = Kafka(bank(allowed=lambda grant: grant.resource != "GROUP"))
    assert f"fault: This user may not join the group {namespace}.aggregator." in problems(kafka, "acls")


def test_an_eviction_policy_is_seen_by_a_user_who_may_not_run_config(bank, redis):
    Redis.from_url(redis.url, password=redis.password).config_set("maxmemory-policy", "allkeys-lru", "maxmemory", "1gb")
    assert "fault: Redis has the eviction policy allkeys-lru" in problems(Kafka(bank()), "redis")


@pytest.mark.parametrize(
    ("changed", "check", "words"),
    [
        (lambda each: each | {"amount": each["amount"] * 100}, "fields", "minor_units"),
        (lambda each: each | {"merchant_id": None}, "fields", "merchant_id is in 0% of payments"),
        (lambda each: each | {"category": "5411"}, "fields", "category that the model has never seen"),
        (lambda each: each | {"card_id": None}, "fields", "have no card_id"),
        (
            lambda each: {name.upper(): value for name, value in each.items()},
            "records",
            "columns and time format in [mapping]",
        ),
        (lambda each: each | {"event_time": "2999-01-01T00:00:00Z"}, "records", "future_time"),
    ],
)
def test_records_that_the_model_would_misread_are_faults(installation, payments, changed, check, words):
    detector = installation()
    detector.send(map(changed, payments))
    output = problems(detector.kafka, check)
    assert output.startswith("fault") and words in output


def test_the_mapping_fixes_what_it_found(installation, payments):
    detector = installation(mapping={"minor_units": 2, "columns": {"amount": "sum.cents"}})
    detector.send(each | {"amount": None, "sum": {"cents": round(each["amount"] * 100)}} for each in payments)
    assert problems(detector.kafka, "records|fields|keys") == ""


@pytest.mark.parametrize(
    ("partitioner", "words"),
    [("random", "fault: .* several partitions.*rekey_from"), ("consistent", '"consistent_random"')],
)
def test_cards_that_are_split_or_assigned_by_another_partitioner(installation, payments, partitioner, words):
    detector = installation()
    detector.send(payments, partitioner=partitioner, **{"sticky.partitioning.linger.ms": 0})
    assert re.search(words, problems(detector.kafka, "keys"))


def test_with_rekeying_it_reads_the_banks_topic_and_ignores_its_keys(installation, payments, broker, namespace):
    broker.create_topic(source := f"{namespace}.source")
    detector = installation(rekey_from=source)
    producer = Kafka(detector.settings.on_sandbox(broker.inside, "")).producer()
    for each in payments:
        # As if the times were local, two hours east, and named no zone.
        stamp_ms = to_ms(datetime.fromisoformat(each["event_time"])) - 7_200_000
        producer.produce(source, json.dumps(each), each["transaction_id"], timestamp=stamp_ms)
    assert producer.flush(30) == 0
    assert problems(detector.kafka, "keys|records|times").startswith("warning: Payments are dated 2.0 hours after")


def test_another_card_key_and_a_gap_in_the_log_are_faults(installation, payments, broker):
    detector = installation(cards={"key": "a" * 32})
    CheckedTokens(detector.kafka).check_key()
    detector.send(payments)
    consumer = detector.kafka.consumer("aggregator")
    consumer.commit(offsets=[TopicPartition(detector.topics.transactions, 0, 1)], asynchronous=False)
    consumer.close()
    for deleted in broker.admin.delete_records([TopicPartition(detector.topics.transactions, 0, 5)]).values():
        deleted.result()
    elsewhere = detector.settings.model_copy(update={"cards": CardPolicy(key="b" * 32)})
    output = problems(Kafka(elsewhere), "card key|offsets")
    assert "FRAUDSTREAM_CARDS__KEY" in output and "4 offsets" in output


def test_it_tells_what_is_read_as_text_and_as_kinds_and_what_is_not_read(installation, payments):
    detector = installation()
    extra = {"email": "a@b.example", "attributes": {"city": "Oslo", "response_code": "05"}}
    kinds = [{"kind": kind} for kind in ("sale", "reversal", "odd")]
    detector.send([each | extra | kinds[at % 3] for at, each in enumerate(payments[:90])])
    told = "\n".join(f"{each.level}: {each.detail}" for each in examine(detector.kafka, 2_000))
    for expected in (
        "ok: These are text, .*city",
        "warning: These fields are not read: email",
        "ok: By kind: 30 .*, 30 ",
        "warning: 30 of 90 payments have a value of kind that gives no kind",
        "warning: No payment has an outcome, .* response_code",
        "warning: 30 reversals do not name",
    ):
        assert re.search(expected, told)
    assert "Oslo" not in told and "example" not in told
