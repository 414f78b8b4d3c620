"""Times are integer milliseconds since 1970 in UTC. Durations are written like `24h`."""

import re
from datetime import UTC, datetime, timedelta
from time import time_ns
from typing import Any, Self

from pydantic_core import core_schema

SECOND_MS = 1_000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS
WEEK_MS = 7 * DAY_MS
# Merchant risk follows new labels this often. All else that the retrainer does waits for midnight.
SIX_HOURS_MS = 6 * HOUR_MS

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {
    "s": ("second", SECOND_MS),
    "m": ("minute", MINUTE_MS),
    "h": ("hour", HOUR_MS),
    "d": ("day", DAY_MS),
}


class Duration(str):
    """A length of time, in `ms` and in `words`. It is still its own text, since windows are named after that."""

    ms: int
    words: str

    def __new__(cls, text: str) -> Self:
        match = re.fullmatch(r"([0-9]{1,6})([smhd])", "0s" if text == "0" else text)
        if not match:
            raise ValueError(f"{text!r} is not a duration; write one like 30s, 15m, 24h or 7d")
        count, (unit, unit_ms) = int(match[1]), _UNITS[match[2]]
        duration = super().__new__(cls, text)
        duration.ms = count * unit_ms
        duration.words = unit if count == 1 else f"{count} {unit}s"
        return duration

    @classmethod
    def __get_pydantic_core_schema__(cls, _source: Any, _handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls, core_schema.str_schema())


def wall_clock_ms() -> int:
    return time_ns() // 1_000_000


def to_ms(moment: datetime) -> int:
    """Converts to milliseconds since 1970. A time with no zone is UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(milliseconds=1)


def to_datetime(time_ms: int) -> datetime:
    return _EPOCH + timedelta(milliseconds=int(time_ms))


def to_date(time_ms: int) -> str:
    return to_datetime(time_ms).date().isoformat()


def six_hour_start(time_ms: int) -> int:
    return int(time_ms) // SIX_HOURS_MS * SIX_HOURS_MS


def day_start(time_ms: int) -> int:
    return int(time_ms) // DAY_MS * DAY_MS
