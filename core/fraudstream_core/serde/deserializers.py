"""Builds the reader for a schema that a registry holds, with the schemas that it refers to."""

import re
from base64 import b64decode
from collections.abc import Collection
from functools import partial
from typing import Any

from fraudstream_core.serde.formats import Reader, format_of
from fraudstream_core.serde.framing import BadFrame
from fraudstream_core.serde.protobuf import built_in_module

_CONTEXT = re.compile(r":\.[^:]*:")


def reader_of(client: Any, schema: Any, skip_rules: Collection[str]) -> Reader:
    """Returns the schema's reader, which rejects every record if the schema is unusable. Registry errors are raised."""
    if rules := rules_to_run(schema, "READ", skip_rules):
        why = f"the record's schema has rules that fraudstream does not run: {rules}"
        return partial(_reject, f"{why}. If no field that you use depends on one, add it to schema_registry.skip_rules")
    wire_format = format_of(schema)
    decode = partial(b64decode, validate=True) if wire_format.fetch_as else str
    references = {name: decode(text) for name, text in _references(client, schema, "", {}).items()}
    definition = decode(schema.schema_str)
    try:
        return wire_format.reader(definition, references)
    except Exception as error:  # The parsers fail in many ways.
        return partial(_reject, f"the schema that the record names cannot be parsed ({type(error).__name__})")


def rules_to_run(schema: Any, mode: str, skipped: Collection[str]) -> str:
    """Names the data contract rules that a client must run to `READ` or `WRITE` by this schema, if there are any.

    Migration rules do not count, since a record is read by its own version. Encryption rules count in any mode.
    """
    rules = [*(each.domain_rules or ()), *(each.encoding_rules or ())] if (each := schema.rule_set) else []
    return ", ".join(
        f"{rule.name!r} ({rule.type})"
        for rule in rules
        if not rule.disabled and rule.name not in skipped
        if rule.mode in (mode, "WRITEREAD") or (rule.type or "").upper().startswith("ENCRYPT")
    )


def _references(client: Any, schema: Any, context: str, found: dict[str, str]) -> dict[str, str]:
    """Fetches the referenced schemas by name, each after its own. A bare subject is in its referrer's context."""
    for reference in schema.references or ():
        if reference.name not in found and not built_in_module(reference.name):
            own = _CONTEXT.match(reference.subject)
            subject = reference.subject if own else context + reference.subject
            referred = client.get_version(subject, reference.version, True, format_of(schema).fetch_as).schema
            _references(client, referred, own[0] if own else context, found)
            found[reference.name] = referred.schema_str
    return found


def _reject(why: str, _value: bytes, _start: int) -> None:
    raise BadFrame(why)
