"""Finds card numbers in columns of text: 12 to 19 digits with a valid check digit, however they are grouped."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array
from fraudstream_schemas.hashing import read_only
from fraudstream_schemas.kernels import kernel, step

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


def compile_searches() -> None:
    """So that no transaction waits for it."""
    CardNumbers.of(texts := pa.array(["0"])).repeated_in(texts)


def _bytes_of(texts: pa.Array) -> tuple[Array, Array]:
    _, offsets, data = (texts.fill_null("") if texts.null_count else texts).buffers()
    start = 0 if texts.null_count else texts.offset
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * start) if len(texts) else np.zeros(1, np.int32)
    return read_only(ends), read_only(np.frombuffer(data or b"", np.uint8))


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
    # Luhn's sum if the latest digit is the last, and if one more follows.
    value, length, total, pending = np.uint64(0), 0, 0, 0
    while at < end and length <= LONGEST:
        digit: int = data[at] - 48
        size = 1 if 0 <= digit <= 9 else _gap(data, at)
        if not size:
            return value, 0
        if 0 <= digit <= 9:
            total, pending = pending + digit, total + 2 * digit - 9 * (digit > 4)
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
            elif 97 <= (byte | 32) <= 122:
                window, digits = np.uint64(0), 0
    return found
