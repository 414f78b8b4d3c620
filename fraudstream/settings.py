"""Settings: `fraudstream.toml`, overridden by `FRAUDSTREAM_...` in the environment."""

import os
import tomllib
from pathlib import Path
from typing import Any

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_serializer, field_validator
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from fraudstream_aggregator.declarations import FeaturePolicy
from fraudstream_producer.file_format import FileFormat
from fraudstream_producer.mapping import FieldMapping
from fraudstream_retrainer.budget import Budget
from fraudstream_retrainer.drift import DriftPolicy
from fraudstream_retrainer.stage import RetrainPolicy
from fraudstream_retrainer.training import TrainingPolicy
from fraudstream_schemas.card_key import CardPolicy
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.formats import SchemaRegistryPolicy
from fraudstream_schemas.policy import Policy
from fraudstream_schemas.time import Duration
from fraudstream_schemas.topics import Topics

FILE_VARIABLE = "FRAUDSTREAM_SETTINGS"


class BusPolicy(Policy):
    # Begins the names of consumer groups and Redis keys, so that installations can share servers.
    namespace: str = Field(default="fraud", pattern=r"^[\w.-]+$")
    partitions: int = Field(default=6, ge=1)
    # Passed to every Kafka client as they are.
    client: dict[str, str | int | bool] = Field(default={}, repr=False)


class WorkerPolicy(Policy):
    batch_records: int = Field(default=20_000, ge=1)
    cache_megabytes: int = Field(default=320, ge=1)


class ConsolePolicy(Policy):
    # A SQLAlchemy URL. Without one, a SQLite file in the home folder.
    database: SecretStr | None = None
    # How long `POST /v1/decisions` waits for its decision.
    deadline_ms: int = Field(default=2_000, ge=1, le=60_000)

    @field_serializer("database", when_used="json-unless-none")
    def _for_a_child_process(self, database: SecretStr) -> str:
        return database.get_secret_value()


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FRAUDSTREAM_", env_nested_delimiter="__", extra="forbid", frozen=True)

    kafka: str = "127.0.0.1:9092"
    redis: SecretStr = SecretStr("redis://127.0.0.1:6379")
    home: Path = Path(".fraudstream")
    listen: str = "127.0.0.1:8700"
    label_delay: Duration = Duration("7d")
    # A topic of transactions that are not keyed by card. Aggregators copy it to `topics.transactions`, keyed.
    rekey_from: str | None = Field(default=None, pattern=r"^[\w.-]+$")
    cards: CardPolicy = CardPolicy()
    mapping: FieldMapping = FieldMapping()
    files: FileFormat = FileFormat()
    schema_registry: SchemaRegistryPolicy = SchemaRegistryPolicy()
    topics: Topics = Topics()
    bus: BusPolicy = BusPolicy()
    worker: WorkerPolicy = WorkerPolicy()
    features: FeaturePolicy = FeaturePolicy()
    training: TrainingPolicy = TrainingPolicy()
    budget: Budget = Budget()
    drift: DriftPolicy = DriftPolicy()
    retrain: RetrainPolicy = RetrainPolicy()
    console: ConsolePolicy = ConsolePolicy()

    @field_validator("files")
    @classmethod
    def _over_the_mapping(cls, files: FileFormat, others: ValidationInfo) -> FileFormat:
        return files.over(others.data.get("mapping", FieldMapping()))

    @field_validator("listen")
    @classmethod
    def _host_and_port(cls, listen: str) -> str:
        host, _, port = listen.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(f"{listen!r} is not a host and a port, like 127.0.0.1:8700")
        return listen

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, TomlConfigSettingsSource(settings_cls, _settings_file())

    def environment(self) -> dict[str, str]:
        """Variables that give a child process these same settings."""
        variables = {"FRAUDSTREAM_REDIS": self.redis.get_secret_value()}
        for name in self.model_fields_set - {"redis"}:
            value = getattr(self, name)
            text = value.model_dump_json() if isinstance(value, Policy) else str(value)
            variables[f"FRAUDSTREAM_{name.upper()}"] = text
        return dict(os.environ) | variables


def load_settings(**overrides: Any) -> Settings:
    if FILE_VARIABLE in os.environ and not _settings_file().is_file():
        raise BadSetting(f"{FILE_VARIABLE} names {_settings_file()}, which is not a file")
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc']))}: "
            + ("there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()
        )
        raise BadSetting(f"Bad setting {'; '.join(faults).replace('Value error, ', '')}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadSetting(f"Cannot read {_settings_file()}: {error}") from error
    except SettingsError as error:
        raise BadSetting(f"Bad setting in the environment: {error}") from error


def _settings_file() -> Path:
    return Path(os.environ.get(FILE_VARIABLE, "fraudstream.toml"))
