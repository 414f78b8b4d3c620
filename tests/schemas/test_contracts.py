import json
from pathlib import Path

import jsonschema
import pytest

from fraudstream.offline.driver import FastPath
from fraudstream.settings import Settings
from fraudstream_producer.timeline import labels_of
from fraudstream_schemas.codecs.arrow import MAX_MESSAGE_BYTES, arrow_messages, from_arrow
from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.events import Label, Transaction
from tests.support.rows import transactions_of

CONTRACTS = Path(__file__).parents[2] / "schemas" / "json"


def validator(name):
    return jsonschema.Draft202012Validator(json.loads((CONTRACTS / f"{name}.schema.json").read_text()))


def test_what_we_write_meets_the_published_contracts(stream, first_model):
    path, batch = FastPath(Settings()), transactions_of(stream)
    path.publish(first_model.records("first"))
    scored = path.decide(path.features(batch))
    written = {
        "transaction": to_structs(Transaction, batch),
        "label": to_structs(Label, labels_of(stream.whole(), 0)),
        "decision": scored.decisions(),
        "alert": scored.alerts(),
        "control": first_model.records("first"),
    }
    for name, items in written.items():
        values = encode(items)[-50:]
        assert values
        for value in values:
            validator(name).validate(json.loads(value))


def test_the_transaction_contract_needs_an_amount():
    with pytest.raises(jsonschema.ValidationError, match="amount"):
        validator("transaction").validate({"transaction_id": "t", "event_time": "2026-03-01T12:00:00Z"})


def test_a_large_batch_is_split_into_messages_that_kafka_accepts(stream):
    batch = FastPath(Settings()).features(transactions_of(stream))
    messages = list(arrow_messages(batch))
    assert len(messages) > 1
    assert max(map(len, messages)) <= MAX_MESSAGE_BYTES
    ids = [name for message in messages for name in from_arrow(message)["transaction_id"].to_pylist()]
    assert ids == batch["transaction_id"].to_pylist()
