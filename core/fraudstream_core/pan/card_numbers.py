"""Finds card numbers in columns of text: 12 to 19 digits with a valid check digit, however they are grouped."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import text_buffers
from fraudstream_core.kernels import inlined, kernel
from fraudstream_core.pan.card_schemes import LENGTHS, USUAL_LENGTH, luhn_step, scheme_table
from fraudstream_schemas.columns import Array

MIN_DIGITS, MAX_DIGITS = 12, 19
# Enough digits for a number, with anything but letters between them, and the rest of track 1 if that follows.
LONG_DIGIT_RUN = re.compile(rf"[0-9](?:[^0-9A-Za-z]*[0-9]){{{MIN_DIGITS - 1},}}(?:\^[^^]*\^\S*)?")

_luhn_step = inlined(luhn_step)


class CardNumbers(NamedTuple):
    """The card number of each row as an integer, with its count of digits, which is 0 where the row has none."""

    values: Array
    lengths: Array

    @classmethod
    def of(cls, texts: pa.Array) -> "CardNumbers":
        """Parses each text that is nothing but a card number, with or without spaces and dashes."""
        return cls(*_parse_numbers(*_buffers(texts)))

    def take(self, rows: Array) -> "CardNumbers":
        return CardNumbers(self.values[rows], self.lengths[rows])

    def repeated_in(self, texts: pa.Array) -> Array:
        """Which rows have their number anywhere in their text, with anything but letters between its digits."""
        return _find_own_numbers(*_buffers(texts), self.values, self.lengths)


class EmbeddedNumbers(NamedTuple):
    """The rows whose text contains a number that a scheme could issue, with the first one and its byte range."""

    rows: Array
    numbers: CardNumbers
    starts: Array
    stops: Array

    @classmethod
    def find(cls, texts: pa.Array) -> "EmbeddedNumbers | None":
        if texts.null_count == len(texts) or len(texts.buffers()[2] or b"") < MIN_DIGITS:
            return None
        if not (found := _find_embedded_numbers(scheme_table(), *_buffers(texts))).size:
            return None
        rows, starts, stops, lengths, values = found
        return cls(rows, CardNumbers(values.view(np.uint64), lengths.view(np.uint64)), starts, stops)

    def row_mask(self, count: int) -> Array:
        mask = np.zeros(count, bool)
        mask[self.rows] = True
        return mask


def holds_number(texts: pa.Array) -> Array:
    """Which texts contain a card number, judged by its issuer prefix, length and Luhn check digit."""
    found = EmbeddedNumbers.find(texts)
    return found.row_mask(len(texts)) if found else np.zeros(len(texts), bool)


def compile_searches() -> None:
    """Compiles this module's kernels now, so that no transaction waits for that."""
    CardNumbers.of(texts := pa.array([MAX_DIGITS * "0"])).repeated_in(texts)
    holds_number(texts)


def _buffers(texts: pa.Array) -> tuple[Array, Array]:
    return text_buffers(texts.fill_null("") if texts.null_count else texts)


@inlined
def _is_digit(byte: int) -> bool:
    return 48 <= byte <= 57


@inlined
def _is_letter(byte: int) -> bool:
    return 97 <= (byte | 32) <= 122


@inlined
def _separator_length(data: Array, at: int) -> int:
    """Returns the length in bytes of the space, dash or spreadsheet's apostrophe at this position, or 0."""
    byte = data[at]
    if byte == 32 or byte == 45 or byte == 39 or 9 <= byte <= 13:
        return 1
    if byte == 0xC2 and data[at + 1] == 0xA0:
        return 2
    # Unicode's other spaces and dashes: U+2000 to U+2015, and U+202F.
    return 3 if byte == 0xE2 and data[at + 1] == 0x80 and (data[at + 2] <= 0x95 or data[at + 2] == 0xAF) else 0


@inlined
def _parse_number(data: Array, at: int, end: int) -> tuple[np.uint64, int]:
    value, length, total, pending = np.uint64(0), 0, 0, 0
    while at < end and length <= MAX_DIGITS:
        digit: int = data[at] - 48
        size = 1 if 0 <= digit <= 9 else _separator_length(data, at)
        if not size:
            return value, 0
        if 0 <= digit <= 9:
            total, pending = _luhn_step(total, pending, digit)
            value, length = value * np.uint64(10) + np.uint64(digit), length + 1
        at += size
    return value, length if MIN_DIGITS <= length <= MAX_DIGITS and total % 10 == 0 else 0


@kernel
def _parse_numbers(ends: Array, data: Array) -> tuple[Array, Array]:
    values, lengths = np.empty(len(ends) - 1, np.uint64), np.empty(len(ends) - 1, np.uint64)
    for row in range(len(values)):
        values[row], lengths[row] = _parse_number(data, ends[row], ends[row + 1])
    return values, lengths


@kernel
def _find_own_numbers(ends: Array, data: Array, values: Array, lengths: Array) -> Array:
    found = np.zeros(len(values), np.bool_)
    for row in range(len(values)):
        if not 0 < np.int64(lengths[row]) <= ends[row + 1] - ends[row]:
            continue
        window, digits, top = np.uint64(0), 0, np.uint64(1)
        for _ in range(np.int64(lengths[row]) - 1):
            top *= np.uint64(10)
        for byte in data[ends[row] : ends[row + 1]]:
            if _is_digit(byte):
                window, digits = (window if window < top else window % top) * np.uint64(10), digits + 1
                window += np.uint64(byte - 48)
                found[row] |= window == values[row] and digits >= np.int64(lengths[row])
            elif _is_letter(byte):
                window, digits = np.uint64(0), 0
    return found


@inlined
def _grouped_number_end(schemes: Array, data: Array, at: int, end: int, begins_run: bool) -> int:
    """Returns where the number that begins here ends, or 0. Unless grouped as on a card, it must be its whole run."""
    length, prefix, total, pending, stop, last, gaps, regular = 0, 0, 0, 0, 0, 0, 0, True
    while at < end and not _is_letter(data[at]):
        if _is_digit(data[at]):
            digit: int = data[at] - 48
            total, pending = _luhn_step(total, pending, digit)
            prefix, length = 10 * prefix + digit if length < 4 else prefix, length + 1
            if length > MAX_DIGITS or (length == 4 and not schemes[LENGTHS, prefix]):
                return stop
            ends_group = at + 1 == end or not _is_digit(data[at + 1])
            if regular and ends_group and _is_issuable(schemes, prefix, length, total):
                stop = at + 1
            last = at
        elif _is_digit(data[at - 1]):
            regular &= length == 4 or (gaps > 0 and (length % 4 == 0 or length == 10))
            gaps += 1
        at += 1
    return last + 1 if begins_run and not stop and _is_issuable(schemes, prefix, length, total) else stop


@inlined
def _is_issuable(schemes: Array, prefix: int, length: int, total: int) -> bool:
    return total % 10 == 0 and (schemes[LENGTHS, prefix] >> length) & 1 == 1


@inlined
def _unbroken_number_end(schemes: Array, data: Array, at: int, end: int) -> int:
    """Returns where a number of its scheme's usual length ends that begins here, among digits up to `end`, or 0."""
    prefix, total, pending = 0, 0, 0
    for index in range(at, at + 4):
        prefix = 10 * prefix + (data[index] - 48)
    stop: int = at + schemes[USUAL_LENGTH, prefix]
    if stop == at or stop > end:
        return 0
    for index in range(at, stop):
        total, pending = _luhn_step(total, pending, data[index] - 48)
    return stop if total % 10 == 0 else 0


@inlined
def _in_digest(data: Array, start: int, end: int, at: int) -> bool:
    """Whether this position is in a UUID or a hash, of which one in many thousands holds a number by chance."""
    for first in range(max(start, at - 63), at + 1):
        for size in (32, 36, 40, 64):
            stop = first + size
            cut = (first > start and _is_alphanumeric(data[first - 1])) or (stop < end and _is_alphanumeric(data[stop]))
            if at < stop <= end and not cut:
                text = data[first:stop]
                if _is_uuid(text) if size == 36 else _is_hexadecimal(text, 0):
                    return True
    return False


@inlined
def _is_alphanumeric(byte: int) -> bool:
    return _is_digit(byte) or _is_letter(byte)


@inlined
def _is_timestamp(digits: Array) -> bool:
    """Whether the digits are a date and time in this century, to the second, and then at most nine more."""
    if not 14 <= len(digits) <= 23:
        return False
    valid = True
    for at, lowest, highest in ((0, 20, 20), (4, 1, 12), (6, 1, 31), (8, 0, 23), (10, 0, 59), (12, 0, 59)):
        valid &= lowest <= 10 * (digits[at] - 48) + (digits[at + 1] - 48) <= highest
    return valid


@inlined
def _first_number(schemes: Array, data: Array, start: int, end: int) -> tuple[int, int]:
    at, begins_run = start, True
    while at <= end - MIN_DIGITS:
        if not _is_digit(data[at]):
            at, begins_run = at + 1, begins_run or _is_letter(data[at])
            continue
        first = digits_end = at
        while digits_end < end and _is_digit(data[digits_end]):
            digits_end += 1
        if _is_timestamp(data[at:digits_end]):
            at, begins_run = digits_end, False
            continue
        while first < digits_end - MIN_DIGITS and data[first] == 48:
            first += 1
        stop = _grouped_number_end(schemes, data, first, end, begins_run)
        # An integer may be a number with a counter after it. Digits too many for an integer may have one anywhere.
        last = digits_end - MIN_DIGITS if digits_end - at > MAX_DIGITS else min(first, digits_end - MIN_DIGITS)
        while not stop and first <= last:
            stop = _unbroken_number_end(schemes, data, first, digits_end)
            first += 0 if stop else 1
        if stop and not _in_digest(data, start, end, first):
            return first, stop
        at, begins_run = digits_end, False
    return 0, 0


@inlined
def _may_hold_number(schemes: Array, data: Array, start: int, end: int) -> bool:
    """Rules out most ids quickly. Its loops have no branches, which a random id would make the processor mispredict."""
    text, digits, run, longest = data[start:end], np.int64(0), np.int64(0), np.int64(0)
    if len(text) < MIN_DIGITS or (len(text) == 36 and _is_uuid(text)):
        return False
    for at in range(len(text)):
        digits += np.uint8(text[at] - 48) < 10
    if digits == len(text) <= MAX_DIGITS and text[0] != 48:
        return bool(schemes[LENGTHS, 1000 * text[0] + 100 * text[1] + 10 * text[2] + text[3] - 1111 * 48])
    for at in range(len(text) if digits >= MIN_DIGITS else 0):
        run = (run + (np.uint8(text[at] - 48) < 10)) * (np.uint8((text[at] | 32) - 97) >= 26)
        longest = max(longest, run)
    return bool(longest >= MIN_DIGITS)


@inlined
def _is_uuid(text: Array) -> bool:
    return text[8] == text[13] == text[18] == text[23] == 45 and _is_hexadecimal(text, 4)


@inlined
def _is_hexadecimal(text: Array, dashes: int) -> bool:
    """Whether the text is hexadecimal but for so many dashes, with a letter other than track data's D and F."""
    valid, letters = np.int64(0), np.int64(0)
    for at in range(len(text)):
        lower = np.uint8(text[at] | 32)
        valid += (np.uint8(text[at] - 48) < 10) | (np.uint8(lower - 97) < 6)
        letters += (np.uint8(lower - 97) < 3) | (lower == 101)
    return bool(valid == len(text) - dashes and letters > 0)


@kernel
def _find_embedded_numbers(schemes: Array, ends: Array, data: Array) -> Array:
    found, count = np.empty((5, len(ends) - 1), np.int64), 0
    for row in range(len(ends) - 1):
        start, end = int(ends[row]), int(ends[row + 1])
        if not _may_hold_number(schemes, data, start, end):
            continue
        first, stop = _first_number(schemes, data, start, end)
        if stop:
            value, length = np.uint64(0), 0
            for byte in data[first:stop]:
                if _is_digit(byte):
                    value, length = value * np.uint64(10) + np.uint64(byte - 48), length + 1
            # A slice assignment would make Numba compile its shape error, which takes seconds.
            found[0, count], found[1, count], found[2, count] = row, first - start, stop - start
            found[3, count], found[4, count] = length, np.int64(value)
            count += 1
    return found[:, :count]
