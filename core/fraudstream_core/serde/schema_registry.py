"""Talks to a Schema Registry: fetches the schema that each record names, and registers those that we write."""

import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Lock
from typing import Any
from uuid import UUID

import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_core.serde.deserializers import reader_of, rules_to_run
from fraudstream_core.serde.formats import WIRE_FORMATS, Reader, format_of
from fraudstream_core.serde.framing import BadFrame
from fraudstream_schemas.errors import BadSetting, FraudstreamError, Unreachable

_NO_SUCH_SCHEMA, _SCHEMA_REFUSED, _NAME_REFUSED = 40403, (409, 422), (400, 404, 422)
_UNAUTHORISED, _FORBIDDEN, _NOT_FOUND = 401, 403, 404
_UNUSED_ID = 2**31 - 1
# The length of a record's prefix, by its first byte: a schema's id follows 0, and its GUID 1.
_PREFIX_BYTES = (5, 17)
# How long an unknown id is remembered. Asking for each record of a backlog would make the worker count as hung.
_UNKNOWN_SECONDS = 10
_UNKNOWN = "the Schema Registry does not have the schema that the record names, or does not show it to us"
# The worker retries, and not the client, so that it can still be stopped.
_CLIENT_DEFAULTS = {"timeout": 5, "max.retries": 0}
_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}
# A schema that was registered from our published contract may equal ours only once both are normalised.
_LOOK_UPS = [{"auto.register.schemas": False, "normalize.schemas": each} for each in (False, True)]
_ENCODER = msgspec.json.Encoder(decimal_format="number")

Writer = Callable[[Any], bytes]


class SchemaRegistrySerde:
    def __init__(self, policy: SchemaRegistryPolicy) -> None:
        self._policy, self._lock = policy, Lock()
        url = policy.url.get_secret_value() if policy.url else ""
        try:
            self._client: Any = SchemaRegistryClient(_CLIENT_DEFAULTS | policy.client | {"url": url})
        except (ValueError, TypeError, OSError) as error:
            raise BadSetting(f"Bad setting schema_registry: {str(error).replace(url, 'its url')}") from None
        # By topic and prefix, since each context of a registry has ids of its own.
        self._readers: dict[tuple[str, bytes], Reader] = {}
        self._unknown: set[tuple[str, bytes]] = set()
        self._unknown_until = 0.0
        self._writers: dict[str, Writer] = {}

    def look_up(self, topic: str, values: Iterable[bytes]) -> None:
        """Fetches and caches the schemas that these records name."""
        prefixes = {value[: _PREFIX_BYTES[value[0]]] for value in values}
        if not (new := [each for each in prefixes if (topic, each) not in self._readers]):
            return
        with self._lock, _as_unreachable():
            if time.monotonic() > self._unknown_until:
                self._unknown.clear()
            whole = [each for each in new if len(each) == _PREFIX_BYTES[each[0]] and (topic, each) not in self._unknown]
            self._fetch(topic, whole)

    def read(self, topic: str, value: bytes, nulls: bool) -> bytes:
        """Converts a record to JSON, once `look_up` has seen it. Raises `BadFrame` if it cannot be read."""
        start = _PREFIX_BYTES[value[0]]
        if not (reader := self._readers.get((topic, value[:start]))):
            raise BadFrame(_UNKNOWN if len(value) >= start else "the record ends within its schema's id")
        try:
            record = reader(value, start)
            if not nulls and isinstance(record, dict):
                record = {field: item for field, item in record.items() if item is not None}
            return _ENCODER.encode(record)
        except BadFrame:
            raise
        except Exception as error:  # The decoders fail in many ways, and their messages can quote the record.
            raise BadFrame(f"the record does not follow the schema that it names ({type(error).__name__})") from error

    def write(self, topic: str, kind: type[Any], values: list[bytes]) -> list[bytes]:
        """Converts events of the class `kind` from JSON to the configured format."""
        decode = msgspec.json.Decoder(kind).decode
        if topic not in self._writers:
            first = decode(values[0])
            with self._lock, _as_unreachable():
                self._writers[topic] = self._writer(topic, first)
        return list(map(self._writers[topic], map(decode, values)))

    def check(self) -> None:
        """Raises `Unreachable` unless the registry works. It asks for an unused id, which needs no extra rights."""
        with _as_unreachable():
            error = _error_of(self._client.get_schema, _UNUSED_ID)
            if error and error.http_status_code == _FORBIDDEN:
                # Some deny an unknown id, but list to any user they accept the subjects that it may see.
                self._client.get_subjects()
            elif error and error.error_code != _NO_SUCH_SCHEMA:
                raise error

    def _fetch(self, topic: str, prefixes: list[bytes]) -> None:
        misses = {each: error for each in prefixes if (error := self._add_reader(topic, each))}
        if not misses:
            return
        denied = [each for each, error in misses.items() if error.http_status_code == _FORBIDDEN]
        if any(error.error_code != _NO_SUCH_SCHEMA for each, error in misses.items() if each not in denied):
            # A wrong URL gives this answer, but so does an id out of range, or a GUID to an older registry.
            self.check()
        self._require_access(topic, bool(denied))
        # The access may have come back only just now.
        for prefix in denied:
            self._add_reader(topic, prefix)
        if not self._unknown:
            self._unknown_until = time.monotonic() + _UNKNOWN_SECONDS
        self._unknown.update((topic, each) for each in misses)

    def _add_reader(self, topic: str, prefix: bytes) -> SchemaRegistryError | None:
        """Caches the reader for a record's prefix, or returns the error with which the registry denies its schema."""
        schema = None
        try:
            schema = self._schema(topic, prefix)
            if form := format_of(schema).fetch_as:
                schema = self._schema(topic, prefix, form)
            self._readers[topic, prefix] = reader_of(self._client, schema, self._policy.skip_rules)
        except SchemaRegistryError as error:
            # Once the schema has been shown, a denial is of one of its references, and the record is not to blame.
            if error.http_status_code in _NAME_REFUSED or (error.http_status_code == _FORBIDDEN and not schema):
                return error
            raise
        return None

    def _schema(self, topic: str, prefix: bytes, form: str | None = None) -> Any:
        # The client would give what it last fetched, in whatever form, without asking.
        self._client.clear_caches()
        if prefix[0]:
            return self._client.get_schema_by_guid(str(UUID(bytes=prefix[1:])), form)
        get = partial(self._client.get_schema, int.from_bytes(prefix[1:]), fmt=form, reference_format="qualified")
        try:
            return get(_subject(topic) if topic else None)
        except SchemaRegistryError as error:
            # The subject chooses the context. Some registries then search that subject alone, and a producer may
            # name its subjects after its records.
            if not topic or error.http_status_code not in (_FORBIDDEN, _NOT_FOUND):
                raise
            return get()

    def _require_access(self, topic: str, denied: bool) -> None:
        """Raises `Unreachable` if the registry hides the topic's other schemas too, so that no record is blamed.

        Some registries answer alike for a schema that they lack and one that we may no longer see.
        """
        known = [prefix for known_topic, prefix in self._readers if known_topic == topic]
        if not (known or denied) or any(not _error_of(self._schema, topic, prefix) for prefix in reversed(known)):
            return
        error = _error_of(self._client.get_version, _subject(topic), "latest")
        if error and (known or error.http_status_code != _NOT_FOUND):
            raise Unreachable(f"{_unreachable(error)}: it shows no schema of {topic}. Let us read {_subject(topic)}.")

    def _writer(self, topic: str, first: Any) -> Writer:
        """Returns a topic's writer. Our schema is registered only if it is absent, so read-only credentials can do."""
        errors, ours = [], f"our {self._policy.write} schema for {_subject(topic)}"
        for options in (*_LOOK_UPS, {}):
            writer = self._new_writer(topic, type(first), _BY_TOPIC | options)
            try:
                prefix = writer(first)[: _PREFIX_BYTES[0]]
            except SchemaRegistryError as error:
                errors.append(error)
                continue
            self._require_no_rules(topic, prefix)
            return writer
        absent, last = errors[0].http_status_code == _NOT_FOUND, errors[-1]
        if last.http_status_code in _SCHEMA_REFUSED:
            remedy = "Name another topic, or the format that this one has had."
            raise BadSetting(f"The Schema Registry refuses {ours}: {last.error_message}. {remedy}")
        if absent and last.http_status_code in (_UNAUTHORISED, _FORBIDDEN):
            remedy = f"Register the {type(first).__name__} contract from schemas/ there, or let us write that subject."
            raise BadSetting(f"The Schema Registry lacks {ours}, and does not let us register it. {remedy}")
        raise last

    def _require_no_rules(self, topic: str, prefix: bytes) -> None:
        """Raises if the subject has passed rules on to our schema, since its readers would assume that they ran."""
        try:
            rules = rules_to_run(self._schema(topic, prefix), "WRITE", self._policy.skip_rules)
        except SchemaRegistryError as error:
            if error.http_status_code != _FORBIDDEN:
                raise
            return
        if rules:
            raise BadSetting(
                f"The subject {_subject(topic)} has rules that fraudstream does not run: {rules}. "
                "Remove them from it, or name them in schema_registry.skip_rules."
            )

    def _new_writer(self, topic: str, kind: Any, options: dict[str, Any]) -> Writer:
        wire_format, context = WIRE_FORMATS[self._policy.write], SerializationContext(topic, MessageField.VALUE)
        to_schema = partial(self._as_registered, topic, wire_format.schema_type)
        serializer, prepare = wire_format.serializer(kind, self._client, options, to_schema)
        return lambda event: serializer(prepare(event), context)

    def _as_registered(self, topic: str, schema_type: str, document: dict[str, Any]) -> Schema:
        """Returns the schema, in the subject's own text if that is the same one, since some registries compare text."""
        text = json.dumps(document)
        with suppress(SchemaRegistryError, ValueError):
            latest = self._client.get_version(_subject(topic), "latest").schema.schema_str
            text = latest if json.loads(latest) == json.loads(text) else text
        return Schema(text, schema_type)


def _subject(topic: str) -> str:
    return f"{topic}-value"


def _error_of(request: Callable[..., Any], *arguments: Any) -> SchemaRegistryError | None:
    try:
        request(*arguments)
    except SchemaRegistryError as error:
        return error
    return None


@contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except FraudstreamError:
        raise
    except Exception as error:  # Such as a proxy's page in place of the answer.
        raise _unreachable(error) from error


def _unreachable(error: Exception) -> Unreachable:
    cause = f"status {error.http_status_code}" if isinstance(error, SchemaRegistryError) else str(error)
    return Unreachable(f"Cannot use the Schema Registry ({cause or type(error).__name__})")
