"""An event's Avro schema. A time is a `timestamp-millis`."""

from typing import Any

import msgspec
from msgspec import inspect

from fraudstream_schemas.contracts.fields import PACKAGE, Field, fields_of, summary

_SCALARS: dict[type[inspect.Type], Any] = {
    inspect.NoneType: "null",
    inspect.BoolType: "boolean",
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.StrType: "string",
    inspect.BytesType: "bytes",
    inspect.DateTimeType: {"type": "long", "logicalType": "timestamp-millis"},
}


def avro_schema(event: type[msgspec.Struct]) -> dict[str, Any]:
    """Returns a self-contained schema, which refers to no other."""
    return {
        "type": "record",
        "name": event.__name__,
        "namespace": PACKAGE,
        "doc": summary(event),
        "fields": list(map(_field, fields_of(event))),
    }


def _field(field: Field) -> dict[str, Any]:
    declared = {"name": field.name, "type": _type(field.kind)}
    if field.nullable:
        declared |= {"type": ["null", declared["type"]], "default": None}
    elif field.default is not msgspec.NODEFAULT:
        declared["default"] = field.default
    return declared | ({"doc": field.description} if field.description else {})


def _type(kind: inspect.Type) -> Any:
    match kind:
        case inspect.StructType():
            return avro_schema(kind.cls)
        case inspect.CollectionType():
            return {"type": "array", "items": _type(kind.item_type)}
        case inspect.DictType():
            return {"type": "map", "values": _type(kind.value_type)}
        case inspect.UnionType():
            return list(map(_type, kind.types))
    return _SCALARS[type(kind)]
