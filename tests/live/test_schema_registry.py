"""A Schema Registry's rules, rights and contexts, and the types that its schemas explain."""

import json
from base64 import b64encode
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from confluent_kafka.schema_registry import Schema, SchemaReference, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.confluent.type import decimal_pb2 as confluent_decimal_pb2
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, duration_pb2, message_factory, text_format
from google.type import date_pb2, datetime_pb2, decimal_pb2, money_pb2

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.records import MappedRecords
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_core.serde.framing import BadFrame, Framing
from fraudstream_schemas.errors import BadSetting, Unreachable
from fraudstream_schemas.events import Transaction
from tests.support.registry import stand_in_server
from tests.support.rows import NOON_MS, NOW_MS, payment

FORMATS = ["avro", "json-schema", "protobuf"]
PAYMENT, STRAY = json.dumps(payment("a")).encode(), b"\0\0\0\0\x63\2x"
NOON, CONTEXT = datetime(2026, 3, 2, 12, tzinfo=UTC), SerializationContext("pay", MessageField.VALUE)
BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}


@pytest.fixture
def server():
    with stand_in_server() as running:
        yield running


def framing(server, **policy):
    return Framing(SchemaRegistryPolicy(url=server.url, **policy))


def written(server, write="avro", topic="pay", **policy):
    return framing(server, write=write, **policy).write(topic, Transaction, [PAYMENT])[0]


def rule_set(phase="domainRules", **rule):
    return {"ruleSet": {phase: [{"name": "pii", "kind": "TRANSFORM", "mode": "WRITEREAD", "type": "ENCRYPT"} | rule]}}


def row_of(server, value, **mapping):
    plain = framing(server).read(value, topic="pay")
    rows = MappedRecords(FieldMapping(**mapping)).transactions([plain], np.array([NOW_MS]))
    assert not rows.rejections
    return rows.batch.to_pylist()[0]


@pytest.mark.parametrize("write", FORMATS)
@pytest.mark.parametrize(
    "rules",
    [
        rule_set(),
        rule_set(mode="WRITE"),
        rule_set("encodingRules", type="ENCRYPT_PAYLOAD"),
        rule_set(type="CEL_FIELD", mode="READ"),
        rule_set(type="CEL", kind="CONDITION", mode="READ"),
    ],
)
def test_a_record_is_refused_if_a_reader_must_run_a_rule(server, write, rules):
    value, server.in_every_schema = written(server, write), rules
    with pytest.raises(BadFrame, match=r"rules that fraudstream does not run: 'pii'.*skip_rules"):
        framing(server).read(value, topic="pay")
    assert json.loads(framing(server, skip_rules=["pii"]).read(value, topic="pay"))["card_id"] == "c-1"


@pytest.mark.parametrize(
    "rules",
    [
        rule_set(disabled=True),
        rule_set(type="CEL", kind="CONDITION", mode="WRITE"),
        rule_set("migrationRules", type="JSONATA", mode="UPGRADE"),
    ],
)
def test_rules_that_ask_nothing_of_a_reader_refuse_nothing(server, rules):
    value, server.in_every_schema = written(server), rules
    assert json.loads(framing(server).read(value, topic="pay"))["card_id"] == "c-1"


@pytest.mark.parametrize("write", FORMATS)
def test_nothing_is_written_in_clear_under_a_schema_that_says_it_is_encrypted(server, write):
    server.in_every_schema = rule_set()
    with pytest.raises(BadSetting, match="pay-value has rules that fraudstream does not run: 'pii'"):
        written(server, write)


@pytest.mark.parametrize("subject_of", ["pay", "a.record's.name"])
def test_an_id_that_is_denied_beside_one_that_is_shown_rejects_its_record(server, subject_of):
    good, server.denies_unknown = written(server, topic=subject_of), True
    server.hidden = {"pay-value"} - {f"{subject_of}-value"}
    framing(server).check()
    plain, faults = framing(server).read_all([STRAY, good], True, "pay")
    assert (list(faults), json.loads(plain[1])["amount"]) == ([0], 10)


@pytest.mark.parametrize("has_schemas", [True, False])
def test_a_denied_id_alone_rejects_its_record_while_we_may_read_the_topics_subject(server, has_schemas):
    written(server, topic="pay" if has_schemas else "other")
    server.denies_unknown = True
    with pytest.raises(BadFrame, match="does not have the schema"):
        framing(server).read(STRAY, topic="pay")


@pytest.mark.parametrize(("denies_unknown", "restarted"), [(True, False), (True, True), (False, False)])
def test_the_loss_of_a_right_rejects_no_record(server, denies_unknown, restarted):
    old, new, other = written(server), written(server, "json-schema"), written(server, "protobuf", "other")
    reader, server.denies_unknown = framing(server), denies_unknown
    reader.read(other, topic="other")
    if not restarted:
        reader.read(old, topic="pay")
    server.hidden = {"pay-value"}
    with pytest.raises(Unreachable, match="Let us read pay-value"):
        reader.read_all([old, new], True, "pay")
    server.hidden = set()
    assert reader.read_all([old, new], True, "pay")[1] == {}


def test_a_right_that_comes_back_during_a_look_up_rejects_no_record(server):
    value, working = written(server), server.RequestHandlerClass

    def mending(self):
        if self.path.startswith("/subjects"):
            server.hidden = set()
        working.do_GET(self)

    server.denies_unknown, server.hidden = True, {"pay-value"}
    server.RequestHandlerClass = type("Mending", (working,), {"do_GET": mending})
    assert framing(server).read_all([value], True, "pay")[1] == {}


@pytest.mark.parametrize("status", [401, 403])
def test_refused_credentials_make_readers_and_writers_wait(server, status):
    value, refuse = written(server), lambda self: self.send_error(status)
    server.RequestHandlerClass = type("No", (server.RequestHandlerClass,), {"do_GET": refuse, "do_POST": refuse})
    for use in (lambda: framing(server).read(value, topic="pay"), lambda: written(server), framing(server).check):
        with pytest.raises(Unreachable):
            use()


@pytest.mark.parametrize("write", FORMATS)
def test_credentials_that_only_read_can_write_by_a_schema_that_is_there(server, write):
    server.read_only = True
    with pytest.raises(BadSetting, match=f"lacks our {write} schema for pay-value.*Register the Transaction contract"):
        written(server, write)
    server.read_only = False
    first, server.read_only = written(server, write), True
    assert written(server, write) == first


@pytest.mark.parametrize(
    ("write", "file", "kind"),
    [("avro", "avro/transaction.avsc", "AVRO"), ("json-schema", "json/transaction.schema.json", "JSON")],
)
def test_a_published_contract_is_the_schema_that_we_look_up(registry, write, file, kind):
    client, topic = SchemaRegistryClient({"url": registry}), f"published-{write}"
    text = (Path(__file__).parents[2] / "schemas" / file).read_text()
    number = client.register_schema(f"{topic}-value", Schema(text, kind))
    (value,) = Framing(SchemaRegistryPolicy(url=registry, write=write)).write(topic, Transaction, [PAYMENT])
    assert int.from_bytes(value[1:5]) == number


def record_schema(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": each, "type": kind} for each, kind in fields.items()]}


def test_one_id_is_another_schema_in_another_topics_context(server):
    server.schemas.append({"schema": json.dumps(record_schema("Default", count="int"))})
    server.in_contexts["pay-value", 1] = {"schema": json.dumps(record_schema("Ours", cents="int"))}
    reader = framing(server)
    read = [json.loads(reader.read(b"\0\0\0\0\1\x0e", topic=topic)) for topic in ("other", "pay")]
    assert read == [{"count": 7}, {"cents": 7}]


def test_the_references_of_a_reference_are_looked_up_in_its_context(server):
    def stored(schema, *references):
        listed = [SchemaReference(name, subject, 1).to_dict() for name, subject in references]
        return {"schema": json.dumps(schema), "references": listed}

    server.schemas += [
        stored(record_schema("Payment", card="Card"), ("Card", ":.bank:card")),
        stored(record_schema("Card", holder="Holder"), ("Holder", "holder")),
        stored(record_schema("Holder", age="int")),
        stored(record_schema("Holder", wrong="int")),
    ]
    server.subjects = {":.bank:card": [2], ":.bank:holder": [3], "holder": [4]}
    assert json.loads(framing(server).read(b"\0\0\0\0\1\x0e", topic="pay")) == {"card": {"holder": {"age": 7}}}
    server.hidden = {":.bank:holder"}
    with pytest.raises(Unreachable):
        framing(server).read(b"\0\0\0\0\1\x0e", topic="pay")


def test_a_schema_that_cannot_be_parsed_rejects_its_record(server):
    server.schemas.append({"schema": '{"type": "no such type"}'})
    with pytest.raises(BadFrame, match="cannot be parsed"):
        framing(server).read(b"\0\0\0\0\1\x0e", topic="pay")


def protobuf_payment(server, amount_type, amount, at):
    """With its time in a message of a second file."""
    pool = descriptor_pool.DescriptorPool()
    modules = (duration_pb2, money_pb2, decimal_pb2, confluent_decimal_pb2, datetime_pb2, date_pb2)
    for module in modules:
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    imports = " ".join(f'dependency: "{module.DESCRIPTOR.name}"' for module in modules)
    for text in (
        """name: "when.proto" message_type {name: "When"
          field {name: "at" number: 1 type_name: ".google.type.DateTime"}
          field {name: "expiry" number: 2 type_name: ".google.type.Date"}}""",
        f"""name: "pay.proto" dependency: "when.proto" message_type {{name: "Outer" nested_type {{name: "Payment"
          field {{name: "id" number: 1 type: TYPE_STRING}} field {{name: "when" number: 2 type_name: ".When"}}
          field {{name: "amount" number: 3 {amount_type}}}}}}}""",
    ):
        pool.Add(text_format.Parse(f'syntax: "proto3" {imports} {text}', descriptor_pb2.FileDescriptorProto()))
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Outer.Payment"))
    message = kind(id="a", when={"at": at, "expiry": {"year": 2028, "month": 1}}, amount=amount)
    return ProtobufSerializer(kind, SchemaRegistryClient({"url": server.url}), BY_TOPIC)(message, CONTEXT)


@pytest.mark.parametrize(
    ("kind", "amount", "path", "expected"),
    [
        ("google.type.Money", {"currency_code": "EUR", "units": 42, "nanos": 500_000_000}, "amount", 42.5),
        ("google.type.Money", {"units": 42, "nanos": 500_000_000}, "amount.units", 42.5),
        ("google.type.Money", {"nanos": -70_000_000}, "amount", -0.07),
        ("google.type.Decimal", {"value": "42.50"}, "amount", 42.5),
        ("google.type.Decimal", {"value": "1.234"}, "amount.value", 1.234),
        ("confluent.type.Decimal", {"value": (4250).to_bytes(2), "scale": 2}, "amount", 42.5),
        ("confluent.type.Decimal", {"value": b"\xd7\x6d\xf8", "scale": 2}, "amount.value", -26_588.24),
        ("confluent.type.Decimal", {"value": b"\x07", "scale": -2}, "amount", 700),
        (None, 42.1, "amount", 42.1),
    ],
)
def test_protobufs_amounts_and_times_are_read_whole(server, kind, amount, path, expected):
    at = {"year": 2026, "month": 3, "day": 2, "hours": 13, "utc_offset": {"seconds": 3600}}
    value = protobuf_payment(server, f'type_name: ".{kind}"' if kind else "type: TYPE_FLOAT", amount, at)
    row = row_of(server, value, columns={"amount": path, "event_time": "when.at"})
    assert (row["amount"], row["event_time"], row["attributes"] or None) == (expected, NOON, None)


def test_debezium_in_avro(server):
    cents = {"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2}
    variable = record_schema("io.debezium.data.VariableScaleDecimal", scale="int", value="bytes")
    micros = {"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"}
    table = record_schema("Value", id="long", created_at=micros, amount=cents, fee=["null", variable], risk="float")
    source = record_schema("Source", connector="string", lsn="long")
    envelope = record_schema("db.Envelope", before=["null", table], after=["null", "Value"], source=source, op="string")
    row = {"id": 1, "created_at": 1000 * (NOON_MS + 3_600_000), "amount": Decimal("42.50"), "risk": 0.1}
    row["fee"] = {"scale": 1, "value": b"\x0f"}
    change = {"before": row, "after": row, "source": {"connector": "postgresql", "lsn": 99}, "op": "u"}
    value = AvroSerializer(SchemaRegistryClient({"url": server.url}), json.dumps(envelope), conf=BY_TOPIC)(
        change, CONTEXT
    )
    read = row_of(server, value, time_zone="Europe/Berlin")
    assert (read["amount"], read["event_time"], dict(read["attributes"])) == (42.5, NOON, {"fee": 1.5, "risk": 0.1})


def test_debezium_in_json_schema(server):
    cents = {"type": "number", "title": "org.apache.kafka.connect.data.Decimal", "connect.parameters": {"scale": "2"}}
    table = {"properties": {"amount": cents, "created_at": {"type": "integer", "title": "io.debezium.time.Timestamp"}}}
    schema = {"properties": {"after": {"oneOf": [{"type": "null"}, {"$ref": "#/definitions/row"}]}}}
    server.schemas.append({"schemaType": "JSON", "schema": json.dumps(schema | {"definitions": {"row": table}})})
    change = {"op": "c", "after": {"id": 1, "created_at": NOON_MS, "amount": b64encode((4250).to_bytes(2)).decode()}}
    read = row_of(server, b"\0\0\0\0\1" + json.dumps(change).encode())
    assert (read["amount"], read["event_time"]) == (42.5, NOON)
