"""Converts local times to UTC, by a zone's name, its abbreviation or an offset."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import name_key
from fraudstream_schemas.columns import Array, to_numpy
from fraudstream_schemas.time import HOUR_MS, MINUTE_MS

ZONE_FLAG = "--time-zone, such as Europe/Berlin or Etc/UTC"
_ABBREVIATIONS = {
    -10: "HST", -9: "AKST", -8: "PST AKDT", -7: "MST PDT", -6: "MDT", -5: "EST CDT", -4: "EDT", -3: "ADT ART BRT",
    -2.5: "NDT", 0: "Z UTC GMT WET", 1: "CET MEZ WAT WEST", 2: "CEST MESZ EET CAT SAST", 3: "EEST EAT IDT MSK",
    5: "PKT", 7: "ICT WIB", 8: "AWST HKT MYT PHT SGT", 9: "JST KST", 9.5: "ACST", 10: "AEST", 10.5: "ACDT", 11: "AEDT",
    12: "NZST", 13: "NZDT",
}  # fmt: skip
_HOURS = {name: hours for hours, names in _ABBREVIATIONS.items() for name in names.split()}
# Each is the usual name of zones that are hours apart, such as Chicago's and China's.
_AMBIGUOUS = ("AMT", "AST", "BST", "CST", "GST", "IST", "NST", "SST")
_US_ZONES = {"EASTERN": "New_York", "CENTRAL": "Chicago", "MOUNTAIN": "Denver", "PACIFIC": "Los_Angeles"}
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([-+]) ?(?:(\d\d?)(?::([0-5]\d)(?::00)?)?|(\d\d)([0-5]\d))")
_MAX_OFFSET_MS = 14 * HOUR_MS


def names_a_zone(text: str) -> bool:
    """Whether the text is plainly a time zone. A bare number is not."""
    name = text.upper()
    is_offset = _OFFSET.fullmatch(name) is not None and (len(name) > 4 or name[0] in "UG")
    return is_offset or name in _AMBIGUOUS or (len(name) > 1 and name in _HOURS) or ("/" in name and name in _regions())


def to_utc(cells: Cells, times: Array, local: Array, zones: Cells | None, config: FieldMapping) -> Array:
    """Converts the `local` rows to UTC, each by its own zone, or else by the zone of the settings."""
    if zones and (zoned := local & present(zones.filled)).any():
        distinct = pc.if_else(zoned, zones.filled, None).dictionary_encode()
        texts, which = distinct.dictionary.to_pylist(), to_numpy(distinct.indices.fill_null(-1))
        found = [_parse_zone(text.upper(), zones.header, config.time_zone) for text in texts]
        ambiguous = [at for at, text in enumerate(texts) if found[at] is None and text.upper() in _AMBIGUOUS]
        zones.reject(np.isin(which, ambiguous), "names several zones", "--time-zone, such as America/Chicago for CST")
        unknown = np.isin(which, [at for at, zone in enumerate(found) if zone is None])
        zones.reject(unknown, "is not a zone like Europe/Berlin, CET or +01:00", "--column time_zone= and --time-zone")
        times = times - np.array([zone if isinstance(zone, int) else 0 for zone in (*found, 0)])[which]
        for region in dict.fromkeys(zone for zone in found if isinstance(zone, str)):
            rows = np.isin(which, [at for at, zone in enumerate(found) if zone == region])
            times = _from_region(cells, times, rows, region, config)
        local = local & ~zoned
    return times if config.time_zone == "UTC" else _from_region(cells, times, local, config.time_zone, config)


def _from_region(cells: Cells, times: Array, rows: Array, zone: str, config: FieldMapping) -> Array:
    if not rows.any():
        return times
    clock = pa.array(times[rows], pa.timestamp("ms"))
    first, second, after_gap = readings = np.tile(times, (3, 1))
    readings[:, rows] = [
        to_numpy(pc.assume_timezone(clock, zone, ambiguous=repeated, nonexistent=skipped)).view(np.int64)
        for repeated, skipped in (("earliest", "earliest"), ("latest", "earliest"), ("earliest", "latest"))
    ]
    cells.reject(first != after_gap, f"never came in {zone}, as the clocks went forward", "--time-zone")
    if not config.repeated_hour:
        flags = "--repeated-hour first or --repeated-hour second"
        cells.reject(first != second, f"came twice in {zone}, as the clocks went back", flags)
    return np.asarray(second if config.repeated_hour == "second" else first)


def _parse_zone(name: str, header: str, default_zone: str) -> str | int | None:
    """Returns a region's name, or milliseconds ahead of UTC. The default zone's own abbreviations come first."""
    if name in _abbreviations_of(default_zone):
        return _abbreviations_of(default_zone)[name]
    if name in _HOURS:
        return round(_HOURS[name] * HOUR_MS)
    if name[0].isalpha() and name in _regions():
        # Arrow has a database of its own, which may lack an old name.
        with suppress(pa.ArrowInvalid):
            pc.assume_timezone(pa.array([0], pa.timestamp("s")), _regions()[name], ambiguous="earliest")
            return _regions()[name]
    if "offset" in name_key(header) and re.fullmatch(r"[-+]?\d{1,3}(\.\d+)?", name):
        offset = round(float(name) * (MINUTE_MS if "min" in name_key(header) else HOUR_MS))
    elif parts := _OFFSET.fullmatch(name):
        hours, minutes = int(parts[2] or parts[4]), int(parts[3] or parts[5] or 0)
        offset = int(f"{parts[1]}1") * (hours * HOUR_MS + minutes * MINUTE_MS)
    else:
        return None
    return offset if abs(offset) <= _MAX_OFFSET_MS else None


@cache
def _regions() -> dict[str, str]:
    regions = {name.upper(): name for name in available_timezones() - {"localtime", "Factory"}}
    return regions | {f"{name} TIME (US & CANADA)": f"America/{city}" for name, city in _US_ZONES.items()}


@cache
def _abbreviations_of(zone: str) -> dict[str, int]:
    seasons = (datetime(2024, month, 1, tzinfo=UTC).astimezone(ZoneInfo(zone)) for month in (1, 7))
    return {str(each.tzname()): (each.utcoffset() or timedelta()) // timedelta(milliseconds=1) for each in seasons}
