"""Maps card ids to slots, a column at a time. A dict would need a Python string for every row."""

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT, fingerprints, text_buffers
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

NO_CARD = -1

# A table entry has the top 32 bits of an id's fingerprint, then the card's slot plus one. An empty entry is 0.
_SLOT_MASK = 2**32 - 1
# What a card costs besides its id: its share of the table, which is a quarter to a half full, and one of `_ends`.
_CARD_BYTES = 32


class CardIndex:
    """Gives cards slots from 0, in the order in which they are first seen."""

    def __init__(self) -> None:
        self._count, self._table = 0, np.zeros(1, np.int64)
        self._ends, self._text = np.zeros(1, np.int64), np.empty(0, np.uint8)

    def __len__(self) -> int:
        return self._count

    @property
    def bytes_used(self) -> int:
        return self._count * _CARD_BYTES + int(self._ends[self._count])

    def slots(self, card_ids: pa.Array) -> Array:
        """Returns each card's slot, adding the new cards. A missing id gets `NO_CARD`."""
        ends, text = text_buffers(card_ids)
        self._reserve(self._count + len(card_ids), int(self._ends[self._count] + ends[-1] - ends[0]))
        known = self._table, self._ends, self._text, self._count
        slots, self._count = _find_or_add(*known, fingerprints(card_ids), ends, text)
        return slots

    def ids(self, slots: Array) -> pa.Array:
        buffers = [None, pa.py_buffer(self._ends), pa.py_buffer(self._text)]
        return pa.Array.from_buffers(pa.large_string(), self._count, buffers).take(slots).cast(pa.string())

    def _reserve(self, cards: int, text_bytes: int) -> None:
        if cards >= len(self._ends):
            self._ends = np.pad(self._ends, (0, cards))
        if text_bytes > len(self._text):
            self._text = np.pad(self._text, (0, text_bytes))
        if 2 * cards > len(self._table):
            self._table = _rehash(self._table, 1 << (2 * cards).bit_length())


@kernel
def _find_or_add(
    table: Array, ends: Array, text: Array, count: int, hashes: Array, new_ends: Array, new_text: Array
) -> tuple[Array, int]:
    slots, mask = np.full(len(hashes), NO_CARD), len(table) - 1
    for row, fingerprint in enumerate(hashes):
        if fingerprint == ABSENT:
            continue
        start, length, bucket = new_ends[row], new_ends[row + 1] - new_ends[row], (fingerprint >> 32) & mask
        entry = table[bucket]
        while entry != 0:
            if (entry ^ fingerprint) >> 32 == 0 and _same_id(
                ends, text, (entry & _SLOT_MASK) - 1, new_text, start, length
            ):
                break
            bucket = (bucket + 1) & mask
            entry = table[bucket]
        if entry == 0:
            for at in range(length):
                text[ends[count] + at] = new_text[start + at]
            ends[count + 1] = ends[count] + length
            count += 1
            entry = table[bucket] = (fingerprint & ~_SLOT_MASK) | count
        slots[row] = (entry & _SLOT_MASK) - 1
    return slots, count


@inlined
def _same_id(ends: Array, text: Array, slot: int, new_text: Array, start: int, length: int) -> bool:
    at = 0
    if ends[slot + 1] - ends[slot] != length:
        return False
    while at < length and text[ends[slot] + at] == new_text[start + at]:
        at += 1
    return at == length


@kernel
def _rehash(table: Array, size: int) -> Array:
    larger = np.zeros(size, np.int64)
    for entry in table:
        if entry != 0:
            bucket = (entry >> 32) & (size - 1)
            while larger[bucket] != 0:
                bucket = (bucket + 1) & (size - 1)
            larger[bucket] = entry
    return larger
