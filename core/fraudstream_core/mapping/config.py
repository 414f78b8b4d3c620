"""The `[mapping]` settings: how a bank writes its payments, in files and on topics alike."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field, field_validator

from fraudstream_core.mapping.layouts import ALIASES, with_parts
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.events import KINDS, OUTCOMES

LABEL_FIELDS = ("transaction_id", "is_fraud", "reported_at", "source")
CHOICES: dict[str, tuple[str, ...]] = {"kind": KINDS, "outcome": OUTCOMES}


def _known_zone(zone: str) -> str:
    try:
        ZoneInfo(zone)
        # Arrow does the conversions, and its database may lack a name.
        pc.local_timestamp(pa.array([0], pa.timestamp("ms", zone)))
    except (KeyError, ValueError, OSError):
        raise ValueError(f"{zone!r} is not a time zone; write one like Europe/Berlin") from None
    return zone


TimeZone = Annotated[str, AfterValidator(_known_zone)]


class FieldMapping(SettingsGroup):
    # The bank's name or dotted path for each field, or several joined by `+`. An empty name says that it has none.
    columns: dict[str, str] = Field(default={})
    # The same for the labels topic, where its names differ.
    label_columns: dict[str, str] = Field(default={})
    # What the bank's own words or codes for `kind` and `outcome` mean. `*` stands for every other one.
    values: dict[str, dict[str, str]] = Field(default={})
    ignore: tuple[str, ...] = ()
    # As for `strptime`.
    time_format: str | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_unit: Literal["s", "ms", "us", "ns", "elapsed", "minutes", "hours", "days", "excel"] | None = None
    time_zone: TimeZone = "UTC"
    repeated_hour: Literal["first", "second"] | None = None
    decimal: Literal["point", "comma"] | None = None
    minor_units: int = Field(default=0, ge=0, le=8)
    # The sign of a purchase, where nothing else marks it as a debit.
    spending: Literal["positive", "negative"] | None = None
    # The values of the `debit_credit` column that mark a credit. Any other is then a debit.
    credit_marks: tuple[str, ...] = ()

    def named_paths(self) -> list[str]:
        """Returns the bank's columns that this mapping names, to use them or to ignore them."""
        return [*with_parts(self.columns.values()), *self.ignore]

    @field_validator("columns")
    @classmethod
    def _known_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        _require_known(ALIASES, (field for field in columns if not field.startswith(ATTRIBUTE_PREFIX)))
        return columns

    @field_validator("label_columns")
    @classmethod
    def _known_label_fields(cls, columns: dict[str, str]) -> dict[str, str]:
        _require_known(LABEL_FIELDS, columns)
        return columns

    @field_validator("values")
    @classmethod
    def _known_meanings(cls, values: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        _require_known(CHOICES, values)
        for field, meanings in values.items():
            if unknown := [meaning for meaning in meanings.values() if meaning not in CHOICES[field]]:
                raise ValueError(f"{unknown[0]!r} is no {field}; write one of {', '.join(CHOICES[field])}")
        return values

    @field_validator("time_format")
    @classmethod
    def _names_a_day(cls, pattern: str | None) -> str | None:
        sample = datetime(2024, 11, 23, tzinfo=UTC)
        with suppress(ValueError, re.error):
            if pattern is None or datetime.strptime(sample.strftime(pattern), pattern).date() == sample.date():
                return pattern
        raise ValueError(f"{pattern!r} is not a format with a year, a month and a day; write one like %d.%m.%Y %H:%M")


def _require_known(fields: Collection[str], given: Iterable[str]) -> None:
    if unknown := [field for field in given if field not in fields]:
        raise ValueError(f"{unknown[0]!r} is not a field; the fields are {', '.join(fields)}")
