"""Parses a column of times: timestamps, text, or counts from some start."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.dates import DateParts, possible_orders
from fraudstream_core.mapping.layouts import name_key
from fraudstream_core.mapping.source import Source
from fraudstream_core.mapping.zones import to_utc
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, to_ms

# The ULB data counts from its first transaction, in September 2013.
_START_MS = 1_377_993_600_000
# Each unit's length in milliseconds, and the time that it counts from.
_UNITS = {
    "elapsed": (1e3, _START_MS),
    "s": (1e3, 0),
    "ms": (1.0, 0),
    "us": (1e-3, 0),
    "ns": (1e-6, 0),
    "excel": (DAY_MS, -25_569 * DAY_MS),
    "minutes": (MINUTE_MS, _START_MS),
    "hours": (HOUR_MS, _START_MS),
    "days": (DAY_MS, _START_MS),
}
# From 1979 on, the size of a count since 1970 tells its unit.
_UNIT_SIZES = (3e8, 3e11, 3e14, 3e17)
_ELAPSED_HEADERS = ("time", "transactiondt")
_EXCEL_DAYS = (30_000, 60_000)
_LAST_MS, _MAX_COUNT = 253_402_300_799_999, 1e30
_COUNT = r"^-?\d+([.,]\d+)?([eE]\+?\d+)?$"
_COMPACT_DATE = r"^(19|20)\d\d[01]\d[0-3]\d(\d{6})?$"
_ISO_TIME = r"^\d{4}-\d\d-\d\dT"
_UNIT_FLAGS = (
    "--time-unit elapsed (seconds from any start), minutes, hours or days (from any start), "
    "excel (a spreadsheet's days), or s, ms, us or ns (since 1970)"
)


class TimeParser:
    """Parses a file's times, and infers their unit and date order. All its time columns share one order."""

    def __init__(self, source: Source, config: FieldMapping, columns: Callable[[], Iterable[pa.Array]]) -> None:
        """`columns` yields the texts of all the file's times, from which the date order is inferred."""
        self._source, self._config, self._columns = source, config, columns
        self._units: dict[int, str] = {}
        # The rows of the last column read for which nothing gave a zone.
        self.assumed_utc = np.zeros(0, bool)

    def read(self, cells: Cells) -> tuple[Array, Array]:
        """Returns milliseconds in UTC, and which rows have a time."""
        self.assumed_utc = np.zeros(len(cells.values), bool)
        if pa.types.is_timestamp(cells.values.type):
            return self._from_timestamps(cells, cells.values), present(cells.values)
        if self._config.time_format:
            return self._from_format(cells, self._config.time_format)
        return self._from_any_format(cells)

    def _from_format(self, cells: Cells, pattern: str) -> tuple[Array, Array]:
        """Parses by the user's `strptime` pattern. ISO 8601 cannot be misread, so it is accepted too."""
        distinct = cells.filled.dictionary_encode()
        parsed = pa.array([_strptime_ms(text, pattern) for text in distinct.dictionary.to_pylist()], pa.int64())
        parsed, known = parsed.take(distinct.indices), present(cells.filled)
        times, fits = to_numpy(parsed.fill_null(0)), present(parsed)
        if "%z" not in pattern:
            times = self._from_local(cells, times, fits)
        iso = ~fits & matches(cells.filled, _ISO_TIME)
        cells.reject(known & ~fits & ~iso, f"is not a real time in the format {pattern}", "--time-format")
        if iso.any():
            others = replace(cells, values=pc.if_else(iso, cells.filled, None))
            times = np.where(iso, self._from_any_format(others)[0], times)
        return times, known

    def _from_any_format(self, cells: Cells) -> tuple[Array, Array]:
        texts, known = cells.filled, present(cells.filled)
        for zone in ("UTC", None):
            # Arrow is slow to fail on a whole column, so the first cells try alone.
            with suppress(pa.ArrowInvalid):
                texts[:8].cast(pa.timestamp("ns", zone))
                return self._from_timestamps(cells, texts.cast(pa.timestamp("ns", zone))), known
        counts = matches(texts, _COUNT)
        if not self._config.time_unit and name_key(cells.header) not in _ELAPSED_HEADERS:
            counts = counts & ~matches(texts, _COMPACT_DATE)
        times = np.zeros(len(texts), np.int64)
        if 2 * counts.sum() < known.sum() and not (self._config.time_unit or cells.index in self._units):
            # A small number among dates is a placeholder, and no sign of another unit.
            counts = counts & matches(texts, r"^\d{9}")
        if counts.any():
            times = self._from_counts(cells, counts)
        if (is_text := known & ~counts).any():
            times = np.where(is_text, self._from_text(cells, is_text), times)
        return times, known

    def _from_timestamps(self, cells: Cells, values: pa.Array) -> Array:
        ticks = to_numpy(values.cast(pa.int64()).fill_null(0))
        per_second = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}[values.type.unit]
        times = ticks * 1000 if per_second == 1 else ticks // (per_second // 1000)
        return times if values.type.tz else self._from_local(cells, times, present(values))

    def _from_counts(self, cells: Cells, counts: Array) -> Array:
        texts = pc.replace_substring(pc.if_else(counts, cells.filled, "0"), ",", ".")
        values = to_numpy(texts.cast(pa.float64())).clip(-_MAX_COUNT, _MAX_COUNT)
        if not (unit := self._config.time_unit or self._units.get(cells.index)):
            unit = self._units[cells.index] = self._infer_unit(cells, values, counts)
        if not self._config.time_unit and unit != "hours":
            invalid = counts & (np.digitize(values, _UNIT_SIZES) != list(_UNITS).index(unit))
            cells.reject(invalid, f"is not in the unit of the other times ({unit})", _UNIT_FLAGS)
        length_ms, zero_ms = _UNITS[unit]
        # Finer units are cut, as a timestamp is. Coarser ones are rounded, since their fractions are inexact.
        times = (values // round(1 / length_ms) if length_ms < 1 else np.rint(values * length_ms)) + zero_ms
        cells.reject(counts & (np.abs(times) > _LAST_MS), f"is not a time in the unit {unit}", _UNIT_FLAGS)
        times = np.clip(times, -_LAST_MS, _LAST_MS).astype(np.int64)
        return self._from_local(cells, times, counts) if unit == "excel" else times

    def _infer_unit(self, cells: Cells, values: Array, counts: Array) -> str:
        # PaySim's steps are hours. Other simulators' are days.
        if name_key(cells.header) == "step" and "nameorig" in map(name_key, self._source.headers):
            return "hours"
        values = values[counts]
        unit = list(_UNITS)[int(np.digitize(np.quantile(values, 0.5, method="higher"), _UNIT_SIZES))]
        if unit == "elapsed" and unit not in self._units.values():
            like_days = _EXCEL_DAYS[0] < values.min() and values.max() < _EXCEL_DAYS[1] and (values % 1).any()
            if like_days or name_key(cells.header) not in _ELAPSED_HEADERS:
                raise cells.ambiguity(counts, "is a number in an unknown unit", _UNIT_FLAGS)
        return unit

    def _from_text(self, cells: Cells, is_text: Array) -> Array:
        dates, order = DateParts(cells.filled), self._config.date_order
        orders = [order] if order else self._orders if dates.unordered.any() else ["dmy"]
        (times, valid), *others = map(dates.read, orders)
        for other, other_valid in others:
            if (ambiguous := (valid | other_valid) & (other != times)).any():
                flags = " or ".join(f"--date-order {each}" for each in orders)
                raise cells.ambiguity(ambiguous, "can be read in more than one order", flags)
        misordered = is_text & ~valid & dates.unordered
        cells.reject(misordered, f"is not a real date and time in the order {orders[0]}", "--date-order")
        cells.reject(is_text & ~valid, "is not a real date and time, written like 2024-01-31 18:05:00")
        if present(names := dates.zone_names).any():
            names = pc.coalesce(names, cells.zones.filled) if cells.zones else names
            cells = replace(cells, zones=replace(cells, values=names, original=cells))
        return self._from_local(cells, times, valid & ~dates.zoned)

    @cached_property
    def _orders(self) -> list[str]:
        return possible_orders(map(DateParts, self._columns()))

    def _from_local(self, cells: Cells, times: Array, local: Array) -> Array:
        self.assumed_utc = local & (self._config.time_zone == "UTC")
        if cells.zones:
            self.assumed_utc = self.assumed_utc & ~present(cells.zones.filled)
        return to_utc(cells, times, local, cells.zones, self._config)


class RecordTimeParser(TimeParser):
    """Parses a topic's times. It infers nothing: a time whose unit or order the settings omit is rejected."""

    def _from_counts(self, cells: Cells, counts: Array) -> Array:
        if self._config.time_unit:
            return super()._from_counts(cells, counts)
        cells.reject(counts, "is a number, and mapping.time_unit is not set")
        return np.zeros(len(counts), np.int64)

    def _from_text(self, cells: Cells, is_text: Array) -> Array:
        if not self._config.date_order:
            unordered = is_text & DateParts(cells.filled).unordered
            cells.reject(unordered, "has no order of its own, and mapping.date_order is not set")
        return super()._from_text(cells, is_text)

    @cached_property
    def _orders(self) -> list[str]:
        return ["dmy"]


def _strptime_ms(text: str, pattern: str) -> int | None:
    try:
        return to_ms(datetime.strptime(text, pattern))
    except (ValueError, OverflowError):
        return None
