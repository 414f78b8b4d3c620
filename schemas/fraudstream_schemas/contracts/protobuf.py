"""An event's Protobuf message: as a class, built with no `protoc`, and as the text of a `.proto` file.

A time is a `google.protobuf.Timestamp`. Every scalar is `optional`, so that a missing amount is not taken for 0.
Attributes are doubles: a boolean is 0 or 1, and a missing one is left out.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import inspect

from fraudstream_schemas.contracts.fields import PACKAGE, fields_of, summary
from fraudstream_schemas.errors import importing_extra

with importing_extra("registry"):
    from google.protobuf import descriptor_pool, message_factory, timestamp_pb2
    from google.protobuf.descriptor_pb2 import DescriptorProto, FieldDescriptorProto, FileDescriptorProto

_SCALARS: dict[type[inspect.Type], str] = {
    inspect.BoolType: "bool",
    inspect.IntType: "int64",
    inspect.FloatType: "double",
    inspect.UnionType: "double",
    inspect.StrType: "string",
    inspect.BytesType: "bytes",
}
_TIMESTAMP = ".google.protobuf.Timestamp"
# An alert's own fields are numbered from 101, so that a field added to the decision moves none of them.
_NUMBERS_PER_CLASS = 100


@cache
def message_class(event: type[msgspec.Struct]) -> Any:
    """Builds the event's class in a pool of its own, so that it cannot clash with classes that a user has generated."""
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(timestamp_pb2.DESCRIPTOR.serialized_pb)
    file = pool.AddSerializedFile(file_descriptor(event).SerializeToString())
    return message_factory.GetMessageClass(file.message_types_by_name[event.__name__])


def file_descriptor(event: type[msgspec.Struct]) -> Any:
    """Describes one message, with those that it holds nested in it, so that a registry needs no references."""
    file = FileDescriptorProto(name=f"{event.__name__}.proto", package=PACKAGE, syntax="proto3")
    file.message_type.append(_message(event, f".{PACKAGE}"))
    if any(isinstance(field.kind, inspect.DateTimeType) for field in fields_of(event)):
        file.dependency.append(timestamp_pb2.DESCRIPTOR.name)
    return file


def proto_text(event: type[msgspec.Struct]) -> str:
    file = file_descriptor(event)
    head = ['syntax = "proto3";', f"package {PACKAGE};", *(f'import "{name}";' for name in file.dependency)]
    return "\n\n".join(head) + "\n\n" + "\n".join(_lines(event, file.message_type[0])) + "\n"


def _message(event: type[msgspec.Struct], scope: str) -> Any:
    message, scope = DescriptorProto(name=event.__name__), f"{scope}.{event.__name__}"
    for field, number in zip(fields_of(event), _numbers(event), strict=True):
        declared = message.field.add(name=field.name, number=number, label="LABEL_OPTIONAL")
        kind = field.kind
        if isinstance(kind, inspect.CollectionType):
            declared.label, kind = FieldDescriptorProto.LABEL_REPEATED, kind.item_type
        if isinstance(kind, inspect.DictType):
            entry = message.nested_type.add(name=f"{field.name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            entry.field.add(name="key", number=1, label="LABEL_OPTIONAL", type="TYPE_STRING")
            entry.field.add(name="value", number=2, label="LABEL_OPTIONAL", type=_scalar(kind.value_type))
            declared.label, declared.type_name = FieldDescriptorProto.LABEL_REPEATED, f"{scope}.{entry.name}"
        elif isinstance(kind, inspect.StructType):
            message.nested_type.append(_message(kind.cls, scope))
            declared.type_name = f"{scope}.{kind.cls.__name__}"
        elif isinstance(kind, inspect.DateTimeType):
            declared.type_name = _TIMESTAMP
        declared.type = FieldDescriptorProto.TYPE_MESSAGE if declared.type_name else _scalar(kind)
        if not declared.type_name and declared.label == FieldDescriptorProto.LABEL_OPTIONAL:
            declared.proto3_optional, declared.oneof_index = True, len(message.oneof_decl)
            message.oneof_decl.add(name=f"_{field.name}")
    return message


def _numbers(event: type[msgspec.Struct]) -> list[int]:
    numbers: list[int] = []
    sizes = [len(each.__struct_fields__) for each in reversed(event.__mro__) if issubclass(each, msgspec.Struct)]
    for depth, size in enumerate(filter(None, sizes)):
        first = depth * _NUMBERS_PER_CLASS + 1
        numbers += range(first, first + size - len(numbers))
    return numbers


def _scalar(kind: inspect.Type) -> int:
    return FieldDescriptorProto.Type.Value(f"TYPE_{_SCALARS[type(kind)].upper()}")


def _lines(event: type[msgspec.Struct], message: Any) -> Iterator[str]:
    yield f"// {summary(event)}"
    yield f"message {message.name} {{"
    nested = {each.name: each for each in message.nested_type}
    for field, declared in zip(fields_of(event), message.field, strict=True):
        name, inner = _type_name(declared), nested.get(declared.type_name.rpartition(".")[2])
        if inner and inner.options.map_entry:
            name = f"map<string, {_type_name(inner.field[1])}>"
        elif inner:
            held: Any = getattr(field.kind, "item_type", field.kind)
            yield from (f"  {line}" for line in _lines(held.cls, inner))
            name = inner.name
        label = "repeated " if isinstance(field.kind, inspect.CollectionType) else ""
        if field.description:
            yield f"  // {field.description}"
        yield f"  {'optional ' if declared.proto3_optional else label}{name} {field.name} = {declared.number};"
    yield "}"


def _type_name(declared: Any) -> str:
    return declared.type_name[1:] or FieldDescriptorProto.Type.Name(declared.type).removeprefix("TYPE_").lower()
