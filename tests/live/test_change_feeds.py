"""Workers on a database's change feed, and on the batches of a later release."""

import json

import httpx
import pyarrow as pa

from fraudstream.sandbox.processes import free_ports
from fraudstream_core.kafka import headers
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_schemas.codecs.arrow import BATCH_FORMAT_KEY, to_arrow
from tests.live.test_schema_registry import STRAY, rule_set
from tests.serde.test_change_events import CENTS, ROW, base64_of, change, wrapped
from tests.support.detector import eventually, wait_for_log
from tests.support.registry import stand_in_server
from tests.support.rows import payment


def test_a_feed_needs_no_mapping_and_only_its_unreadable_records_are_dead_letters(detector, first_model):
    topics, producer, metrics = detector.topics, detector.kafka.producer(), f"127.0.0.1:{free_ports(1)[0]}"
    detector.publish(first_model.records("first"))
    records = [
        change(),
        change("d", None, ROW),
        wrapped(change(after=ROW | {"id": 2, "amount": base64_of(1999)}), amount=CENTS),
        payment("money", amount={"currency_code": "EUR", "units": 7, "nanos": 250_000_000}),
        payment("plain"),
    ]
    for value in (STRAY, *map(json.dumps, records), None):
        producer.produce(topics.transactions, value, "c", partition=0)
    for name, prefix in (("in a header", b"\0\0\0\0\1"), ("encrypted", b"\0\0\0\0\2")):
        producer.produce(topics.transactions, json.dumps(payment(name)), "c", 0, headers={"__value_schema_id": prefix})
    producer.flush()
    with stand_in_server() as server:
        schema, server.denies_unknown = {"schemaType": "JSON", "schema": "{}"}, True
        server.schemas += [schema, schema | rule_set()]
        detector.change(schema_registry=SchemaRegistryPolicy(url=server.url))
        detector.start("aggregator", "scorer", "--metrics", metrics)
        detector.drain()
        rows = detector.features()
        amounts = {name: row["amount"] for name, row in rows.items()}
        assert amounts == {"1": 42.5, "2": 19.99, "money": 7.25, "plain": 10, "in a header": 10}
        assert rows["1"]["attributes"] == [("risk", 0.25)]
        unknown, encrypted = (letter["detail"] for letter in detector.wait_for(topics.dead_letters, 2))
        assert "does not have the schema" in unknown and "'pii' (ENCRYPT)" in encrypted
        page = httpx.get(f"http://{metrics}/metrics", trust_env=False).text
        assert 'fraudstream_skipped_records_total{role="aggregator+scorer"} 2.0' in page
        assert detector.cli_json("dead-letters", "resend", "--cause", "malformed")["sent"] == 0
        detector.change(schema_registry=SchemaRegistryPolicy(url=server.url, skip_rules=["pii"]))
        assert detector.cli_json("dead-letters", "resend", "--cause", "malformed")["sent"] == 1
        eventually(lambda: "encrypted" in detector.features())


def test_a_batch_of_a_later_release_stops_its_readers_and_waits_for_them(detector, first_model):
    topics, producer = detector.topics, detector.kafka.producer()
    detector.publish(first_model.records("first"))
    later = to_arrow(pa.record_batch({"other": [1]}, metadata={BATCH_FORMAT_KEY: "99"}))
    for scored in "01":
        producer.produce(topics.features, later, partition=0, headers={headers.SOURCE: "0", headers.SCORED: scored})
    producer.flush()
    for role, child in [(role, detector.start(role)) for role in ("scorer", "retrainer")]:
        wait_for_log(child, "A batch of features has format version 99")
        eventually(lambda: not child.running)  # noqa: B023
        assert detector.kafka.committed(role, topics.features).get(0, 0) == 0
    assert detector.read(topics.dead_letters) == []
