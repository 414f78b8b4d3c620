"""Converts records between the bank's wire format and JSON. A format that needs no Schema Registry is added here."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from fraudstream_core.kafka.headers import SCHEMA_ID
from fraudstream_core.kafka.records import InputBatch, Record, to_list
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_schemas.errors import importing_extra

if TYPE_CHECKING:
    from fraudstream_core.serde.schema_registry import SchemaRegistrySerde

# A schema's id follows the first, and its GUID the second. No JSON begins with either.
MAGIC_BYTES = (b"\0", b"\1")


class BadFrame(ValueError):
    pass


class Framing:
    """Converts framed records to JSON and back. Raises `Unreachable` if the Schema Registry does not answer."""

    def __init__(self, policy: SchemaRegistryPolicy) -> None:
        self._framed = policy.write != "json"
        self._registry: SchemaRegistrySerde | None = None
        if policy.url:
            with importing_extra("registry"):
                from fraudstream_core.serde import schema_registry

            self._registry = schema_registry.SchemaRegistrySerde(policy)

    def check(self) -> None:
        if self._registry:
            self._registry.check()

    def write(self, topic: str, kind: type[Any], values: list[bytes] | pa.Array) -> list[bytes] | pa.Array:
        if not (self._registry and self._framed and len(values)):
            return values
        return self._registry.write(topic, kind, to_list(values) if isinstance(values, pa.Array) else values)

    def values(self, batch: InputBatch) -> list[bytes | None]:
        """The records' values, each with any schema id from its header put before it."""
        if self._registry and SCHEMA_ID in batch.headers:
            return list(map(_with_schema_id, to_list(batch.values), to_list(batch.headers[SCHEMA_ID])))
        return to_list(batch.values)

    def value(self, record: Record) -> bytes | None:
        return _with_schema_id(record.value, record.headers.get(SCHEMA_ID)) if self._registry else record.value

    def read_record(self, record: Record) -> bytes:
        return self.read(self.value(record), topic=record.topic)

    def read(self, value: bytes | None, nulls: bool = True, topic: str = "") -> bytes:
        (plain,), errors = self.read_all([value], nulls, topic)
        if errors:
            raise BadFrame(errors[0])
        return plain or b""

    def read_all(
        self, values: Sequence[bytes | None], nulls: bool, topic: str = ""
    ) -> tuple[Sequence[bytes | None], dict[int, str]]:
        """Returns the values as JSON, and by position the error of each that cannot be read, which becomes empty.

        Without `nulls`, a field that has no value is left out, so that its default applies.
        """
        if not self._registry:
            return values, {}
        framed = {position: value for position, value in enumerate(values) if value and value.startswith(MAGIC_BYTES)}
        self._registry.look_up(topic, framed.values())
        plain, errors = list(values), {}
        for position, value in framed.items():
            try:
                plain[position] = self._registry.read(topic, value, nulls)
            except BadFrame as error:
                plain[position], errors[position] = b"", str(error)
        return plain, errors


def _with_schema_id(value: bytes | None, prefix: bytes | None) -> bytes | None:
    return prefix + value if prefix and value is not None and prefix.startswith(MAGIC_BYTES) else value
