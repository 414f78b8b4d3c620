"""Text attributes, kinds and issuer prefixes on real topics, in each format and by each way in."""

import json

import pyarrow as pa
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer

from fraudstream.console.auth.roles import Role
from fraudstream.operations.dead_letters import resend
from fraudstream.sandbox.processes import free_ports
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from tests.console.support import Site
from tests.live.test_bank_formats import AUTHORISATION, BY_TOPIC, MAPPING, authorisation, context
from tests.support.card_numbers import VISA, everything_on, leaks
from tests.support.rows import NOW_MS, payment, transactions_of

FILE = f"""transaction_id,event_time,amount,card_number,kind,status,original_id,email,zip,risk,note
a,2026-03-02T12:00:00Z,500,{VISA},Pre-Auth,Approved,,Ann@b.example,01234,0.5,card {VISA} 12/28 737
b,2026-03-02T12:01:00Z,500,{VISA},Reversal,Approved,a,Ann@b.example,SW1A,high,
c,2026-03-02T12:02:00Z,900,536518******2108,Sale,Declined,,,,90071992547409931,
"""


def on_the_topic(detector):
    serde, batches = ingest_serde(detector.kafka), detector.kafka.read_batches(detector.topics.transactions)
    rows = pa.Table.from_batches([serde.transactions(batch).batch for batch in batches]).sort_by("transaction_id")
    return contents(rows)


def contents(rows):
    return [row | {name: dict(row[name] or ()) for name in ("attributes", "texts")} for row in rows.to_pylist()]


@pytest.mark.parametrize(("write", "mapping"), [("json", MAPPING), ("avro", None), ("protobuf", None)])
def test_a_file_and_its_replay_give_the_same_columns(detector, tmp_path, request, write, mapping):
    if write != "json":
        url = request.getfixturevalue("protobuf_registry" if write == "protobuf" else "registry")
        detector.change(schema_registry=SchemaRegistryPolicy(url=url, write=write))
    detector.change(mapping=mapping or FieldMapping())
    (path := tmp_path / "file.csv").write_text(FILE)
    stream = read_file(path, NOW_MS, tokens=ingest_serde(detector.kafka).tokens)
    Replay(detector.kafka, Backfill, Pace()).run(stream, 0)

    assert (rows := on_the_topic(detector)) == contents(transactions_of(stream))
    assert [(row["kind"], row["outcome"], row["original_id"], row["bin"]) for row in rows] == [
        ("preauthorisation", "approved", None, "401288"),
        ("reversal", "approved", "a", "401288"),
        ("purchase", "declined", None, "536518"),
    ]
    assert [row["texts"].get("risk") for row in rows] == [None, "high", "90071992547409931"]
    assert leaks(everything_on(detector.kafka, detector.topics.transactions), [VISA]) == {}


def test_the_banks_own_avro_gives_its_texts_and_its_outcome(detector, registry):
    mapping = MAPPING.model_copy(update={"columns": MAPPING.columns | {"outcome": "answer.response_code"}})
    detector.change(mapping=mapping, schema_registry=SchemaRegistryPolicy(url=registry))
    more = [{"name": "email", "type": ["null", "string"]}, {"name": "answer", "type": {"type": "map", "values": "int"}}]
    schema = json.dumps(AUTHORISATION | {"fields": AUTHORISATION["fields"] + more})
    serialise = AvroSerializer(SchemaRegistryClient({"url": registry}), schema, conf=BY_TOPIC)
    record = authorisation("a") | {"email": "a@b.example", "answer": {"response_code": 51}}
    detector.send([serialise(record, context(detector.topics.transactions))])
    (row,) = on_the_topic(detector)
    assert (row["texts"], row["outcome"], row["bin"]) == ({"email": "a@b.example"}, "declined", "401288")


@pytest.mark.slow
def test_text_reaches_alerts_over_http_and_by_a_resend_but_never_redis_or_the_control_topic(detector, first_model):
    detector.change(listen=f"127.0.0.1:{free_ports(1)[0]}")
    detector.publish(first_model.records("first"))
    detector.cli_json("rules", "add", "ann", 'attributes.email == "ann@b.example"')
    attributes = {"email": "ann@b.example", "risk": "0.5", "cvv": "737", "note": f"{VISA} 12/28"}
    detector.send([payment("late", 2**31, card=VISA, attributes=attributes)])
    detector.start("aggregator", "scorer")
    client, body = Site(detector).client(Role.service), payment("http", card=VISA, attributes=attributes)
    answer = client.post("/v1/decisions?deadline_ms=60000", json=body).raise_for_status().json()
    assert client.post("/v1/decisions", json=body | {"card_id": answer["card_id"]}).json() == answer
    assert client.post("/v1/decisions", json=payment("long", attributes={"a": "x" * 257})).status_code == 422

    detector.wait_for(detector.topics.dead_letters, 1)
    fixed = json.dumps(payment("resent", 5, card=VISA, attributes=attributes)).encode()
    assert resend(detector.kafka, [], "future_time", fixed, NOW_MS)["sent"] == 1
    for alert in detector.wait_for(detector.topics.alerts, 2):
        stored = alert["transaction"]
        assert (stored["bin"], stored["attributes"], stored["texts"]["email"]) == (
            "401288",
            {"risk": 0.5},
            "ann@b.example",
        )
        assert stored["texts"].keys() == {"email", "note"} and stored["texts"]["note"].startswith("ref_")
    stores = [data for _, data in everything_on(detector.kafka, detector.topics.control)]
    stores += [detector.redis.dump(key) for key in detector.redis.scan_iter(f"*{detector.settings.bus.namespace}*")]
    assert not any(b"b.example" in data for data in stores)
