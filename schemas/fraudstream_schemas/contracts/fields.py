"""The public events, and their fields as every schema language sees them."""

from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, DeadLetter, Decision, Label, Transaction

PACKAGE = "fraudstream"
EVENTS: dict[str, type[msgspec.Struct]] = {
    "transaction": Transaction,
    "label": Label,
    "decision": Decision,
    "alert": Alert,
    "drift-report": DriftReport,
    "dead-letter": DeadLetter,
}


class Field(NamedTuple):
    name: str
    # The type of a value that is not null.
    kind: inspect.Type
    nullable: bool
    # `msgspec.NODEFAULT` if it has none.
    default: Any
    description: str


def fields_of(event: type[msgspec.Struct]) -> list[Field]:
    described = inspect.type_info(event)
    assert isinstance(described, inspect.StructType)
    return list(map(_field, described.fields))


def summary(event: type[msgspec.Struct]) -> str:
    return (event.__doc__ or "").partition("\n")[0]


def _field(field: inspect.Field) -> Field:
    kind, description = field.type, ""
    if isinstance(kind, inspect.Metadata):
        description, kind = (kind.extra_json_schema or {}).get("description", ""), kind.type
    nullable = isinstance(kind, inspect.UnionType) and kind.includes_none
    if isinstance(kind, inspect.UnionType):
        (kind,) = (each for each in kind.types if not isinstance(each, inspect.NoneType))
    if isinstance(kind, inspect.LiteralType):
        # Text, not an enum, so that a value is spelt alike in every format.
        description, kind = f"One of: {', '.join(map(str, kind.values))}.", inspect.StrType()
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return Field(field.name, kind, nullable, default, description)
