"""Each published contract, checked by its own language's tool."""

import json
import subprocess
from pathlib import Path

import avro.schema
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from fraudstream_schemas.contracts.fields import EVENTS
from fraudstream_schemas.contracts.protobuf import file_descriptor, message_class
from fraudstream_schemas.events import Transaction
from tests.support.compatibility import BUF

SCHEMAS = Path(__file__).parents[2] / "schemas"
PARSE_ASYNCAPI = """
const {Parser, fromFile} = require("@asyncapi/parser");
fromFile(new Parser(), process.argv[1]).parse().then(({document, diagnostics}) => console.log(JSON.stringify({
    faults: diagnostics.filter(each => each.severity < 2).map(each => each.message),
    topics: document?.channels().all().map(each => each.address()),
})));
"""


@pytest.mark.parametrize("name", EVENTS)
def test_apache_avro_reads_the_schema_with_the_events_fields(name):
    parsed = avro.schema.parse((SCHEMAS / "avro" / f"{name}.avsc").read_text())
    assert tuple(field.name for field in parsed.fields) == EVENTS[name].__struct_fields__


def without_json_names(message):
    for field in message.field:
        field.ClearField("json_name")
    for nested in message.nested_type:
        without_json_names(nested)
    return message


def test_the_proto_files_compile_to_the_classes_that_we_use():
    built = subprocess.check_output([BUF, "build", SCHEMAS / "protobuf", "--as-file-descriptor-set", "-o", "-"])
    compiled = {file.message_type[0].name: file.message_type[0] for file in FileDescriptorSet.FromString(built).file}
    for event in EVENTS.values():
        assert without_json_names(compiled[event.__name__]) == file_descriptor(event).message_type[0]
        assert message_class(event).DESCRIPTOR.full_name == f"fraudstream.{event.__name__}"


def test_protobuf_tells_a_missing_amount_from_zero():
    message = message_class(Transaction)
    assert message.FromString(message(amount=0).SerializeToString()).HasField("amount")
    assert not message.FromString(message(transaction_id="t").SerializeToString()).HasField("amount")


@pytest.mark.long
def test_the_asyncapi_parser_accepts_the_document():
    subprocess.run(["npm", "install", "--prefix", ".", "--ignore-scripts", "@asyncapi/parser@3.6.3"], check=True)
    parsed = json.loads(subprocess.check_output(["node", "-e", PARSE_ASYNCAPI, SCHEMAS / "asyncapi.json"]))
    assert parsed["faults"] == []
    assert "fraud.features.history" in parsed["topics"]
