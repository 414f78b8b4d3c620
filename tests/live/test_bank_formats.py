"""The bank's topics as they are: its field names, its formats, and its keys."""

import json
import re
import tomllib
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import httpx
import msgspec
import numpy as np
import pyarrow as pa
import pytest
from confluent_kafka import TopicPartition, murmur2
from confluent_kafka.admin import NewTopic
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from fraudstream.console.auth.roles import Role
from fraudstream.operations.warm import warm
from fraudstream.sandbox.processes import free_ports
from fraudstream.settings import Settings
from fraudstream_aggregator.recovery.backfill import Backfill
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_core.serde.framing import BadFrame, Framing
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_producer.pacing import Pace
from fraudstream_producer.service import Replay
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import TRANSACTIONS
from fraudstream_schemas.errors import BadSetting, Unreachable
from fraudstream_schemas.events import Alert, Decision, Label, Transaction
from fraudstream_schemas.time import to_datetime
from tests.console.support import Site, alert
from tests.support.card_numbers import VISA, everything_on, grouped, leaks, with_check_digit
from tests.support.detector import eventually, wait_for_log
from tests.support.registry import stand_in_server
from tests.support.rows import NOON_MS, batch_of, between, features_by_id, payment, transactions_of

BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}
MAPPING = FieldMapping(
    columns={"transaction_id": "ref", "event_time": "at", "amount": "cents", "card_id": "card.pan"}, minor_units=2
)
AUTHORISATION = {
    "type": "record",
    "name": "Authorisation",
    "fields": [
        {"name": "ref", "type": "string"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-micros"}},
        {"name": "cents", "type": {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 0}},
        {"name": "card", "type": {"type": "record", "name": "Card", "fields": [{"name": "pan", "type": "long"}]}},
    ],
}
PROTO = """name: "bank.proto" package: "bank" syntax: "proto3"
message_type {name: "Card" field {name: "pan" number: 1 type: TYPE_UINT64}}
enum_type {name: "Channel" value {name: "SHOP" number: 0}}
message_type {
  name: "Authorisation"
  field {name: "card" number: 1 type: TYPE_MESSAGE type_name: ".bank.Card"}
  field {name: "cents" number: 2 type: TYPE_INT64}
  field {name: "channel" number: 3 type: TYPE_ENUM type_name: ".bank.Channel"}
}"""


def context(topic):
    return SerializationContext(topic, MessageField.VALUE)


def authorisation(ref, seconds=0, cents=4250):
    return {
        "ref": ref,
        "at": to_datetime(NOON_MS + 1000 * seconds),
        "cents": Decimal(cents),
        "card": {"pan": int(VISA)},
    }


@pytest.mark.servers
@pytest.mark.parametrize("write", ["avro", "json-schema", "protobuf"])
def test_each_event_comes_back_from_each_format(write, request):
    url = request.getfixturevalue("protobuf_registry" if write == "protobuf" else "registry")
    framing, full = Framing(SchemaRegistryPolicy(url=url, write=write)), alert("t-1")
    full.transaction.attributes, full.rules = {"V1": -1.5, "pin": True}, 0
    full.transaction.texts, full.transaction.kind = {"email": "a@example.com"}, "refund"
    decision = Decision(*msgspec.structs.astuple(full)[: len(Decision.__struct_fields__)])
    for event in (full, decision, full.transaction, Label("t-1", False, datetime(2026, 1, 1, tzinfo=UTC))):
        (framed,) = framing.write(f"{write}-{type(event).__name__}", type(event), [msgspec.json.encode(event)])
        plain = Framing(SchemaRegistryPolicy(url=url)).read(framed)
        assert (framed[0], msgspec.json.decode(plain, type=type(event))) == (0, event)
    for damaged in (framed[:3], framed[:8], b"\0\0\0\xff\xff" + framed[5:]):
        with pytest.raises(BadFrame):
            framing.read(damaged)


def test_a_banks_protobuf_is_read_without_its_classes(protobuf_registry):
    file = descriptor_pool.DescriptorPool().Add(text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto()))
    kind = message_factory.GetMessageClass(file.message_types_by_name["Authorisation"])
    serialise = ProtobufSerializer(kind, SchemaRegistryClient({"url": protobuf_registry}), BY_TOPIC)
    plain = Framing(SchemaRegistryPolicy(url=protobuf_registry)).read(serialise(kind(card={"pan": 7}), context("bank")))
    assert json.loads(plain) == {"card": {"pan": 7}, "cents": 0, "channel": "SHOP"}


def test_a_registry_that_refuses_or_is_away_rejects_no_record(registry):
    value = [json.dumps(payment("a")).encode()]
    AvroSerializer(SchemaRegistryClient({"url": registry}), '"string"', conf=BY_TOPIC)("record", context("taken"))
    httpx.put(f"{registry}/config/taken-value", json={"compatibility": "FULL"}, trust_env=False).raise_for_status()
    with pytest.raises(BadSetting, match="refuses our avro schema for taken-value"):
        Framing(SchemaRegistryPolicy(url=registry, write="avro")).write("taken", Transaction, value)
    with pytest.raises(Unreachable):
        Framing(SchemaRegistryPolicy(url=registry.replace("apis", "wrong"))).read(b"\0\0\0\0\1\0")


@pytest.mark.parametrize("stray", [b"\0\xff\xfe\xfd\xfc and so on", b"\1 is how this record happens to begin"])
def test_a_record_that_only_looks_framed_is_rejected_and_stops_nothing(registry, stray):
    with pytest.raises(BadFrame, match="does not have the schema"):
        Framing(SchemaRegistryPolicy(url=registry)).read(stray)


def test_a_backlog_of_records_with_an_unknown_schema_asks_the_registry_once():
    with stand_in_server() as server:
        working, asked = server.RequestHandlerClass, []
        server.RequestHandlerClass = type("Counting", (working,), {"log_request": lambda *_: asked.append(1)})
        _, faults = Framing(SchemaRegistryPolicy(url=server.url)).read_all([b"\0\0\0\0\7\0"] * 50, nulls=True)
    assert (len(faults), len(asked)) == (50, 1)


@pytest.mark.long
def test_the_banks_avro_is_decided_on_and_every_role_follows_the_format(detector, first_model, registry):
    topics, client = detector.topics, SchemaRegistryClient({"url": registry})
    policy = SchemaRegistryPolicy(url=registry, write="avro")
    detector.change(mapping=MAPPING, schema_registry=policy, listen=f"127.0.0.1:{free_ports(1)[0]}")
    detector.publish(first_model.records("first"))
    detector.cli_json("rules", "add", "all", "amount > 0")
    serialise = AvroSerializer(client, json.dumps(AUTHORISATION), conf=BY_TOPIC)
    good, late = (
        serialise(each, context(topics.transactions)) for each in (authorisation("a"), authorisation("b", 2**31))
    )
    producer = detector.kafka.producer()
    for value in (good, late, good[:-2]):
        producer.produce(topics.transactions, value, VISA)
    producer.flush()
    detector.start("aggregator", "scorer", "retrainer")
    site = Site(detector)

    answer = site.client(Role.service).post("/v1/decisions?deadline_ms=60000", json=payment("c", 5, card=VISA)).json()
    assert (answer["decision"], detector.features()["c"]["card_amount_sum_1h"]) == ("review", 42.5)
    alerts = [AvroDeserializer(client)(message.value) for message in detector.kafka.read_all(topics.alerts)]
    assert [msgspec.convert(each, Alert).transaction.amount for each in alerts] == [42.5, 10]
    analyst = site.client(Role.analyst)
    eventually(lambda: analyst.post("/v1/alerts/a/verdict", json={"is_fraud": True}).is_success)
    assert detector.wait_for(topics.labels, 1)[0]["source"] == "analyst"
    letters = detector.cli_json("dead-letters", "list")["letters"]
    assert [(each["cause"], '"ref":"b"' in each["record"]) for each in letters] == [
        ("future_time", True),
        ("malformed", False),
    ]
    assert leaks(everything_on(detector.kafka, topics.dead_letters), [VISA]) == {}


def test_a_worker_waits_for_its_registry(detector, first_model, protobuf_registry):
    (framed,) = Framing(SchemaRegistryPolicy(url=protobuf_registry, write="protobuf")).write(
        detector.topics.transactions, Transaction, [json.dumps(payment("a")).encode()]
    )
    detector.publish(first_model.records("first"))
    detector.send([framed])
    with stand_in_server() as server:
        server.schemas += [
            httpx.get(f"{protobuf_registry}/schemas/ids/{framed[4]}?format=serialized", trust_env=False).json()
        ] * framed[4]
        working = server.RequestHandlerClass
        server.RequestHandlerClass = type("Down", (working,), {"do_GET": lambda self: self.send_error(503)})
        detector.change(schema_registry=SchemaRegistryPolicy(url=server.url))
        wait_for_log(detector.start("aggregator", "scorer"), "Cannot use the Schema Registry")
        server.RequestHandlerClass = working
        assert detector.wait_for(detector.topics.decisions, 1)[0]["transaction_id"] == "a"
    assert detector.read(detector.topics.dead_letters) == []


def test_a_topic_without_keys_is_rekeyed_exactly_once_through_a_crash(detector, first_model):
    topics, source = detector.topics, f"{detector.settings.bus.namespace}.source"
    detector.change(rekey_from=source, mapping=FieldMapping(minor_units=2))
    assert "Correct rekey_from" in detector.cli("run", "aggregator").stderr
    detector.kafka.admin.create_topics([NewTopic(source, 4)])[source].result()
    detector.publish(first_model.records("first"))
    cards = [with_check_digit(f"45390000000000{number}") for number in range(7)]
    payments = [payment(number, number, 10 + number, cards[number % 7]) for number in range(120)]

    def send(some):
        producer = detector.kafka.producer()
        for number, each in enumerate(some):
            record = each | {"amount": 100 * each["amount"], "card_id": grouped(each["card_id"], " " * (number % 2))}
            producer.produce(source, json.dumps(record), partition=number % 4)
        producer.produce(source, f"broken {cards[0]}")
        producer.flush()

    send(payments[:60])
    checked_tokens(detector.kafka).card(VISA)
    crashing = detector.start_with_failpoints("aggregator", "scorer", failpoint="outputs-sent SIGKILL")
    eventually(lambda: not crashing.running)
    detector.start("aggregator", "scorer")
    detector.wait_for(topics.decisions, 60)
    send(payments[60:])
    detector.wait_for(topics.decisions, 120)

    copies = list(detector.kafka.read_all(topics.transactions))
    arrived = [payments[int(json.loads(each.value)["transaction_id"])] for each in copies]
    assert sorted(arrived, key=lambda each: each["event_time"]) == payments
    assert [each.partition for each in copies] == [murmur2(each["card_id"].encode(), 3) for each in arrived]
    sums = [
        {name: row["card_amount_sum_1h"] for name, row in rows.items()}
        for rows in (detector.features(), features_by_id(arrived))
    ]
    assert sums[0] == sums[1]
    assert [letter["topic"] for letter in detector.wait_for(topics.dead_letters, 2)] == [source] * 2
    assert leaks(everything_on(detector.kafka, topics.transactions), cards) == {}


def test_warming_leaves_out_the_payments_that_have_yet_to_be_rekeyed(detector):
    source = f"{detector.settings.bus.namespace}.source"
    detector.change(rekey_from=source)
    detector.kafka.admin.create_topics([NewTopic(source, 1)])[source].result()
    past = [payment("only in the file", -120), payment("copied, and since expired", -60), payment("waiting", 0)]
    detector.send(past[1:], source)
    with closing(detector.kafka.consumer("rekeyer")) as consumer:
        eventually(lambda: detector.kafka.committed("rekeyer", source) == {})
        consumer.commit(offsets=[TopicPartition(source, 0, 1)], asynchronous=False)
    assert warm(detector.kafka, [batch_of(past)], lambda rows: None)["warmed"] == 2


def test_the_documented_mapping_reads_the_documented_record():
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    examples = [Settings(**tomllib.loads(text)) for text in re.findall(r"(?s)```toml\n(.*?)```", page)]
    record = re.search(r"(?s)```text\n(.*?)```", page)[1].encode()
    (row,) = MappedRecords(examples[0].mapping).transactions([record], np.array([NOON_MS])).batch.to_pylist()
    assert (row["transaction_id"], row["event_time"].hour, row["amount"]) == ("881", 12, 42.5)
    assert row["attributes"] == [("risk", 0.3)]


@pytest.mark.parametrize(("mapping", "first_byte"), [(FieldMapping(), b"\0"), (MAPPING, b"{")])
def test_what_a_replay_sends_is_read_back_unchanged(detector, stream, registry, mapping, first_byte):
    detector.change(mapping=mapping, schema_registry=SchemaRegistryPolicy(url=registry, write="avro"))
    part = between(stream, int(stream.times[-300]))
    part = Stream.of("part", part.whole().set_column(len(TRANSACTIONS), "is_fraud", pa.repeat(True, len(part))))
    sent = Replay(detector.kafka, Backfill, Pace()).run(part, 0)

    serde, batches = ingest_serde(detector.kafka), detector.kafka.read_batches(detector.topics.transactions)
    read = pa.Table.from_batches([serde.transactions(batch).batch for batch in batches]).sort_by("transaction_id")
    assert read.to_pylist() == pa.table(transactions_of(part)).sort_by("transaction_id").to_pylist()
    values = [message.value for message in detector.kafka.read_all(detector.topics.labels)]
    assert {value[:1] for value in values} == {first_byte}
    assert ingest_serde(detector.kafka).read_labels(values).batch["is_fraud"].true_count == sent.labels > 0
