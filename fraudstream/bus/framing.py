"""Records in Schema Registry's framing, to and from the JSON in which the rest of fraudstream takes events."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from fraudstream_schemas.extras import importing_extra
from fraudstream_schemas.formats import SchemaRegistryPolicy

if TYPE_CHECKING:
    from fraudstream.bus.registry import Registry

# A schema's id follows the first, and its GUID the second. No JSON begins with either.
MAGIC_BYTES = (b"\0", b"\1")


class BadFrame(ValueError):
    pass


class Framing:
    """A registry that does not answer raises `Unreachable`, so that the reader waits and no record is blamed."""

    def __init__(self, policy: SchemaRegistryPolicy) -> None:
        self._framed = policy.write != "json"
        self._registry: Registry | None = None
        if policy.url:
            with importing_extra("registry"):
                from fraudstream.bus import registry

            self._registry = registry.Registry(policy)

    def check(self) -> None:
        if self._registry:
            self._registry.check()

    def write(self, topic: str, kind: type[Any], values: list[bytes]) -> list[bytes]:
        if not (self._registry and self._framed and values):
            return values
        return self._registry.write(topic, kind, values)

    def read(self, value: bytes | None, nulls: bool = True) -> bytes:
        """Without `nulls`, a field that has no value is left out, so that its default applies."""
        if not (self._registry and value and value.startswith(MAGIC_BYTES)):
            return value or b""
        return self._registry.read(value, nulls)

    def read_all(self, values: Sequence[bytes | None], nulls: bool) -> tuple[Sequence[bytes | None], dict[int, str]]:
        """A record that cannot be read becomes an empty one. The cause comes beside them, by its position."""
        if not self._registry:
            return values, {}
        plain, faults = [], {}
        for position, value in enumerate(values):
            try:
                plain.append(self.read(value, nulls))
            except BadFrame as error:
                plain.append(b"")
                faults[position] = str(error)
        return plain, faults
