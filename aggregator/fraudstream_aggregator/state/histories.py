"""Merges the histories that a card has on several partitions, as an event table: an array with a row for each event."""

from collections.abc import Sequence

import numpy as np

from fraudstream_aggregator.features.windows import Plan
from fraudstream_aggregator.state import layout
from fraudstream_schemas.columns import Array

# A row is a key that stands for the card, then the card's stored header, then the event.
KEY, _FIELDS, _EVENT = 0, 1, 1 + layout.STORED_FIELDS
WIDTH = _EVENT + layout.EVENT_WORDS
_SEEN_AT, _COMPLETE_FROM = _FIELDS + layout.SEEN_AT, _FIELDS + layout.COMPLETE_FROM
_TIME, _AMOUNT, _ID = _EVENT + layout.TIME, _EVENT + layout.AMOUNT, _EVENT + layout.ID


def of_states(keys: Array, states: Sequence[bytes | None]) -> Array:
    """Returns the event table of stored states, each under its key."""
    found, words, counts = layout.decode_words(states)
    return of_words(keys[found], words, counts)


def of_words(keys: Array, words: Array, counts: Array) -> Array:
    """Returns the event table of what `layout.pack` wrote, for cards with `counts` events each."""
    lengths = layout.STORED_FIELDS + counts * layout.EVENT_WORDS
    fields = (lengths.cumsum() - lengths)[:, None] + np.arange(layout.STORED_FIELDS)
    events = np.delete(words, fields.ravel()).reshape(-1, layout.EVENT_WORDS)
    return np.column_stack([keys.repeat(counts), words[fields].repeat(counts, axis=0), events])


def to_words(table: Array, offsets: Array) -> tuple[Array, Array]:
    """Returns the words and counts that `layout.unpack` takes, with these offsets. The table must be sorted by key."""
    _, firsts, counts = np.unique(table[:, KEY], return_index=True, return_counts=True)
    fields = table[firsts, _FIELDS:_EVENT]
    fields[:, layout.OFFSET] = offsets
    positions = (firsts * layout.EVENT_WORDS).repeat(layout.STORED_FIELDS)
    return np.insert(table[:, _EVENT:].ravel(), positions, fields.ravel()), counts


def merged(own: Array, others: Array, plan: Plan) -> tuple[Array, Array]:
    """Returns each card's distinct events in time order, within the plan's limits, and which of them `own` lacked."""
    table = np.concatenate([own, others])
    _, cards = np.unique(table[:, KEY], return_inverse=True)
    # Of two copies of an event, the one with the lower amount has seen more reversals.
    by_id = np.lexsort((table[:, _AMOUNT], table[:, _ID], cards))
    repeated = np.zeros(len(table), bool)
    repeated[by_id[1:]] = (np.diff(cards[by_id]) == 0) & (np.diff(table[by_id, _ID]) == 0)
    # Of two events at one time, the one from another partition came first.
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
