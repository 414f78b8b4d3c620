"""The reader of a schema that a registry holds, with the schemas that it refers to."""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from fraudstream_core.serde.avro import AvroReader
from fraudstream_core.serde.framing import BadFrame
from fraudstream_core.serde.logical_types import conversion_for
from fraudstream_core.serde.protobuf import ProtobufReader, built_in_module

# Takes a record, and the place where its schema's id ends.
Reader = Callable[[bytes, int], Any]

_CONTEXT = re.compile(r":\.[^:]*:")


def reader_of(client: Any, schema: Any, skip_rules: Collection[str]) -> Reader:
    """If the schema cannot be read by, its reader refuses every record. Only the registry's faults are raised."""
    if rules := rules_to_run(schema, "READ", skip_rules):
        why = f"the record's schema has rules that fraudstream does not run: {rules}"
        return partial(_refuse, f"{why}. If no field that you use depends on one, add it to schema_registry.skip_rules")
    references = _references(client, schema, "", {})
    make: Callable[[], Reader]
    if schema.schema_type == "PROTOBUF":
        imports = {name: b64decode(text, validate=True) for name, text in references.items()}
        make = partial(ProtobufReader, b64decode(schema.schema_str, validate=True), imports)
    elif schema.schema_type == "JSON":
        make = partial(_json_reader, schema.schema_str, references)
    else:
        make = partial(AvroReader, schema.schema_str, references.values())
    try:
        return make()
    except Exception as error:  # The parsers fail in many ways.
        return partial(_refuse, f"the schema that the record names cannot be parsed ({type(error).__name__})")


def rules_to_run(schema: Any, mode: str, skipped: Collection[str]) -> str:
    """The rules that a client must run to `READ` or `WRITE` by this schema, in words. Empty if there are none.

    Migration rules lead to another version, and a record is read by its own. An encrypted field stays encrypted,
    whatever the mode of its rule.
    """
    rules = [*(each.domain_rules or ()), *(each.encoding_rules or ())] if (each := schema.rule_set) else []
    return ", ".join(
        f"{rule.name!r} ({rule.type})"
        for rule in rules
        if not rule.disabled and rule.name not in skipped
        if rule.mode in (mode, "WRITEREAD") or (rule.type or "").upper().startswith("ENCRYPT")
    )


def _references(client: Any, schema: Any, context: str, found: dict[str, str]) -> dict[str, str]:
    """Each one's text by its name, after those that it refers to. A bare subject is in its referrer's context."""
    form = "serialized" if schema.schema_type == "PROTOBUF" else None
    for reference in schema.references or ():
        if reference.name not in found and not built_in_module(reference.name):
            own = _CONTEXT.match(reference.subject)
            subject = reference.subject if own else context + reference.subject
            referred = client.get_version(subject, reference.version, True, form).schema
            _references(client, referred, own[0] if own else context, found)
            found[reference.name] = referred.schema_str
    return found


def _json_reader(text: str, references: dict[str, str]) -> Reader:
    """The record is not validated by its schema, since our own checks follow."""
    schema, named = json.loads(text), {name: json.loads(each) for name, each in references.items()}
    for section in ("definitions", "$defs") if isinstance(schema, dict) else ():
        named |= {f"#/{section}/{name}": each for name, each in schema.get(section, {}).items()}
    convert = conversion_for(schema, named) or (lambda record: record)
    return lambda value, start: convert(json.loads(value[start:]))


def _refuse(why: str, _value: bytes, _start: int) -> None:
    raise BadFrame(why)
