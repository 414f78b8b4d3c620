"""The base of every group of settings."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, PlainSerializer, SecretStr

# Hidden when printed, but whole in JSON, which is how a child process gets its settings.
Secret = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json-unless-none")]


class SettingsGroup(BaseModel):
    """A frozen group of settings that rejects unknown names, so that a misspelt setting cannot pass unnoticed."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
