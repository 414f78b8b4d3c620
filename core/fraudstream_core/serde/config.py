"""How the records on the bank's side of the bus are written."""

from typing import Literal, Self

from pydantic import Field, SecretStr, field_serializer, model_validator

from fraudstream_schemas.config import Policy


class SchemaRegistryPolicy(Policy):
    # With a registry, a record in its framing is read by the schema that it names, whatever `write` says.
    url: SecretStr | None = None
    # Passed to confluent-kafka's SchemaRegistryClient as they are.
    client: dict[str, str | int | bool] = Field(default={}, repr=False)
    # The format of the events that we write. `json` is plain, with no framing.
    write: Literal["json", "json-schema", "avro", "protobuf"] = "json"
    # No rule of a schema is run, so one that has rules is refused. Those named here may be left undone.
    skip_rules: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _framing_needs_a_registry(self) -> Self:
        if self.write != "json" and not self.url:
            raise ValueError(f"writing {self.write} needs the registry's url")
        return self

    @field_serializer("url", when_used="json-unless-none")
    def _for_a_child_process(self, url: SecretStr) -> str:
        return url.get_secret_value()
