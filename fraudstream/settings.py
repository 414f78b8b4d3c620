"""Settings: `fraudstream.toml`, overridden by a folder of secrets, and that by `FRAUDSTREAM_...` in the environment."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator, model_validator
from pydantic_settings import (
    BaseSettings,
    NestedSecretsSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
    TomlConfigSettingsSource,
)

from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.serde.config import SchemaRegistryPolicy
from fraudstream_producer.files.config import FileFormat
from fraudstream_retrainer.settings import RetrainerSettings
from fraudstream_schemas.config import Secret, SettingsGroup
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import Duration

_PREFIX = "FRAUDSTREAM_"
FILE_VARIABLE, SECRETS_VARIABLE = f"{_PREFIX}SETTINGS", f"{_PREFIX}SECRETS"


class ConsolePolicy(SettingsGroup):
    # A SQLAlchemy URL. Without one, a SQLite file in the home folder.
    database: Secret | None = None
    # How long `POST /v1/decisions` waits for its decision.
    deadline_ms: int = Field(default=2_000, ge=1, le=60_000)
    # Browsers reach the console only over TLS, so its cookies are never sent without it, whatever a proxy reports.
    secure_cookies: bool = False
    # How many trusted proxies add to X-Forwarded-For. What stands before their entries was written by the client.
    proxy_hops: int = Field(default=1, ge=1)
    # Where browsers reach the console, if that is not `listen`. Sign-in links and the identity provider lead there.
    url: str | None = Field(default=None, pattern=r"^https?://[^/?#\s]+/?$")


class SingleSignOnPolicy(SettingsGroup):
    # The URL of an OpenID Connect provider. Without one, there are only local accounts.
    issuer: str | None = None
    client_id: str | None = None
    client_secret: Secret | None = None
    scopes: tuple[str, ...] = ("openid", "profile", "email")
    # The claim that lists a user's groups, or a dotted path to it.
    groups_claim: str = "groups"
    admin_groups: tuple[str, ...] = ()
    analyst_groups: tuple[str, ...] = ()
    # A request that comes this long after the provider last confirmed a user's groups asks it again.
    recheck: Duration = Duration("5m")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.issuer is None:
            if self.client_id:
                raise ValueError("give the provider's issuer too")
            return self
        url = urlsplit(self.issuer)
        if not (url.scheme == "https" or (url.scheme == "http" and url.hostname in ("localhost", "127.0.0.1", "::1"))):
            raise ValueError("the issuer must be an https:// URL")
        if not (self.client_id and (self.admin_groups or self.analyst_groups)):
            raise ValueError("give client_id, and admin_groups or analyst_groups")
        return self


class Settings(RetrainerSettings):
    model_config = SettingsConfigDict(
        env_prefix=_PREFIX, env_nested_delimiter="__", extra="forbid", frozen=True, hide_input_in_errors=True
    )

    listen: str = "127.0.0.1:8700"
    files: FileFormat = FileFormat()
    console: ConsolePolicy = ConsolePolicy()
    sso: SingleSignOnPolicy = SingleSignOnPolicy()

    @property
    def console_url(self) -> str:
        return (self.console.url or f"http://{self.listen}").rstrip("/")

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
        secrets = NestedSecretsSettingsSource(file_secret_settings, os.environ.get(SECRETS_VARIABLE))
        return init_settings, env_settings, secrets, TomlConfigSettingsSource(settings_cls, _settings_file())

    def environment(self) -> dict[str, str]:
        """Variables that give a child process these settings and no others."""
        variables = {name: value for name, value in os.environ.items() if not name.upper().startswith(_PREFIX)}
        for name in self.model_fields_set:
            if isinstance(value := getattr(self, name), SettingsGroup):
                value = value.model_dump_json()
            elif isinstance(value, dict):
                value = json.dumps(value)
            if value is not None:
                text = value.get_secret_value() if isinstance(value, SecretStr) else str(value)
                variables[_PREFIX + name.upper()] = text
        return variables | {FILE_VARIABLE: os.devnull}

    def on_sandbox(self, kafka: str, redis: str) -> Self:
        """Returns settings for the sandbox: every topic is ours, and the bank's credentials and registry go."""
        return self.model_copy(
            update={
                "kafka": kafka,
                "redis": SecretStr(redis),
                "redis_password": None,
                "bus": self.bus.model_copy(update={"client": {}, "own_topics": ("*",)}),
                "schema_registry": SchemaRegistryPolicy(),
            }
        )


def load_settings(**overrides: Any) -> Settings:
    if FILE_VARIABLE in os.environ and not (_settings_file().is_file() or _settings_file() == Path(os.devnull)):
        raise BadSetting(f"{FILE_VARIABLE} names {_settings_file()}, which is not a file")
    if SECRETS_VARIABLE in os.environ and not Path(os.environ[SECRETS_VARIABLE]).is_dir():
        raise BadSetting(f"{SECRETS_VARIABLE} must name a folder, with a file for each secret")
    try:
        return Settings(**{name: value for name, value in overrides.items() if value is not None})
    except ValidationError as error:
        faults = (
            (f"{'.'.join(map(str, fault['loc']))}: " if fault["loc"] else "")
            + ("there is no such setting" if fault["type"] == "extra_forbidden" else fault["msg"])
            for fault in error.errors()
        )
        raise BadSetting(f"Bad setting {'; '.join(faults).replace('Value error, ', '')}") from None
    except tomllib.TOMLDecodeError as error:
        raise BadSetting(f"Cannot read {_settings_file()}: {error}") from error
    except UnicodeDecodeError:
        raise BadSetting(f"Cannot read {_settings_file()} or a file in {SECRETS_VARIABLE}: it is not UTF-8") from None
    except SettingsError as error:
        raise BadSetting(f"Bad setting in the environment: {error}") from error


def _settings_file() -> Path:
    return Path(os.environ.get(FILE_VARIABLE, "fraudstream.toml"))
