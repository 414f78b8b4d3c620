"""Avro, Protobuf and JSON Schema, through confluent-kafka's own serialisers."""

import io
import json
import time
from collections.abc import Callable
from datetime import datetime
from functools import cached_property, partial
from typing import Any

import msgspec
from confluent_kafka.schema_registry import SchemaRegistryClient

# The client's own choice of httpx or httpx2, whose errors are unrelated.
from confluent_kafka.schema_registry.common._httpx_compat import httpx
from confluent_kafka.schema_registry.common.serde import SchemaId
from confluent_kafka.schema_registry.error import SchemaRegistryError
from confluent_kafka.serialization import MessageField, SerializationContext

from fraudstream.bus.framing import BadFrame
from fraudstream_schemas.contracts.avro import avro_schema
from fraudstream_schemas.errors import BadSetting, Unreachable
from fraudstream_schemas.formats import SchemaRegistryPolicy

_NO_SUCH_SCHEMA, _SCHEMA_REFUSED, _NAME_REFUSED = 40403, (409, 422), (400, 404, 422)
_UNUSED_ID = 2**31 - 1
# Asking again for every record of a backlog would take so long that the worker would count as hung.
_UNKNOWN_SECONDS, _UNKNOWN = 10, "the Schema Registry does not have the schema that the record names"
# The worker does the waiting, so that it can still be stopped.
_CLIENT = {"timeout": 5, "max.retries": 0}
_BY_TOPIC = {"subject.name.strategy.type": "TOPIC"}
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_ENCODER = msgspec.json.Encoder(decimal_format="number")

Reader = Callable[[bytes], Any]


class Registry:
    def __init__(self, policy: SchemaRegistryPolicy) -> None:
        self._policy = policy
        self._client = self._connect()
        self._readers: dict[bytes, Reader] = {}
        self._unknown: set[bytes] = set()
        self._unknown_until = 0.0
        self._writers: dict[str, Callable[[Any], Any]] = {}

    def read(self, value: bytes, nulls: bool) -> bytes:
        name = value[: 17 if value[0] else 5]
        reader = self._readers.get(name) or self._look_up(name)
        try:
            record = reader(value)
            if not nulls and isinstance(record, dict):
                record = {field: item for field, item in record.items() if item is not None}
            return _ENCODER.encode(record)
        except (SchemaRegistryError, httpx.HTTPError) as error:
            raise _unreachable(error) from error
        except Exception as error:  # The decoders fail in many ways, and their messages can quote the record.
            raise BadFrame(f"the record does not follow the schema that it names ({type(error).__name__})") from error

    def write(self, topic: str, kind: type[Any], values: list[bytes]) -> list[bytes]:
        writer = self._writers.get(topic) or self._writers.setdefault(topic, self._writer(topic, kind))
        try:
            return list(map(writer, map(msgspec.json.Decoder(kind).decode, values)))
        except (SchemaRegistryError, httpx.HTTPError) as error:
            if isinstance(error, SchemaRegistryError) and error.http_status_code in _SCHEMA_REFUSED:
                raise BadSetting(
                    f"The Schema Registry refuses our {self._policy.write} schema for {topic}-value: "
                    f"{error.error_message}. Name another topic, or the format that this one has had."
                ) from error
            raise _unreachable(error) from error

    def check(self) -> None:
        """A registry that works says that it has no such schema. Asking needs no right that a worker lacks."""
        try:
            self._client.get_schema(_UNUSED_ID)
        except Exception as error:
            if not (isinstance(error, SchemaRegistryError) and error.error_code == _NO_SUCH_SCHEMA):
                raise _unreachable(error) from error

    def _connect(self) -> Any:
        url = self._policy.url.get_secret_value() if self._policy.url else ""
        try:
            return SchemaRegistryClient(_CLIENT | self._policy.client | {"url": url})
        except (ValueError, TypeError, OSError) as error:
            raise BadSetting(f"Bad setting schema_registry: {str(error).replace(url, 'its url')}") from None

    @cached_property
    def _descriptor_client(self) -> Any:
        """A client keeps one form of each schema, and Protobuf needs another than the one that told its type."""
        return self._connect()

    def _look_up(self, name: bytes) -> Reader:
        if time.monotonic() > self._unknown_until:
            self._unknown, self._unknown_until = set(), time.monotonic() + _UNKNOWN_SECONDS
        if name in self._unknown or not (reader := self._reader(name)):
            self._unknown.add(name)
            raise BadFrame(_UNKNOWN)
        return self._readers.setdefault(name, reader)

    def _reader(self, frame: bytes) -> Reader | None:
        """For every record that begins with this frame. None if the registry does not have its schema."""
        try:
            name = SchemaId("AVRO")
            name.from_bytes(io.BytesIO(frame))
        except Exception as error:
            raise BadFrame("the record ends within its schema's id") from error
        try:
            kind = _schema(self._client, name).schema_type
            if kind == "PROTOBUF":
                from fraudstream.bus.protobuf import ProtobufReader

                return ProtobufReader(self._descriptor_client, _schema(self._descriptor_client, name, "serialized"))
        except Exception as error:  # Such as a proxy's page in place of the answer.
            if not (isinstance(error, SchemaRegistryError) and error.http_status_code in _NAME_REFUSED):
                raise _unreachable(error) from error
            if error.error_code != _NO_SUCH_SCHEMA:
                # A wrong URL gives this answer, but so does an id out of range, or a GUID to an older registry.
                self.check()
            return None
        if kind == "JSON":
            from confluent_kafka.schema_registry.json_schema import JSONDeserializer

            # Our own checks follow, and the schema's id needs no subject.
            options = {"validate": False, "subject.name.strategy": lambda *_: None}
            return JSONDeserializer(None, schema_registry_client=self._client, conf=options)
        from confluent_kafka.schema_registry.avro import AvroDeserializer

        return AvroDeserializer(self._client)

    def _writer(self, topic: str, kind: Any) -> Callable[[Any], Any]:
        plain: Callable[[Any], Any] = partial(msgspec.to_builtins, builtin_types=(datetime,))
        serialiser: Any
        if self._policy.write == "avro":
            from confluent_kafka.schema_registry.avro import AvroSerializer

            serialiser = AvroSerializer(self._client, json.dumps(avro_schema(kind)), conf=_BY_TOPIC)
        elif self._policy.write == "protobuf":
            from confluent_kafka.schema_registry.protobuf import ProtobufSerializer

            from fraudstream.bus.protobuf import as_message
            from fraudstream_schemas.contracts.protobuf import message_class

            serialiser, plain = ProtobufSerializer(message_class(kind), self._client, _BY_TOPIC), as_message
        else:
            from confluent_kafka.schema_registry.json_schema import JSONSerializer

            schema, options = json.dumps(_DIALECT | msgspec.json.schema(kind)), _BY_TOPIC | {"validate": False}
            serialiser, plain = JSONSerializer(schema, self._client, conf=options), msgspec.to_builtins
        context = SerializationContext(topic, MessageField.VALUE)
        return lambda event: serialiser(plain(event), context)


def _schema(client: Any, name: Any, form: str | None = None) -> Any:
    return (
        client.get_schema(name.id, fmt=form) if name.guid is None else client.get_schema_by_guid(str(name.guid), form)
    )


def _unreachable(error: Exception) -> Unreachable:
    cause = f"status {error.http_status_code}" if isinstance(error, SchemaRegistryError) else str(error)
    return Unreachable(f"Cannot use the Schema Registry ({cause or type(error).__name__})")
