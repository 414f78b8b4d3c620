"""Converts logical types: decimals and times that a format stores as bytes or counts, as its schema says.

Kafka Connect names these types alike in its own JSON schemas, in Avro and in JSON Schema. A value that is not valid
for its type becomes null, so that it rejects its record only where the field is needed.
"""

from base64 import b64decode
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import numpy as np

Conversion = Callable[[Any], Any]

_EPOCH = datetime(1970, 1, 1)
_NANOS_A_DAY = 86_400 * 10**9
# Past these a decimal is no amount or id, and its arithmetic would take long.
_MAX_SCALE, _MAX_DECIMAL_BYTES = 100, 64
# The nanoseconds in each type's unit, and what takes its value from a naive datetime.
_TIMES: dict[str, tuple[int, Callable[[datetime], Any]]] = {
    "org.apache.kafka.connect.data.Timestamp": (10**6, partial(datetime.replace, tzinfo=UTC)),
    "org.apache.kafka.connect.data.Date": (_NANOS_A_DAY, datetime.date),
    "org.apache.kafka.connect.data.Time": (10**6, datetime.time),
    # Debezium's timestamps are readings of a clock with no zone, so the mapping's zone applies.
    "io.debezium.time.Timestamp": (10**6, datetime.replace),
    "io.debezium.time.MicroTimestamp": (10**3, datetime.replace),
    "io.debezium.time.NanoTimestamp": (1, datetime.replace),
    "io.debezium.time.Date": (_NANOS_A_DAY, datetime.date),
    "io.debezium.time.Time": (10**6, datetime.time),
    "io.debezium.time.MicroTime": (10**3, datetime.time),
    "io.debezium.time.NanoTime": (1, datetime.time),
    "timestamp-nanos": (1, partial(datetime.replace, tzinfo=UTC)),
    "local-timestamp-nanos": (1, datetime.replace),
}


def decimal_number(unscaled: bytes | str, scale: int) -> int | float | None:
    """Decodes a big-endian two's complement, in bytes or base64. A whole number stays exact, as it may be an id."""
    try:
        data = b64decode(unscaled, validate=True) if isinstance(unscaled, str) else unscaled
    except ValueError:
        return None
    if not 0 < len(data) <= _MAX_DECIMAL_BYTES or abs(scale) > _MAX_SCALE:
        return None
    number: int = int.from_bytes(data, signed=True) * 10 ** max(-scale, 0)
    divisor: int = 10 ** max(scale, 0)
    return number / divisor if number % divisor else number // divisor


def shortest_float32(value: float) -> float:
    """Returns the shortest decimal of a 32-bit float: 42.1, and not 42.099998474121094."""
    return float(str(np.float32(value)))


def conversion_for(schema: Any, named: Mapping[str, Any]) -> Conversion | None:
    """Returns the function that converts the schema's logical types, or None. `named` has the types it refers to."""
    known: dict[str, Conversion | None] = {}

    def convert_part(part: Any) -> Conversion | None:
        if isinstance(part, str) and part in named:
            if part not in known:
                # A type that holds itself is followed once.
                known[part] = None
                known[part] = convert_part(named[part])
            return known[part]
        if isinstance(part, list):
            branches = [each for each in part if (each.get("type") if isinstance(each, dict) else each) != "null"]
            return convert_part(branches[0]) if len(branches) == 1 else None
        if not isinstance(part, dict):
            return _float32 if part == "float" else None
        if inner := part.get("$ref") or part.get("oneOf") or part.get("anyOf"):
            return convert_part(inner)
        if own := _of_logical_type(part):
            return own
        fields = {name: conversion for name, field in _fields(part).items() if (conversion := convert_part(field))}
        return partial(_struct, fields) if fields else None

    return convert_part(schema)


def _fields(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.get("type") == "struct":
        return {field["field"]: field for field in schema["fields"]}
    if schema.get("type") == "record":
        return {field["name"]: field["type"] for field in schema["fields"]}
    return dict(schema.get("properties", {}))


def _of_logical_type(schema: dict[str, Any]) -> Conversion | None:
    name = schema.get("connect.name") or schema.get("title") or schema.get("name") or schema.get("logicalType")
    if name == "org.apache.kafka.connect.data.Decimal":
        return partial(_decimal, int((schema.get("parameters") or schema.get("connect.parameters") or schema)["scale"]))
    if name == "io.debezium.data.VariableScaleDecimal":
        return _variable_decimal
    return partial(_time, *_TIMES[name]) if name in _TIMES else None


def _struct(fields: dict[str, Conversion], value: Any) -> Any:
    if isinstance(value, dict):
        value |= {name: convert(value[name]) for name, convert in fields.items() if value.get(name) is not None}
    return value


def _float32(value: Any) -> Any:
    return shortest_float32(value) if type(value) is float else value


def _decimal(scale: int, value: Any) -> Any:
    return decimal_number(value, scale) if isinstance(value, bytes | str) else value


def _variable_decimal(value: Any) -> Any:
    return _decimal(value["scale"], value["value"])


def _time(unit_nanos: int, extract: Callable[[datetime], Any], count: Any) -> Any:
    if type(count) is not int:
        return count
    try:
        return extract(_EPOCH + timedelta(microseconds=count * unit_nanos // 1000)).isoformat()
    except OverflowError:
        return None
