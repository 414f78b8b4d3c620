"""Parses dates and times written in any usual way, and infers whether a file puts the day or the month first."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import present
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

ORDERS = ("dmy", "mdy", "ymd")
_MONTHS = "january february march april may june july august september october november december"
_DATE_TIME = (
    r"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(?P<first>\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/. ]+"
    r"(?P<second>\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(?P<third>\d{4}|\d{1,2})\.?"
    r"(?:[t, ]+(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<seconds>\d\d)(?:[.,](?P<fraction>\d{1,3})\d*)?)?"
    r"[ \p{Zs}]?(?P<half>[ap]m)?)?"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?"
    r"(?: ?[(\[]?(?P<zone>[a-z]{3,4}|[a-z]+/[-+/\w]+)[)\]]?)?$"
)
_COMPACT = (
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)([t ]|$)", r"\1-\2-\3\4"),
    (r"^((?:19|20)\d\d)(\d\d)(\d\d)(\d{6})$", r"\1-\2-\3 \4"),
    (r"([t ])(\d\d)(\d\d)(\d\d)", r"\1\2:\3:\4"),
)


class DateParts:
    """Splits texts into date, clock and zone parts. `unordered` marks the rows whose date order is unknown."""

    def __init__(self, texts: pa.Array) -> None:
        texts = pc.utf8_lower(texts)
        if matches(texts, r"\d{6}(\D|$)").any():
            for compact, spaced in _COMPACT:
                texts = pc.replace_substring_regex(texts, compact, spaced)
        found = pc.extract_regex(texts, _DATE_TIME)
        self._matched = present(found)
        self._parts = {name: part.fill_null("") for name, part in zip(found.type.names, found.flatten(), strict=True)}
        self._date = [self._number(name) for name in ("first", "second", "third")]
        self._year_first, self._year_last = self._length("first") == 4, self._length("third") == 4
        self._month_first, self._month_second = self._is_word("first"), self._is_word("second")
        self._year_first &= ~self._month_first
        self.unordered = self._matched & ~(self._year_first | self._month_first | self._month_second)
        self.zoned = (self._length("utc") > 0) | (self._length("sign") > 0)
        self.zone_names = pc.if_else(self._length("zone") > 0, self._parts["zone"], None)

    def allows(self, order: str) -> Array:
        """Which rows could be written in this order, such as `dmy`."""
        fits = self._date[order.index("m")] <= 12
        return ~self.unordered | (fits & ~self._year_last if order == "ymd" else fits)

    def read(self, order: str) -> tuple[Array, Array]:
        """Returns milliseconds, in UTC where the text has an offset, and which rows are valid times."""
        by_name = np.where(self._month_first, 1, np.where(self._year_last | (order != "ymd"), 0, 2))
        orders = np.where(self._year_first, 2, np.where(self.unordered, ORDERS.index(order), by_name))
        year, month, day = (np.choose(orders, [self._date[each.index(part)] for each in ORDERS]) for part in "ymd")
        year = np.where(self._year_first | self._year_last, year, year + np.where(year < 70, 2000, 1900))
        months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        clock_ms, valid_clock = self._clock
        valid = self._matched & valid_clock & (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
        return days.astype(np.int64) * DAY_MS + clock_ms, valid

    @cached_property
    def _clock(self) -> tuple[Array, Array]:
        hour, minute, seconds, hours, minutes = map(self._number, ("hour", "minute", "seconds", "hours", "minutes"))
        twelve_hour = self._length("half") > 0
        valid = (hour <= np.where(twelve_hour, 12, 23)) & (minute < 60) & (seconds < 60) & (hours < 24) & (minutes < 60)
        hour = np.where(twelve_hour, hour % 12 + 12 * self._is("half", "pm"), hour)
        offset = (hours * HOUR_MS + minutes * MINUTE_MS) * np.where(self._is("sign", "-"), -1, 1)
        fraction = self._number("fraction") * 10 ** (3 - self._length("fraction"))
        return hour * HOUR_MS + minute * MINUTE_MS + seconds * SECOND_MS + fraction - offset, valid

    def _number(self, name: str) -> Array:
        distinct = self._parts[name].dictionary_encode()
        values = [int(text) if text.isdigit() else _month(text) for text in distinct.dictionary.to_pylist()]
        return np.array(values, np.int64)[to_numpy(distinct.indices)]

    def _length(self, name: str) -> Array:
        return to_numpy(pc.binary_length(self._parts[name]))

    def _is(self, name: str, text: str) -> Array:
        return to_numpy(pc.equal(self._parts[name], text))

    def _is_word(self, name: str) -> Array:
        return to_numpy(pc.ascii_is_alpha(self._parts[name]))


def possible_orders(columns: Iterable[DateParts]) -> list[str]:
    """Returns the date orders that the rows allow, reading until one is left. A row that fits none is ignored."""
    orders = list(ORDERS)
    for dates in columns:
        allowed = {order: dates.allows(order) for order in orders}
        while len(orders) > 1:
            votes = np.sum([allowed[order] for order in orders], axis=0)
            if not (decisive := (votes > 0) & (votes < len(orders))).any():
                break
            orders = [order for order in orders if allowed[order][np.argmax(decisive)]]
        if len(orders) == 1:
            break
    return orders


def _month(word: str) -> int:
    return next((number for number, name in enumerate(_MONTHS.split(), 1) if word and name.startswith(word)), 0)
