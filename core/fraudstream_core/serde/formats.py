"""The wire formats of a Schema Registry. A new one needs a reader, a serializer, and a row in `WIRE_FORMATS`."""

import io
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import fastavro
import msgspec

from fraudstream_core.serde.logical_types import conversion_for
from fraudstream_core.serde.protobuf import ProtobufReader, as_message
from fraudstream_schemas.contracts.avro import avro_schema
from fraudstream_schemas.contracts.protobuf import message_class

# Turns a record into plain Python values, given the length of its prefix, which holds the schema's id.
Reader = Callable[[bytes, int], Any]
# Turns our schema, as a JSON document, into the registry's `Schema`.
ToSchema = Callable[[dict[str, Any]], Any]
# One of confluent-kafka's serializers, and the function that prepares an event for it.
Serializer = tuple[Any, Callable[[Any], Any]]

_JSON_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


class WireFormat(NamedTuple):
    # The registry's name for the schema language.
    schema_type: str
    # Takes a schema's text, and those that it refers to by name, each after its own references.
    reader: Callable[[Any, Mapping[str, Any]], Reader]
    # Takes the event's class, the registry's client, and the serializer's options.
    serializer: Callable[[Any, Any, dict[str, Any], ToSchema], Serializer]
    # The form in which the registry is asked for a schema, if not as text. The reader then gets bytes.
    fetch_as: str | None = None


def _avro_reader(text: str, references: Mapping[str, str]) -> Reader:
    named: dict[str, Any] = {}
    for reference in references.values():
        fastavro.parse_schema(json.loads(reference), named)
    schema = fastavro.parse_schema(json.loads(text), named)
    convert = conversion_for(schema, named) or (lambda record: record)
    return lambda value, start: convert(fastavro.schemaless_reader(io.BytesIO(value[start:]), schema))


def _json_reader(text: str, references: Mapping[str, str]) -> Reader:
    """Returns a reader that does not validate records by the schema, since our own checks follow."""
    schema, named = json.loads(text), {name: json.loads(each) for name, each in references.items()}
    for section in ("definitions", "$defs") if isinstance(schema, dict) else ():
        named |= {f"#/{section}/{name}": each for name, each in schema.get(section, {}).items()}
    convert = conversion_for(schema, named) or (lambda record: record)
    return lambda value, start: convert(json.loads(value[start:]))


def _avro_serializer(kind: Any, client: Any, options: dict[str, Any], to_schema: ToSchema) -> Serializer:
    from confluent_kafka.schema_registry.avro import AvroSerializer

    prepare = partial(msgspec.to_builtins, builtin_types=(datetime,))
    return AvroSerializer(client, to_schema(avro_schema(kind)), conf=options), prepare


def _json_serializer(kind: Any, client: Any, options: dict[str, Any], to_schema: ToSchema) -> Serializer:
    from confluent_kafka.schema_registry.json_schema import JSONSerializer

    schema = to_schema(_JSON_DIALECT | msgspec.json.schema(kind))
    return JSONSerializer(schema, client, conf=options | {"validate": False}), msgspec.to_builtins


def _protobuf_serializer(kind: Any, client: Any, options: dict[str, Any], _to_schema: ToSchema) -> Serializer:
    from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

    return ProtobufSerializer(message_class(kind), client, options), as_message


# By the values of the setting `schema_registry.write`.
WIRE_FORMATS = {
    "avro": WireFormat("AVRO", _avro_reader, _avro_serializer),
    "json-schema": WireFormat("JSON", _json_reader, _json_serializer),
    "protobuf": WireFormat("PROTOBUF", ProtobufReader, _protobuf_serializer, fetch_as="serialized"),
}


def format_of(schema: Any) -> WireFormat:
    """Returns the format of a registry's schema. One that names no type is Avro."""
    by_type = {each.schema_type: each for each in WIRE_FORMATS.values()}
    return by_type.get(schema.schema_type, by_type["AVRO"])
