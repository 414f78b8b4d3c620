"""The settings that every service needs. Services add their own in subclasses, and `fraudstream.settings` loads all."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

from pydantic import (
    Field,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
)

from fraudstream_core.kafka.client_settings import check_client_settings
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.pan.card_key import CardPolicy
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.topics import Topics

_CREDENTIALS = r"(?<=://)([^/]*)@"


class BusPolicy(SettingsGroup):
    # Begins the names of consumer groups and Redis keys, so that installations can share servers.
    namespace: str = Field(default="fraud", pattern=r"^[\w.-]+$")
    partitions: int = Field(default=6, ge=1)
    # Of the topics that we create. By default three, or one for each broker of a smaller cluster.
    replicas: int | None = Field(default=None, ge=1, le=2**15 - 1)
    # By default two if there are three replicas or more, and otherwise one.
    min_insync_replicas: int | None = Field(default=None, ge=1)
    # Renamed topics that we may create all the same, as names or patterns like `acme.fraud.*`.
    own_topics: tuple[str, ...] = ()
    # Passed to every Kafka client.
    client: dict[str, str | int | bool] = Field(default={}, repr=False)

    @field_validator("client")
    @classmethod
    def _harmless(cls, client: dict[str, Any]) -> dict[str, Any]:
        check_client_settings(client)
        return client

    @model_validator(mode="after")
    def _enough_replicas(self) -> Self:
        if (self.min_insync_replicas or 1) > (self.replicas or 3):
            raise ValueError("min_insync_replicas is more than replicas, so nothing could be written")
        return self


class WorkerPolicy(SettingsGroup):
    batch_records: int = Field(default=20_000, ge=1)
    cache_megabytes: int = Field(default=320, ge=1)
    entity_megabytes: int = Field(default=1_024, ge=1)


class CoreSettings(BaseSettings):
    kafka: str = "127.0.0.1:9092"
    redis: SecretStr = SecretStr("redis://127.0.0.1:6379")
    redis_password: SecretStr | None = None
    sentinel_password: SecretStr | None = None
    home: Path = Path(".fraudstream")
    # A topic of transactions that are not keyed by card. Aggregators copy it to `topics.transactions`, keyed.
    rekey_from: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    cards: CardPolicy = CardPolicy()
    mapping: FieldMapping = FieldMapping()
    schema_registry: SchemaRegistryPolicy = SchemaRegistryPolicy()
    topics: Topics = Topics()
    bus: BusPolicy = BusPolicy()
    worker: WorkerPolicy = WorkerPolicy()

    @property
    def state_retention_ms(self) -> int:
        """How far back card state reaches, which the topics must outlast. It follows from the features."""
        raise NotImplementedError

    @field_validator("bus", "schema_registry", mode="before")
    @classmethod
    def _with_dotted_client_names(cls, group: Any) -> Any:
        if isinstance(group, dict) and isinstance(group.get("client"), dict):
            return group | {"client": dict(_dotted(group["client"]))}
        return group

    @field_validator("kafka")
    @classmethod
    def _without_credentials(cls, kafka: str) -> str:
        if "@" in kafka:
            raise ValueError("it takes hosts and ports only; give sasl.username and sasl.password in bus.client")
        return kafka

    @field_validator("redis", "schema_registry")
    @classmethod
    def _password_escaped(cls, setting: SecretStr | SchemaRegistryPolicy) -> SecretStr | SchemaRegistryPolicy:
        """Otherwise a part of the password is taken for the host or the port, which errors name."""
        url = setting if isinstance(setting, SecretStr) else setting.url
        if url and re.search(r"://[^/?#]+[/?#]((?!://).)*@", url.get_secret_value()):
            raise ValueError("percent-encode the password in the URL, or give it as a secret of its own")
        return setting

    @field_validator("schema_registry")
    @classmethod
    def _password_out_of_the_url(cls, registry: SchemaRegistryPolicy) -> SchemaRegistryPolicy:
        """The HTTP client logs each URL that it asks for."""
        url = registry.url.get_secret_value() if registry.url else ""
        if not (found := re.search(_CREDENTIALS, url)):
            return registry
        client = {"basic.auth.user.info": unquote(found[1])} | registry.client
        return registry.model_copy(update={"url": SecretStr(re.sub(_CREDENTIALS, "", url)), "client": client})

    @model_validator(mode="after")
    def _topics_apart(self) -> Self:
        derived = [f"{self.topics.features}.{suffix}" for suffix in ("history", "recovery")]
        names = [*dict(self.topics).values(), *derived, *filter(None, [self.rekey_from])]
        for name in names:
            if not re.fullmatch(r"[\w.-]{1,249}", name, re.ASCII):
                raise ValueError(f"topics: {name!r} is not a topic's name")
            if names.count(name) > 1:
                raise ValueError(f"topics: {name} is named for two purposes")
        return self


def _dotted(client: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """TOML nests a dotted name that is not quoted, and a variable's name has `_` for each dot."""
    for name, value in client.items():
        dotted = prefix + (name if name == "log_level" else name.replace("_", "."))
        if isinstance(value, dict):
            yield from _dotted(value, f"{dotted}.")
        else:
            yield dotted, value
