"""Cards' stored states as one table with a row for each event, in which two states of a card can be merged."""

from collections.abc import Sequence

import numpy as np

from fraudstream_aggregator.features.windows import Plan
from fraudstream_aggregator.state import layout
from fraudstream_schemas.columns import Array

# A row is a number that stands for the card, then the card's stored fields, then the event.
KEY, _FIELDS, _EVENT = 0, 1, 1 + layout.STORED_FIELDS
WIDTH = _EVENT + layout.EVENT_WORDS
_SEEN_AT, _COMPLETE_FROM = _FIELDS + layout.SEEN_AT, _FIELDS + layout.COMPLETE_FROM
_TIME, _ID = _EVENT + layout.TIME, _EVENT + layout.ID


def of_states(keys: Array, states: Sequence[bytes | None]) -> Array:
    stored = list(filter(None, states))
    counts = (np.fromiter(map(len, stored), np.int64) - 8 * layout.STORED_FIELDS) // layout.EVENT_BYTES
    return of_words(keys[np.fromiter(map(bool, states), bool)], np.frombuffer(b"".join(stored), np.int64), counts)


def of_words(keys: Array, words: Array, counts: Array) -> Array:
    """From what `layout.pack` writes, for cards with so many events."""
    lengths = layout.STORED_FIELDS + counts * layout.EVENT_WORDS
    fields = (lengths.cumsum() - lengths)[:, None] + np.arange(layout.STORED_FIELDS)
    events = np.delete(words, fields.ravel()).reshape(-1, layout.EVENT_WORDS)
    return np.column_stack([keys.repeat(counts), words[fields].repeat(counts, axis=0), events])


def to_words(table: Array, offsets: Array) -> tuple[Array, Array]:
    """The words and counts that `layout.unpack` takes, with these as the cards' offsets. The table is sorted by key."""
    _, firsts, counts = np.unique(table[:, KEY], return_index=True, return_counts=True)
    fields = table[firsts, _FIELDS:_EVENT]
    fields[:, layout.OFFSET] = offsets
    places = (firsts * layout.EVENT_WORDS).repeat(layout.STORED_FIELDS)
    return np.insert(table[:, _EVENT:].ravel(), places, fields.ravel()), counts


def merged(own: Array, others: Array, plan: Plan) -> tuple[Array, Array]:
    """Each card's events once, in time order and within the plan's limits, and which of them `own` lacked."""
    table = np.concatenate([own, others])
    _, cards = np.unique(table[:, KEY], return_inverse=True)
    by_id = np.lexsort((table[:, _ID], cards))
    repeated = np.zeros(len(table), bool)
    repeated[by_id[1:]] = (np.diff(cards[by_id]) == 0) & (np.diff(table[by_id, _ID]) == 0)
    # Of two events at one time, the one from elsewhere came first.
    order = np.lexsort((np.arange(len(table)) < len(own), table[:, _TIME], cards))
    order = order[~repeated[order]]

    lasts = np.cumsum(np.bincount(cards[order]))[cards[order]] - 1
    times = table[order, _TIME]
    dropped = (lasts - np.arange(len(order)) >= plan.max_events) | (times <= times[lasts] - plan.retention_ms)
    table[order[dropped], _COMPLETE_FROM] = np.maximum(table[order[dropped], _COMPLETE_FROM], times[dropped])
    for field in (_SEEN_AT, _COMPLETE_FROM):
        latest = np.full(len(table), layout.NEVER)
        np.maximum.at(latest, cards, table[:, field])
        table[:, field] = latest[cards]
    return table[order[~dropped]], order[~dropped] >= len(own)
