"""Finds card numbers in columns of text: 12 to 19 digits with a valid check digit, however they are grouped."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array
from fraudstream_schemas.hashing import text_buffers
from fraudstream_schemas.kernels import kernel, step

SHORTEST, LONGEST = 12, 19
# The fewest digits that a card scheme issues today.
_SHORTEST_ISSUED = 14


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


def written_out(texts: pa.Array, is_id: bool) -> Array | None:
    """Which texts hold any card's number, or None if none does. An id is searched only if it has a space.

    With no card to compare it to, a number must be one that a scheme could issue, in one piece or in a card's groups.
    """
    if texts.null_count == len(texts) or len(texts.buffers()[2] or b"") < _SHORTEST_ISSUED:
        return None
    found, count = _written_out(*_bytes_of(texts), is_id)
    return found if count else None


def compile_searches() -> None:
    """So that no transaction waits for it."""
    CardNumbers.of(texts := pa.array([LONGEST * "0"])).repeated_in(texts)
    written_out(texts, is_id=True)


def _bytes_of(texts: pa.Array) -> tuple[Array, Array]:
    return text_buffers(texts.fill_null("") if texts.null_count else texts)


@step
def _is_letter(byte: int) -> bool:
    return 97 <= (byte | 32) <= 122


@step
def _luhn(total: int, pending: int, digit: int) -> tuple[int, int]:
    """Luhn's sum if this digit is the last, and if one more follows."""
    return pending + digit, total + 2 * digit - 9 * (digit > 4)


@step
def _gap(data: Array, at: int) -> int:
    """The bytes of the space or dash that begins here, or 0. A spreadsheet's apostrophe counts as one."""
    byte = data[at]
    if byte == 32 or byte == 45 or byte == 39 or 9 <= byte <= 13:
        return 1
    if byte == 0xC2 and data[at + 1] == 0xA0:
        return 2
    # Unicode's other spaces and dashes: U+2000 to U+2015, and U+202F.
    return 3 if byte == 0xE2 and data[at + 1] == 0x80 and (data[at + 2] <= 0x95 or data[at + 2] == 0xAF) else 0


@step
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


@step
def _issued_at(data: Array, at: int, end: int) -> bool:
    prefix: int = 10 * (data[at] - 48) + data[at + 1] - 48
    # Only American Express and Diners Club have fewer than 16 digits. No scheme begins like a year.
    shortest = _SHORTEST_ISSUED if 30 <= prefix < 40 else 16
    length, total, pending, grouped = 0, 0, 0, False
    while 22 <= prefix < 70 and at < end and length < LONGEST:
        digit: int = data[at] - 48
        if 0 <= digit <= 9:
            total, pending = _luhn(total, pending, digit)
            at, length = at + 1, length + 1
            ended = at == end or not (48 <= data[at] <= 57 or _is_letter(data[at]))
            if ended and length >= shortest and total % 10 == 0:
                return True
        elif _gap(data, at) and (length == 4 or (grouped and (length % 4 == 0 or length == 10))):
            at, grouped = at + _gap(data, at), True
        else:
            break
    return False


@kernel
def _written_out(ends: Array, data: Array, is_id: bool) -> tuple[Array, int]:
    found = np.zeros(len(ends) - 1, np.bool_)
    if is_id and not np.count_nonzero(data[ends[0] : ends[-1]] == 32):
        return found, 0
    for row in range(len(found)):
        start, end = int(ends[row]), int(ends[row + 1])
        at = start
        while at <= end - _SHORTEST_ISSUED and not found[row]:
            if _is_letter(data[at + _SHORTEST_ISSUED - 1]):
                # No number can lie across a letter, so most words are passed over unread.
                at += _SHORTEST_ISSUED
                continue
            if 48 <= data[at] <= 57 and (at == start or not 48 <= data[at - 1] <= 57) and _issued_at(data, at, end):
                found[row] = not is_id or (data[start:end] == 32).any()
            at += 1
    return found, int(np.count_nonzero(found))
