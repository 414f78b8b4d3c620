"""A key or a time that is made of several columns, as one column."""

from collections.abc import Sequence
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, as_text, matches, read_texts
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.layouts import TIME_FIELDS, key, lay_out
from fraudstream_core.mapping.source import Source

_DATE_PARTS = ("year", "month", "day")
_DATE = r"^(\w+[-/. ]+\w+[-/. ]+\d+\.?|\d{8})"
# From hours, minutes and seconds that are plain numbers to a clock with two digits for each.
_TO_CLOCK = (
    (r"^(\d\d?)$", r"\1 0"),
    (r"^(\d\d? \d\d?)$", r"\1 0"),
    (r"^(\d\d?) (\d\d?) (\d\d?)$", r"\1:0\2:0\3"),
    (r":0(\d\d)", r":\1"),
)


def combined(field: str, parts: Sequence[Cells], form: FieldMapping) -> Cells:
    """Empty where any part is."""
    if field in TIME_FIELDS:
        values = _time(field, parts, form)
    else:
        # Escaped, so that different parts never give the same key.
        texts = (pc.replace_substring_regex(read_texts(part, is_id=True), r"[|\\]", r"\\\0") for part in parts)
        values = pc.binary_join_element_wise(*texts, "|")
    return Cells("+".join(part.header for part in parts), parts[0].place, values, parts[0].faults)


def date_columns(source: Source, form: FieldMapping) -> dict[str, str]:
    """The columns of a time that a file has as year, month, day and so on, unless another column holds it whole."""
    keys = list(map(key, source.headers))
    if "event_time" in form.columns or not set(_DATE_PARTS) <= set(keys):
        return {}
    whole = lay_out(source.name, source.headers, form.columns, form.ignore, required=()).fields.get("event_time")
    if whole is None:
        clock = list(takewhile(keys.__contains__, ("hour", "minute", "second")))
    else:
        first = next((block.columns[whole][:100] for block in source.blocks() if len(block.rows)), pa.nulls(0))
        if not matches(as_text(first), r"^\d\d?:\d\d").any():
            return {}
        clock = [keys[whole]]
    return {"event_time": "+".join([*_DATE_PARTS, *clock])}


def joined(date: Cells, clock: Cells) -> Cells:
    """A date and a time of day as one column. Either one that has both stands alone."""
    days = pc.replace_substring_regex(date.filled, r"[T ]00:00(:00(\.0+)?)?$", "")
    both = pc.binary_join_element_wise(days, clock.filled, " ")
    texts = pc.if_else(matches(days, r":|^\d{9,}"), days, both)
    texts = pc.if_else(matches(clock.filled, r"^\d+[-/.]\w+[-/.]\d+.*:|^\d{9,}"), clock.filled, texts)
    return Cells(f"{date.header} with {clock.header}", date.place, texts, date.faults)


def _time(field: str, parts: Sequence[Cells], form: FieldMapping) -> pa.Array:
    texts = [pc.replace_substring_regex(part.filled, r"^(\d+)\.0$|[T ]00:00:00(\.0+)?$", r"\1") for part in parts]
    if form.time_format:
        return pc.binary_join_element_wise(*texts, " ")
    if field == "time_of_day":
        return _clock(pc.binary_join_element_wise(*texts, " "))
    order = [next((at for at, part in enumerate(parts[:3]) if name in key(part.header)), 3) for name in _DATE_PARTS]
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
