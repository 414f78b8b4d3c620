"""Protobuf messages as plain values and back. Their classes come from the registry, so a bank generates none."""

import io
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message_factory import GetMessageClass

from fraudstream_schemas.contracts.protobuf import message_class


class ProtobufReader:
    """Reads any message of one schema."""

    def __init__(self, client: Any, schema: Any) -> None:
        # The deserialiser resolves a schema with its references, but has no public way to give the result.
        self._resolver: Any = ProtobufDeserializer(Empty, None, client)
        file, self._pool = self._resolver._get_parsed_schema(schema)
        self._file = self._pool.FindFileByName(file.name)
        self._deserialisers: dict[tuple[int, ...], Any] = {}

    def __call__(self, value: bytes) -> Any:
        name = SchemaId("PROTOBUF")
        name.from_bytes(io.BytesIO(value))
        if (place := tuple(name.message_indexes or ())) not in self._deserialisers:
            descriptor = self._resolver._get_message_desc(self._pool, self._file, list(place))
            self._deserialisers[place] = ProtobufDeserializer(GetMessageClass(descriptor))
        return _plain(self._deserialisers[place](value))


def as_message(event: Any) -> Any:
    fields = msgspec.to_builtins(event, builtin_types=(datetime,))
    # A map has no nulls, and no booleans among its doubles.
    if attributes := (transaction := fields.get("transaction", fields)).get("attributes"):
        transaction["attributes"] = {name: float(value) for name, value in attributes.items() if value is not None}
    return message_class(event.__class__)(**fields)


def _plain(message: Any) -> Any:
    """Unlike Protobuf's own JSON, this keeps 64-bit numbers as numbers, and names the fields that are missing."""
    descriptor = message.DESCRIPTOR
    if descriptor.full_name == "google.protobuf.Timestamp":
        return message.ToDatetime(UTC)
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return message.value
    return {field.name: _field(message, field) for field in descriptor.fields}


def _field(message: Any, field: Any) -> Any:
    if field.has_presence and not message.HasField(field.name):
        return None
    value = getattr(message, field.name)
    if not field.is_repeated:
        return _value(value, field)
    if isinstance(value, Mapping):
        return {str(key): _value(item, field.message_type.fields[1]) for key, item in value.items()}
    return [_value(item, field) for item in value]


def _value(value: Any, field: Any) -> Any:
    if field.enum_type:
        named = field.enum_type.values_by_number.get(value)
        return named.name if named else value
    return _plain(value) if field.message_type else value
