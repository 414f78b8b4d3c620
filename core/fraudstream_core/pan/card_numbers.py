"""Finds card numbers in columns of text: 12 to 19 digits with a valid check digit, however they are grouped."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import text_buffers
from fraudstream_core.kernels import inlined, kernel
from fraudstream_core.pan.card_schemes import LENGTHS, USUAL_LENGTH, scheme_table
from fraudstream_schemas.columns import Array

SHORTEST, LONGEST = 12, 19


class CardNumbers(NamedTuple):
    """A number for each row. Its length keeps its leading zeros, and is 0 where the row has none."""

    values: Array
    lengths: Array

    @classmethod
    def of(cls, texts: pa.Array) -> "CardNumbers":
        return cls(*_read(*_bytes_of(texts)))

    def repeated_in(self, texts: pa.Array) -> Array:
        """Which rows have their number anywhere in their text, with anything but letters between its digits."""
        if texts.null_count == len(texts):
            return np.zeros(len(texts), bool)
        return _search(*_bytes_of(texts), self.values, self.lengths)


class IssuedNumbers(NamedTuple):
    """The rows that hold a number which a scheme could issue, the first such in each, and where its bytes lie."""

    rows: Array
    numbers: CardNumbers
    starts: Array
    stops: Array

    @classmethod
    def within(cls, texts: pa.Array) -> "IssuedNumbers | None":
        if texts.null_count == len(texts) or len(texts.buffers()[2] or b"") < SHORTEST:
            return None
        if not (found := _issued(scheme_table(), *_bytes_of(texts))).size:
            return None
        rows, starts, stops, lengths, values = found
        return cls(rows, CardNumbers(values.view(np.uint64), lengths.view(np.uint64)), starts, stops)

    def among(self, count: int) -> Array:
        """A mask of the rows."""
        holding = np.zeros(count, bool)
        holding[self.rows] = True
        return holding


def holds_number(texts: pa.Array) -> Array:
    """Which texts have a scheme's first digits, length and check digit anywhere in them."""
    found = IssuedNumbers.within(texts)
    return found.among(len(texts)) if found else np.zeros(len(texts), bool)


def compile_searches() -> None:
    """So that no transaction waits for it."""
    CardNumbers.of(texts := pa.array([LONGEST * "0"])).repeated_in(texts)
    holds_number(texts)


def _bytes_of(texts: pa.Array) -> tuple[Array, Array]:
    return text_buffers(texts.fill_null("") if texts.null_count else texts)


@inlined
def _is_letter(byte: int) -> bool:
    return 97 <= (byte | 32) <= 122


@inlined
def _luhn(total: int, pending: int, digit: int) -> tuple[int, int]:
    """Luhn's sum if this digit is the last, and if one more follows."""
    return pending + digit, total + 2 * digit - 9 * (digit > 4)


@inlined
def _gap(data: Array, at: int) -> int:
    """The bytes of the space or dash that begins here, or 0. A spreadsheet's apostrophe counts as one."""
    byte = data[at]
    if byte == 32 or byte == 45 or byte == 39 or 9 <= byte <= 13:
        return 1
    if byte == 0xC2 and data[at + 1] == 0xA0:
        return 2
    # Unicode's other spaces and dashes: U+2000 to U+2015, and U+202F.
    return 3 if byte == 0xE2 and data[at + 1] == 0x80 and (data[at + 2] <= 0x95 or data[at + 2] == 0xAF) else 0


@inlined
def _number(data: Array, at: int, end: int) -> tuple[np.uint64, int]:
    value, length, total, pending = np.uint64(0), 0, 0, 0
    while at < end and length <= LONGEST:
        digit: int = data[at] - 48
        size = 1 if 0 <= digit <= 9 else _gap(data, at)
        if not size:
            return value, 0
        if 0 <= digit <= 9:
            total, pending = _luhn(total, pending, digit)
            value, length = value * np.uint64(10) + np.uint64(digit), length + 1
        at += size
    return value, length if SHORTEST <= length <= LONGEST and total % 10 == 0 else 0


@kernel
def _read(ends: Array, data: Array) -> tuple[Array, Array]:
    values, lengths = np.empty(len(ends) - 1, np.uint64), np.empty(len(ends) - 1, np.uint64)
    for row in range(len(values)):
        values[row], lengths[row] = _number(data, ends[row], ends[row + 1])
    return values, lengths


@kernel
def _search(ends: Array, data: Array, values: Array, lengths: Array) -> Array:
    found = np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        if not 0 < np.int64(lengths[row]) <= ends[row + 1] - ends[row]:
            continue
        window, digits, top = np.uint64(0), 0, np.uint64(1)
        for _ in range(np.int64(lengths[row]) - 1):
            top *= np.uint64(10)
        for byte in data[ends[row] : ends[row + 1]]:
            if 48 <= byte <= 57:
                window, digits = (window if window < top else window % top) * np.uint64(10), digits + 1
                window += np.uint64(byte - 48)
                found[row] |= window == values[row] and digits >= np.int64(lengths[row])
            elif _is_letter(byte):
                window, digits = np.uint64(0), 0
    return found


@inlined
def _is_digit(byte: int) -> bool:
    return 48 <= byte <= 57


@inlined
def _grouped_at(schemes: Array, data: Array, at: int, end: int, begins_run: bool) -> int:
    """Where the number that begins here ends, or 0. Unless it is in a card's groups, it must be all of its run."""
    length, prefix, total, pending, stop, last, gaps, tidy = 0, 0, 0, 0, 0, 0, 0, True
    while at < end and not _is_letter(data[at]):
        if _is_digit(data[at]):
            digit: int = data[at] - 48
            total, pending = _luhn(total, pending, digit)
            prefix, length = 10 * prefix + digit if length < 4 else prefix, length + 1
            if length > LONGEST or (length == 4 and not schemes[LENGTHS, prefix]):
                return stop
            if tidy and (at + 1 == end or not _is_digit(data[at + 1])) and _fits(schemes, prefix, length, total):
                stop = at + 1
            last = at
        elif _is_digit(data[at - 1]):
            tidy &= length == 4 or (gaps > 0 and (length % 4 == 0 or length == 10))
            gaps += 1
        at += 1
    return last + 1 if begins_run and not stop and _fits(schemes, prefix, length, total) else stop


@inlined
def _fits(schemes: Array, prefix: int, length: int, total: int) -> bool:
    return total % 10 == 0 and (schemes[LENGTHS, prefix] >> length) & 1 == 1


@inlined
def _unbroken_at(schemes: Array, data: Array, at: int, end: int) -> int:
    """Where a number of its scheme's usual length ends that begins here, among digits that go on to `end`. Or 0."""
    prefix, total, pending = 0, 0, 0
    for place in range(at, at + 4):
        prefix = 10 * prefix + (data[place] - 48)
    stop: int = at + schemes[USUAL_LENGTH, prefix]
    if stop == at or stop > end:
        return 0
    for place in range(at, stop):
        total, pending = _luhn(total, pending, data[place] - 48)
    return stop if total % 10 == 0 else 0


@inlined
def _in_digest(data: Array, start: int, end: int, at: int) -> bool:
    """Whether this place is in a UUID or a hash, where one in many thousands has such digits by chance."""
    for first in range(max(start, at - 63), at + 1):
        for size in (32, 36, 40, 64):
            stop = first + size
            cut = (first > start and _is_word(data[first - 1])) or (stop < end and _is_word(data[stop]))
            if at < stop <= end and not cut:
                text = data[first:stop]
                if _is_uuid(text) if size == 36 else _is_hexadecimal(text, 0):
                    return True
    return False


@inlined
def _is_word(byte: int) -> bool:
    return _is_digit(byte) or _is_letter(byte)


@inlined
def _is_timestamp(digits: Array) -> bool:
    """A date and time from the year 2000 on, to the second, and then at most nine digits."""
    if not 14 <= len(digits) <= 23:
        return False
    fitting = True
    for at, lowest, highest in ((0, 20, 20), (4, 1, 12), (6, 1, 31), (8, 0, 23), (10, 0, 59), (12, 0, 59)):
        fitting &= lowest <= 10 * (digits[at] - 48) + (digits[at + 1] - 48) <= highest
    return fitting


@inlined
def _first_issued(schemes: Array, data: Array, start: int, end: int) -> tuple[int, int]:
    at, begins_run = start, True
    while at <= end - SHORTEST:
        if not _is_digit(data[at]):
            at, begins_run = at + 1, begins_run or _is_letter(data[at])
            continue
        first = digits_end = at
        while digits_end < end and _is_digit(data[digits_end]):
            digits_end += 1
        if _is_timestamp(data[at:digits_end]):
            at, begins_run = digits_end, False
            continue
        while first < digits_end - SHORTEST and data[first] == 48:
            first += 1
        stop = _grouped_at(schemes, data, first, end, begins_run)
        # An integer may be a number with a counter after it. Digits too many for an integer may have one anywhere.
        last = digits_end - SHORTEST if digits_end - at > LONGEST else min(first, digits_end - SHORTEST)
        while not stop and first <= last:
            stop = _unbroken_at(schemes, data, first, digits_end)
            first += 0 if stop else 1
        if stop and not _in_digest(data, start, end, first):
            return first, stop
        at, begins_run = digits_end, False
    return 0, 0


@inlined
def _may_hold(schemes: Array, data: Array, start: int, end: int) -> bool:
    """A quick look that passes over most ids. Its loops have no branches, which a random id would defeat."""
    text, digits, run, longest = data[start:end], np.int64(0), np.int64(0), np.int64(0)
    if len(text) < SHORTEST or (len(text) == 36 and _is_uuid(text)):
        return False
    for at in range(len(text)):
        digits += np.uint8(text[at] - 48) < 10
    if digits == len(text) <= LONGEST and text[0] != 48:
        return bool(schemes[LENGTHS, 1000 * text[0] + 100 * text[1] + 10 * text[2] + text[3] - 1111 * 48])
    for at in range(len(text) if digits >= SHORTEST else 0):
        run = (run + (np.uint8(text[at] - 48) < 10)) * (np.uint8((text[at] | 32) - 97) >= 26)
        longest = max(longest, run)
    return bool(longest >= SHORTEST)


@inlined
def _is_uuid(text: Array) -> bool:
    return text[8] == text[13] == text[18] == text[23] == 45 and _is_hexadecimal(text, 4)


@inlined
def _is_hexadecimal(text: Array, dashes: int) -> bool:
    """Not if its only letters are D and F, with which track data is written."""
    fitting, letters = np.int64(0), np.int64(0)
    for at in range(len(text)):
        lower = np.uint8(text[at] | 32)
        fitting += (np.uint8(text[at] - 48) < 10) | (np.uint8(lower - 97) < 6)
        letters += (np.uint8(lower - 97) < 3) | (lower == 101)
    return bool(fitting == len(text) - dashes and letters > 0)


@kernel
def _issued(schemes: Array, ends: Array, data: Array) -> Array:
    found, count = np.empty((5, len(ends) - 1), np.int64), 0
    for row in range(len(ends) - 1):
        start, end = int(ends[row]), int(ends[row + 1])
        first, stop = _first_issued(schemes, data, start, end) if _may_hold(schemes, data, start, end) else (0, 0)
        if stop:
            value, length = np.uint64(0), 0
            for byte in data[first:stop]:
                if _is_digit(byte):
                    value, length = value * np.uint64(10) + np.uint64(byte - 48), length + 1
            found[:, count] = row, first - start, stop - start, length, np.int64(value)
            count += 1
    return found[:, :count]
