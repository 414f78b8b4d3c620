"""Converts Protobuf messages to plain values and back. Their classes are built from the registry's descriptors."""

import io
import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timezone, tzinfo
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass

from fraudstream_core.serde.logical_types import Conversion, decimal_number, shortest_float32
from fraudstream_schemas.contracts.protobuf import message_class

# Schemas import these files with no reference, since every client has them.
_BUILT_IN = re.compile(r"(google/protobuf|google/type|confluent|confluent/types?)/\w+\.proto")


class ProtobufReader:
    """Reads any message of one schema. The schema and the files that it imports are serialised descriptors."""

    def __init__(self, schema: bytes, imports: Mapping[str, bytes]) -> None:
        self._pool, self._files = DescriptorPool(), {"": schema, **imports}
        self._added: set[str] = set()
        self._file = self._add("")
        self._classes: dict[tuple[int, ...], Any] = {}

    def __call__(self, value: bytes, _start: int) -> Any:
        schema_id = SchemaId("PROTOBUF")
        body = schema_id.from_bytes(io.BytesIO(value)).read()
        if (indexes := tuple(schema_id.message_indexes or ())) not in self._classes:
            self._classes[indexes] = self._class(indexes)
        return _to_builtins(self._classes[indexes].FromString(body))

    def _add(self, name: str) -> Any:
        module = built_in_module(name)
        serialized = import_module(module).DESCRIPTOR.serialized_pb if module else self._files[name]
        file = FileDescriptorProto.FromString(serialized)
        file.name = name or "the record's schema"
        self._added.add(name)
        for dependency in file.dependency:
            if dependency not in self._added:
                self._add(dependency)
        self._pool.Add(file)
        return file

    def _class(self, indexes: tuple[int, ...]) -> Any:
        names, messages = [self._file.package], self._file.message_type
        for index in indexes:
            if index < 0:
                raise IndexError(index)
            names.append(messages[index].name)
            messages = messages[index].nested_type
        return GetMessageClass(self._pool.FindMessageTypeByName(".".join(filter(None, names))))


def built_in_module(file: str) -> str | None:
    """Returns the Python module of a `.proto` file that every client has, or None for any other file."""
    if not _BUILT_IN.fullmatch(file):
        return None
    package = "confluent_kafka.schema_registry." if file.startswith("confluent") else ""
    module = f"{package}{file.removesuffix('.proto').replace('/', '.')}_pb2"
    return module if find_spec(module) else None


def as_message(event: Any) -> Any:
    fields = msgspec.to_builtins(event, builtin_types=(datetime,))
    # A map has no nulls, and no booleans among its doubles.
    if attributes := (transaction := fields.get("transaction", fields)).get("attributes"):
        transaction["attributes"] = {name: float(value) for name, value in attributes.items() if value is not None}
    return message_class(event.__class__)(**fields)


def _date_time(at: Any) -> datetime:
    zone: tzinfo | None = None
    if at.HasField("utc_offset"):
        zone = timezone(at.utc_offset.ToTimedelta())
    elif at.HasField("time_zone"):
        zone = ZoneInfo(at.time_zone.id)
    return datetime(at.year, at.month, at.day, at.hours, at.minutes, at.seconds, at.nanos // 1000, zone)


def _decimal_text(message: Any) -> Decimal | None:
    return number if (number := Decimal(message.value)).is_finite() else None


# The messages that stand for one value. Money has a currency too, so it stays in parts until it is flattened.
_SCALARS: dict[str, Conversion] = {
    "google.protobuf.Timestamp": lambda at: at.ToDatetime(UTC),
    "google.type.DateTime": _date_time,
    "google.type.Date": lambda at: date(at.year, at.month, at.day),
    "google.type.TimeOfDay": lambda at: time(at.hours, at.minutes, at.seconds, at.nanos // 1000),
    "google.type.Decimal": _decimal_text,
    "confluent.type.Decimal": lambda number: decimal_number(number.value, number.scale),
}


def _to_builtins(message: Any) -> Any:
    """Converts a message to plain values. Unlike in Protobuf's JSON, 64-bit numbers and missing fields are kept."""
    descriptor = message.DESCRIPTOR
    if scalar := _SCALARS.get(descriptor.full_name):
        try:
            return scalar(message)
        except (ValueError, ArithmeticError, KeyError, OSError):
            # Such as a card's expiry, a date with no day. It rejects the record only where the field is needed.
            return None
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return _value(message.value, descriptor.fields[0])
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
    if field.message_type:
        return _to_builtins(value)
    return shortest_float32(value) if type(value) is float and field.type == field.TYPE_FLOAT else value
