"""The base of every group of settings."""

from pydantic import BaseModel, ConfigDict


class Policy(BaseModel):
    """Frozen, and strict about names so that a misspelt setting cannot pass unnoticed."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
