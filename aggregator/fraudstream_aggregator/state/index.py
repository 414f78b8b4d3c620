"""Numbers cards by their ids, a column at a time. A dict would need a Python string for every row."""

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT, fingerprints, text_buffers
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

NO_CARD = -1

# An entry of the table is the top half of an id's fingerprint over the card's number plus one, or else 0.
_NUMBER = 2**32 - 1
# A card's entries in the table, which is a quarter to a half full, and the end of its id.
_CARD_BYTES = 32


class CardIndex:
    """Cards are numbered from 0, in the order in which they are first seen."""

    def __init__(self) -> None:
        self._count, self._table = 0, np.zeros(1, np.int64)
        self._ends, self._text = np.zeros(1, np.int64), np.empty(0, np.uint8)

    def __len__(self) -> int:
        return self._count

    @property
    def bytes_used(self) -> int:
        return self._count * _CARD_BYTES + int(self._ends[self._count])

    def numbers(self, card_ids: pa.Array) -> Array:
        ends, text = text_buffers(card_ids)
        self._reserve(self._count + len(card_ids), int(self._ends[self._count] + ends[-1] - ends[0]))
        known = self._table, self._ends, self._text, self._count
        numbers, self._count = _number(*known, fingerprints(card_ids), ends, text)
        return numbers

    def ids(self, numbers: Array) -> pa.Array:
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._text)]
        return pa.Array.from_buffers(pa.large_string(), self._count, buffers).take(numbers).cast(pa.string())

    def _reserve(self, cards: int, text_bytes: int) -> None:
        if cards >= len(self._ends):
            self._ends = np.pad(self._ends, (0, cards))
        if text_bytes > len(self._text):
            self._text = np.pad(self._text, (0, text_bytes))
        if 2 * cards > len(self._table):
            self._table = _spread(self._table, 1 << (2 * cards).bit_length())


@kernel
def _number(
    table: Array, ends: Array, text: Array, count: int, prints: Array, new_ends: Array, new_text: Array
) -> tuple[Array, int]:
    numbers, mask = np.full(len(prints), NO_CARD), len(table) - 1
    for row, fingerprint in enumerate(prints):
        if fingerprint == ABSENT:
            continue
        start, length, place = new_ends[row], new_ends[row + 1] - new_ends[row], (fingerprint >> 32) & mask
        entry = table[place]
        while entry != 0:
            if (entry ^ fingerprint) >> 32 == 0 and _same(ends, text, (entry & _NUMBER) - 1, new_text, start, length):
                break
            place = (place + 1) & mask
            entry = table[place]
        if entry == 0:
            for at in range(length):
                text[ends[count] + at] = new_text[start + at]
            ends[count + 1] = ends[count] + length
            count += 1
            entry = table[place] = (fingerprint & ~_NUMBER) | count
        numbers[row] = (entry & _NUMBER) - 1
    return numbers, count


@inlined
def _same(ends: Array, text: Array, number: int, new_text: Array, start: int, length: int) -> bool:
    at = 0
    if ends[number + 1] - ends[number] != length:
        return False
    while at < length and text[ends[number] + at] == new_text[start + at]:
        at += 1
    return at == length


@kernel
def _spread(table: Array, size: int) -> Array:
    larger = np.zeros(size, np.int64)
    for entry in table:
        if entry != 0:
            place = (entry >> 32) & (size - 1)
            while larger[place] != 0:
                place = (place + 1) & (size - 1)
            larger[place] = entry
    return larger
