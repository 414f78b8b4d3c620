"""How cards' events lie in memory, and in the bytes that Redis stores.

Events are columns of two arrays, `wide` (int64) and `narrow` (int32). Each card owns one stretch of
them, ordered by time, so that a measure is a scan which the compiler turns into vector instructions.
"""

from typing import Any

import numpy as np

from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

# Rows of `wide`. Amounts are in thousandths.
TIME, AMOUNT, ID = range(3)
WIDE_FIELDS = 3
AMOUNT_SCALE = 1_000

# Rows of `narrow`: fingerprints, then coordinates in ten-millionths of a degree.
CONTENT, MERCHANT, CATEGORY, CHANNEL, COUNTRY, DEVICE, LAT, LON = range(8)
NARROW_FIELDS = 8
DEGREE_SCALE = 10_000_000
NOWHERE = -(2**31)

# Columns of `cards`. The first three are stored, and the rest place the card's stretch.
SEEN_AT, OFFSET, COMPLETE_FROM, START, END, LIMIT = range(6)
CARD_FIELDS = 6
STORED_FIELDS = 3
NEVER = -(2**62)

EVENT_WORDS = WIDE_FIELDS + NARROW_FIELDS // 2
EVENT_BYTES = 8 * EVENT_WORDS


def room(count: Any) -> Any:
    """How long a stretch is made for so many events, or for an array of such counts."""
    return count + count // 4 + 3


room_for = inlined(room)


@inlined
def copy_events(wide: Array, narrow: Array, start: int, count: int, to_wide: Array, to_narrow: Array, to: int) -> None:
    """Copies from the last event back, so a stretch can shift right over itself."""
    for field in range(WIDE_FIELDS):
        for back in range(count - 1, -1, -1):
            to_wide[field, to + back] = wide[field, start + back]
    for field in range(NARROW_FIELDS):
        for back in range(count - 1, -1, -1):
            to_narrow[field, to + back] = narrow[field, start + back]


@kernel
def move_stretches(events: Array, starts: Array, counts: Array, to_events: Array, to_starts: Array) -> None:
    """For `wide` or `narrow`."""
    for field in range(len(events)):
        for slot, count in enumerate(counts):
            for event in range(count):
                to_events[field, to_starts[slot] + event] = events[field, starts[slot] + event]


@kernel
def pack(cards: Array, slots: Array, wide: Array, narrow: Array, words: Array) -> None:
    """Writes each card's stored fields and then its events, one card after another."""
    halves = words.view(np.int32)
    at = 0
    for slot in slots:
        for field in range(STORED_FIELDS):
            words[at + field] = cards[slot, field]
        at += STORED_FIELDS
        for event in range(cards[slot, START], cards[slot, END]):
            for field in range(WIDE_FIELDS):
                words[at + field] = wide[field, event]
            for field in range(NARROW_FIELDS):
                halves[2 * (at + WIDE_FIELDS) + field] = narrow[field, event]
            at += EVENT_WORDS


@kernel
def unpack(words: Array, counts: Array, slots: Array, cards: Array, wide: Array, narrow: Array, top: int) -> int:
    """The reverse of `pack`, into the free room from `top`. Returns the new top."""
    halves = words.view(np.int32)
    at = 0
    for index, slot in enumerate(slots):
        for field in range(STORED_FIELDS):
            cards[slot, field] = words[at + field]
        at += STORED_FIELDS
        cards[slot, START], cards[slot, END] = top, top + counts[index]
        for event in range(top, top + counts[index]):
            for field in range(WIDE_FIELDS):
                wide[field, event] = words[at + field]
            for field in range(NARROW_FIELDS):
                narrow[field, event] = halves[2 * (at + WIDE_FIELDS) + field]
            at += EVENT_WORDS
        top += room_for(counts[index])
        cards[slot, LIMIT] = top
    return top
