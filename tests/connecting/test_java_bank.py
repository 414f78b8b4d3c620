"""The detector between a bank's Java producer and its Java consumer, on secured servers, set up as the manual says."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fastavro
import psutil
import pytest

from fraudstream.offline.driver import FastPath
from fraudstream.sandbox.processes import Child
from fraudstream.sandbox.servers import java
from fraudstream.settings import Settings
from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.acls import Grant
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.time import DAY_MS
from tests.support.card_numbers import card_number
from tests.support.detector import cli, eventually
from tests.support.rows import batch_of, between, transactions_of

HERE = Path(__file__).parent
TEXTS = ("merchant_id", "category", "channel", "country", "currency", "device_id")
AUTHORISATION = {
    "type": "record",
    "name": "bank.Authorisation",
    "fields": [
        {"name": "reference", "type": "string"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {"name": "cents", "type": "long"},
        {"name": "card", "type": {"type": "record", "name": "Card", "fields": [{"name": "pan", "type": "string"}]}},
        *({"name": name, "type": ["null", "string"]} for name in TEXTS),
        *({"name": name, "type": ["null", "double"]} for name in ("lat", "lon")),
    ],
}
SETTINGS = """
kafka = "{settings.kafka}"
redis = "{redis}"
[topics]
{topics}
[bus]
namespace = "{settings.bus.namespace}"
[bus.client]
security.protocol = "SASL_SSL"
ssl.ca.location = "{ca}"
sasl.mechanism = "SCRAM-SHA-512"
sasl.username = "{settings.bus.namespace}"
[schema_registry]
url = "{registry}"
write = "avro"
[mapping]
minor_units = 2
columns = {{transaction_id = "reference", event_time = "at", amount = "cents", card_id = "card.pan"}}
"""


@pytest.fixture
def java_bank(bank_jars, broker, namespace, registry, tmp_path):
    login = 'org.apache.kafka.common.security.scram.ScramLoginModule required username="{}" password="{}";'
    properties = {
        "bootstrap.servers": broker.scram,
        "security.protocol": "SASL_SSL",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": broker.certificates.ca,
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.jaas.config": login.format(user := f"{namespace}-bank", broker.user(user)["sasl.password"]),
    }
    (file := tmp_path / "bank.properties").write_text("\n".join(map("=".join, properties.items())))

    def run(verb, topic, *arguments):
        operation = "WRITE" if verb == "send" else "READ"
        broker.allow(user, [Grant("TOPIC", topic, operation), Grant("GROUP", topic, "READ")])
        program = [*java(), "-XX:TieredStopAtLevel=1", "-cp", f"{bank_jars}/*", HERE / "bank" / "Bank.java"]
        return subprocess.check_output([*program, file, registry, verb, topic, *map(str, arguments)], timeout=180)

    return run


@pytest.mark.slow
def test_java_sends_avro_and_reads_the_alerts(
    bank, broker, redis, registry, namespace, java_bank, stream, cut_ms, first_model, tmp_path
):
    rows, numbers = transactions_of(between(stream, cut_ms, cut_ms + 7 * DAY_MS)).to_pylist(), {}
    with Path("payments.avro").open("wb") as file:
        for row in rows:
            row["card_id"] = numbers.setdefault(row["card_id"], card_number(len(numbers)))
            row |= {"reference": row["transaction_id"], "at": row["event_time"], "card": {"pan": row["card_id"]}}
            row |= {"cents": round(row["amount"] * 100), "event_time": row["event_time"].isoformat()}
        fastavro.writer(file, AUTHORISATION, rows)
    in_process = FastPath(Settings())
    in_process.publish(first_model.records("first"))
    plain = batch_of([row | {"at": None, "amount": row["cents"] / 100} for row in rows])
    expected = {each.transaction_id: each for each in in_process.decide(in_process.features(plain)).alerts()}
    assert len(expected) > 10

    names = {"transactions": f"{namespace}-bank.authorisations", "alerts": f"{namespace}-bank.alerts"}
    for name in names.values():
        broker.create_topic(name, partitions=4)
    settings = bank(names, allowed=lambda grant: not grant.only_for or grant.operation == "CREATE")
    topics = "\n".join(f'{field} = "{name}"' for field, name in settings.topics)
    addresses = {"redis": redis.settings["redis"], "ca": broker.certificates.ca, "registry": registry}
    Path("fraudstream.toml").write_text(SETTINGS.format(settings=settings, topics=topics, **addresses))
    secrets = settings.bus.client["sasl.password"], redis.settings["redis_password"]
    Path("secrets").mkdir()
    Path("secrets/FRAUDSTREAM_BUS__CLIENT__SASL_PASSWORD").write_text(secrets[0])
    environment = os.environ | {"FRAUDSTREAM_SECRETS": "secrets", "FRAUDSTREAM_REDIS_PASSWORD": secrets[1]}
    kafka = Kafka(settings)
    create_topics(kafka)
    publish_control(kafka, first_model.records("first"))

    worker = Child([sys.executable, "-m", "fraudstream", "run", "aggregator", "scorer"], tmp_path / "log", environment)
    try:
        java_bank("send", names["transactions"], "payments.avro")
        eventually(lambda: not worker.running or not kafka.lag("aggregator", names["transactions"]))
        assert worker.running, worker.log.read_text()
        printed = java_bank("read", names["alerts"], HERE.parents[1] / "schemas/avro/alert.avsc", len(expected))
        family = psutil.Process().children(recursive=True)
        commands = str([each.as_dict(["cmdline"]) for each in family])
    finally:
        worker.stop()

    alerts = [json.loads(line) for line in printed.splitlines()]
    assert sorted(alert["transaction_id"] for alert in alerts) == sorted(expected)
    for alert in alerts:
        ours = expected[alert["transaction_id"]]
        assert (alert["score"], alert["decision"]) == (ours.score, ours.decision)
        assert alert["transaction"]["amount"] == ours.transaction.amount
        assert [reason["text"] for reason in alert["reasons"]] == [reason.text for reason in ours.reasons]
        assert alert["card_id"].startswith("tok_") and alert["card_id"].endswith(ours.card_id[-4:])

    examined = cli("doctor", "--json", environment=environment)
    assert examined.returncode == 0, examined.stdout
    levels = {each["check"]: each["level"] for each in json.loads(examined.stdout)["findings"]}
    assert {levels[check] for check in ("kafka", "redis", "registry", "records", "keys", "fields")} == {"ok"}
    output = commands + worker.log.read_text() + examined.stdout + examined.stderr + printed.decode()
    assert not [secret for secret in (*secrets, *numbers.values()) if secret in output]
