"""Encodes transactions as events, and defines how those are laid out in memory and in the bytes that Redis stores.

In memory, an event is one column of each of two arrays: `wide` (int64) and `narrow` (int32). Each card has a row of
`cards`, called its slot, and one segment of those columns in time order, so that a measure is a vectorised scan.
A card's stored state is a header with the first fields of its row, followed by its events.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT, field_fingerprints, fingerprints, mix, read_only
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import (
    PREAUTHORISATION,
    REFUND,
    Array,
    attribute_entries,
    is_declined,
    kind_codes,
    times_ms,
    to_numpy,
)

# Rows of `wide`: event time, the amount in thousandths, and the fingerprint of the transaction id.
TIME, AMOUNT, ID = range(3)
WIDE_FIELDS = 3
AMOUNT_SCALE = 1_000

# Rows of `narrow`: fingerprints of the whole record and of five fields, then coordinates in 10^-7 degrees.
CONTENT, MERCHANT, CATEGORY, CHANNEL, COUNTRY, DEVICE, LAT, LON = range(8)
NARROW_FIELDS = 8
DEGREE_SCALE = 10_000_000
NO_COORDINATE = -(2**31)

# An event with a negative amount is not spending, and has no texts or coordinates. Down to CANCELLED it is a refund.
# CANCELLED is a payment that was reversed or replaced, and DECLINED_ATTEMPT one that the issuer declined.
CANCELLED, DECLINED_ATTEMPT = -(1 << 52), -(2 << 52)
# The others are links, which name a payment by the high half of its id, in TARGET. A pre-authorisation comes with a
# REPLACEABLE link, and a purchase that names another payment with a REPLACING one. A reversal is only a link: PENDING
# less its amount, until it has been APPLIED. So an event's amount can only fall, and of two copies the lower is newer.
REPLACEABLE, REPLACING, PENDING, APPLIED = (-(tag << 52) for tag in range(3, 7))
TARGET = LON

# Columns of `cards`. Stored: when the card was last active, the offset of its last record, and the time after which
# none of its events is missing. Not stored: its segment holds events from START to END, and has space up to LIMIT;
# LINKED is 0 unless it may hold a link.
SEEN_AT, OFFSET, COMPLETE_FROM, START, END, LIMIT, LINKED = range(7)
CARD_FIELDS = 7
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
        cards[slot, START], cards[slot, END], cards[slot, LINKED] = used, used + counts[index], 0
        for event in range(used, used + counts[index]):
            for field in range(WIDE_FIELDS):
                wide[field, event] = words[position + field]
            cards[slot, LINKED] |= words[position + AMOUNT] <= REPLACEABLE
            for field in range(NARROW_FIELDS):
                narrow[field, event] = halves[2 * (position + WIDE_FIELDS) + field]
            position += EVENT_WORDS
        used += inlined_capacity(counts[index])
        cards[slot, LIMIT] = used
    return used


# A record's role in the windows is its kind, or this for a payment that the issuer declined.
DECLINED = REFUND + 1
# More than any payment. A reversal of no amount reverses this much.
WHOLE_AMOUNT = 2**50


def roles(batch: pa.RecordBatch, amounts: Array) -> tuple[Array, Array]:
    """Returns each record's role, and its amount in thousandths made negative for a refund or a reversal."""
    if batch["kind"].null_count == batch["outcome"].null_count == len(batch):
        return (amounts < 0) * np.int8(REFUND), amounts
    kinds = kind_codes(batch)
    kinds = np.where((kinds == PREAUTHORISATION) & (amounts < 0), REFUND, kinds)
    is_payment = kinds <= PREAUTHORISATION
    # A declined reversal cancels nothing, so like a refund it changes no window.
    codes = np.where(is_declined(batch), np.where(is_payment, DECLINED, REFUND), kinds).astype(np.int8)
    return codes, np.where(is_payment, amounts, -np.abs(amounts))


def thousandths(batch: pa.RecordBatch) -> Array:
    return np.rint(to_numpy(batch["amount"]) * AMOUNT_SCALE)


# The first five are in the order of their rows in `narrow`. The currency only goes into the record's fingerprint.
_TEXT_FIELDS = ("merchant_id", "category", "channel", "country", "device_id", "currency")


class Events(NamedTuple):
    """A batch's `wide` and `narrow` arrays, its roles, and the fingerprints of its original ids and its merchants."""

    wide: Array
    narrow: Array
    roles: Array
    named_ids: Array
    merchants: Array

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Events":
        wide = np.empty((WIDE_FIELDS, len(batch)), np.int64)
        wide[TIME] = times_ms(batch)
        wide[AMOUNT] = thousandths(batch)
        wide[ID] = fingerprints(batch["transaction_id"])
        texts = np.stack([field_fingerprints(batch, name) for name in _TEXT_FIELDS])
        coordinates = np.stack([to_numpy(batch["lat"]), to_numpy(batch["lon"])])
        codes, amounts = roles(batch, wide[AMOUNT])
        # The role is part of a record's content. A plain purchase or refund keeps the fingerprint that is stored.
        stated_roles = codes - (wide[AMOUNT] < 0) * REFUND
        narrow = _narrow(wide, texts, coordinates, _attribute_fingerprints(batch) + stated_roles)
        wide[AMOUNT] = amounts
        return cls(wide, narrow, codes, fingerprints(batch["original_id"]), texts[0])


def _attribute_fingerprints(batch: pa.RecordBatch) -> Array:
    if batch["attributes"].null_count == len(batch):
        return np.zeros(len(batch), np.int64)
    rows, names, values = attribute_entries(batch["attributes"])
    return _sum_entries(rows, fingerprints(names), read_only(values), len(batch))


@kernel
def _sum_entries(rows: Array, names: Array, values: Array, length: int) -> Array:
    """Returns each row's sum of its attributes' hashes, in which their order does not matter."""
    sums, bits = np.zeros(length, np.int64), values.view(np.int64)
    for entry, row in enumerate(rows):
        if not np.isnan(values[entry]):
            sums[row] += mix(names[entry] ^ bits[entry])
    return sums


@kernel
def _narrow(wide: Array, texts: Array, coordinates: Array, attributes: Array) -> Array:
    narrow = np.empty((NARROW_FIELDS, wide.shape[1]), np.int32)
    for row in range(wide.shape[1]):
        located = not (np.isnan(coordinates[0, row]) or np.isnan(coordinates[1, row]))
        for axis in range(2):
            degrees = round(coordinates[axis, row] * DEGREE_SCALE) if located else NO_COORDINATE
            narrow[LAT + axis, row] = degrees
        for field in range(MERCHANT, LAT):
            text = texts[field - MERCHANT, row]
            narrow[field, row] = ABSENT if text == ABSENT else (text >> 32) or 1

        content = mix(attributes[row] + wide[TIME, row])
        content = mix(content + wide[AMOUNT, row])
        content = mix(content + (narrow[LAT, row] << 32) + narrow[LON, row])
        for text in texts[:, row]:
            content = mix(content + text)
        narrow[CONTENT, row] = content >> 32
    return narrow
