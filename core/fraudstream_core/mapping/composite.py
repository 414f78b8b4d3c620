"""Combines the columns of an id or a time that is spread over several into one."""

from collections.abc import Sequence
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, as_text, read_texts
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import TIME_FIELDS, match_columns, name_key
from fraudstream_core.mapping.source import Source
from fraudstream_schemas.columns import matches

_DATE_PARTS = ("year", "month", "day")
_DATE = r"^(\w+[-/. ]+\w+[-/. ]+\d+\.?|\d{8})"
# From hours, minutes and seconds that are plain numbers to a clock with two digits for each.
_TO_CLOCK = (
    (r"^(\d\d?)$", r"\1 0"),
    (r"^(\d\d? \d\d?)$", r"\1 0"),
    (r"^(\d\d?) (\d\d?) (\d\d?)$", r"\1:0\2:0\3"),
    (r":0(\d\d)", r":\1"),
)


def combine_cells(field: str, parts: Sequence[Cells], config: FieldMapping) -> Cells:
    """Joins the parts of a field such as `User+Card`. The result is null where any part is."""
    if field in TIME_FIELDS:
        values = _time(field, parts, config)
    else:
        # Escaped, so that different parts never give the same key.
        texts = (pc.replace_substring_regex(read_texts(part, is_id=True), r"[|\\]", r"\\\0") for part in parts)
        values = pc.binary_join_element_wise(*texts, "|")
    return Cells("+".join(part.header for part in parts), parts[0].index, values, parts[0].errors)


def date_columns(source: Source, config: FieldMapping) -> dict[str, str]:
    """Returns the mapping for a time that a file has as year, month, day and so on, unless a column has it whole."""
    keys = list(map(name_key, source.headers))
    if "event_time" in config.columns or not set(_DATE_PARTS) <= set(keys):
        return {}
    layout = match_columns(source.name, source.headers, config.columns, config.ignore, required=())
    if (whole := layout.fields.get("event_time")) is None:
        clock = list(takewhile(keys.__contains__, ("hour", "minute", "second")))
    else:
        first = next((block.columns[whole][:100] for block in source.blocks() if len(block.rows)), pa.nulls(0))
        if not matches(as_text(first), r"^\d\d?:\d\d").any():
            return {}
        clock = [keys[whole]]
    return {"event_time": "+".join([*_DATE_PARTS, *clock])}


def join_date_time(date: Cells, clock: Cells) -> Cells:
    """Joins a date and a time of day. Where either cell already holds both, it is used alone."""
    days = pc.replace_substring_regex(date.filled, r"[T ]00:00(:00(\.0+)?)?$", "")
    both = pc.binary_join_element_wise(days, clock.filled, " ")
    texts = pc.if_else(matches(days, r":|^\d{9,}"), days, both)
    texts = pc.if_else(matches(clock.filled, r"^\d+[-/.]\w+[-/.]\d+.*:|^\d{9,}"), clock.filled, texts)
    return Cells(f"{date.header} with {clock.header}", date.index, texts, date.errors)


def _time(field: str, parts: Sequence[Cells], config: FieldMapping) -> pa.Array:
    texts = [pc.replace_substring_regex(part.filled, r"^(\d+)\.0$|[T ]00:00:00(\.0+)?$", r"\1") for part in parts]
    if config.time_format:
        return pc.binary_join_element_wise(*texts, " ")
    if field == "time_of_day":
        return _clock(pc.binary_join_element_wise(*texts, " "))
    keys = [name_key(part.header) for part in parts[:3]]
    order = [next((at for at, key in enumerate(keys) if name in key), 3) for name in _DATE_PARTS]
    if sorted(order) == [0, 1, 2]:
        texts[:3] = [texts[at] for at in order]
    whole = pc.binary_join_element_wise(*texts, " ")
    clock = _clock(pc.replace_substring_regex(whole, f"{_DATE} ", ""))
    with_clock = pc.binary_join_element_wise(pc.replace_substring_regex(whole, f"{_DATE} .*", r"\1"), clock, " ")
    return pc.if_else(matches(whole, f"{_DATE} ") & ~matches(whole, f"{_DATE}$"), with_clock, whole)


def _clock(texts: pa.Array) -> pa.Array:
    for pattern, replacement in _TO_CLOCK:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    return texts
