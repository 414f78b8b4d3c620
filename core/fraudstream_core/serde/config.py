"""The `[schema_registry]` settings."""

from typing import Literal, Self

from pydantic import Field, model_validator

from fraudstream_schemas.config import Secret, SettingsGroup


class SchemaRegistryPolicy(SettingsGroup):
    # With a registry, a record in its framing is read by the schema that it names, whatever `write` says.
    url: Secret | None = None
    # Passed to confluent-kafka's SchemaRegistryClient as they are.
    client: dict[str, str | int | bool] = Field(default={}, repr=False)
    # The format of the events that we write. `json` is plain, and the others are `formats.WIRE_FORMATS`.
    write: Literal["json", "json-schema", "avro", "protobuf"] = "json"
    # We run no data contract rules, so a schema that has any is rejected, unless they are named here.
    skip_rules: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _framing_needs_a_registry(self) -> Self:
        if self.write != "json" and not self.url:
            raise ValueError(f"writing {self.write} needs the registry's url")
        return self
