"""Defines how cards' events are laid out in memory, and in the bytes that Redis stores.

In memory, an event is one column of each of two arrays: `wide` (int64) and `narrow` (int32). Each card has a row of
`cards`, called its slot, and one segment of those columns in time order, so that a measure is a vectorised scan.
A card's stored state is a header with the first fields of its row, followed by its events.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

# Rows of `wide`: event time, the amount in thousandths, and the fingerprint of the transaction id.
TIME, AMOUNT, ID = range(3)
WIDE_FIELDS = 3
AMOUNT_SCALE = 1_000

# Rows of `narrow`: fingerprints of the whole record and of five fields, then coordinates in 10^-7 degrees.
CONTENT, MERCHANT, CATEGORY, CHANNEL, COUNTRY, DEVICE, LAT, LON = range(8)
NARROW_FIELDS = 8
DEGREE_SCALE = 10_000_000
NO_COORDINATE = -(2**31)

# Columns of `cards`. Stored: when the card was last active, the offset of its last record, and the time after which
# none of its events is missing. Not stored: its segment holds events from START to END, and has space up to LIMIT.
SEEN_AT, OFFSET, COMPLETE_FROM, START, END, LIMIT = range(6)
CARD_FIELDS = 6
STORED_FIELDS = 3
NEVER = -(2**62)

EVENT_WORDS = WIDE_FIELDS + NARROW_FIELDS // 2
HEADER_BYTES, EVENT_BYTES = 8 * STORED_FIELDS, 8 * EVENT_WORDS
_STORED_EVENT = np.dtype([("wide", np.int64, WIDE_FIELDS), ("narrow", np.int32, NARROW_FIELDS)])


def decode_events(states: Iterable[bytes | None]) -> Array:
    """Returns the events of stored states, one after another, as records with the fields `wide` and `narrow`."""
    return np.frombuffer(bytearray().join(state[HEADER_BYTES:] for state in states if state), _STORED_EVENT)


def decode_words(states: Sequence[bytes | None]) -> tuple[Array, Array, Array]:
    """Returns the indices of the states that exist, their bytes as 64-bit words, and the number of events in each."""
    stored = list(filter(None, states))
    counts = (np.fromiter(map(len, stored), np.int64) - HEADER_BYTES) // EVENT_BYTES
    return np.flatnonzero(np.fromiter(map(bool, states), bool)), np.frombuffer(b"".join(stored), np.int64), counts


def capacity(count: Any) -> Any:
    """Returns the length of a segment for so many events, with space to grow. `count` may be an array."""
    return count + count // 4 + 3


inlined_capacity = inlined(capacity)


@inlined
def copy_events(
    wide: Array, narrow: Array, start: int, count: int, to_wide: Array, to_narrow: Array, to_start: int
) -> None:
    """Copies `count` events, the last one first, so that a segment can shift right over itself."""
    for field in range(WIDE_FIELDS):
        for back in range(count - 1, -1, -1):
            to_wide[field, to_start + back] = wide[field, start + back]
    for field in range(NARROW_FIELDS):
        for back in range(count - 1, -1, -1):
            to_narrow[field, to_start + back] = narrow[field, start + back]


@kernel
def move_segments(events: Array, starts: Array, counts: Array, to_events: Array, to_starts: Array) -> None:
    """Copies each card's segment of `wide` or `narrow` to its new start in another array."""
    for field in range(len(events)):
        for slot, count in enumerate(counts):
            for event in range(count):
                to_events[field, to_starts[slot] + event] = events[field, starts[slot] + event]


@kernel
def pack(cards: Array, slots: Array, wide: Array, narrow: Array, words: Array) -> None:
    """Writes each card's stored state into `words`, one card after another."""
    halves = words.view(np.int32)
    position = 0
    for slot in slots:
        for field in range(STORED_FIELDS):
            words[position + field] = cards[slot, field]
        position += STORED_FIELDS
        for event in range(cards[slot, START], cards[slot, END]):
            for field in range(WIDE_FIELDS):
                words[position + field] = wide[field, event]
            for field in range(NARROW_FIELDS):
                halves[2 * (position + WIDE_FIELDS) + field] = narrow[field, event]
            position += EVENT_WORDS


@kernel
def unpack(words: Array, counts: Array, slots: Array, cards: Array, wide: Array, narrow: Array, used: int) -> int:
    """Loads what `pack` wrote into new segments after the `used` columns, and returns how many are used now."""
    halves = words.view(np.int32)
    position = 0
    for index, slot in enumerate(slots):
        for field in range(STORED_FIELDS):
            cards[slot, field] = words[position + field]
        position += STORED_FIELDS
        cards[slot, START], cards[slot, END] = used, used + counts[index]
        for event in range(used, used + counts[index]):
            for field in range(WIDE_FIELDS):
                wide[field, event] = words[position + field]
            for field in range(NARROW_FIELDS):
                narrow[field, event] = halves[2 * (position + WIDE_FIELDS) + field]
            position += EVENT_WORDS
        used += inlined_capacity(counts[index])
        cards[slot, LIMIT] = used
    return used
