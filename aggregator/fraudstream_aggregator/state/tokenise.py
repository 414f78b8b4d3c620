"""Replaces the card numbers in the state that Redis holds with tokens, and keeps each card's windows."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.redis_store import Keys
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import Array

# Raised whenever more kinds of number are replaced, so that stored state is scanned once more.
_VERSION = b"2"
# At up to three arguments a card, a command stays below the 3,999 that ElastiCache Serverless takes.
_PAGE = 1_000
# An event in 32-bit words: its length, where its id is, and where the fields of `narrow` begin.
_EVENT_WORDS, _ID, _NARROW = layout.EVENT_BYTES // 4, 2 * layout.ID, 2 * layout.WIDE_FIELDS

# Several spellings of one card become one history, in order of time and no longer than ARGV[1] events.
_RENAME_STATES = f"""
local function word(bytes, index) return (struct.unpack('<i8', bytes, 8 * index + 1)) end
local function merged(one, other)
    local head, events = {{}}, {{}}
    for index = 0, {layout.STORED_FIELDS - 1} do
        head[index + 1] = (word(one, index) > word(other, index) and one or other):sub(8 * index + 1, 8 * index + 8)
    end
    for _, state in ipairs({{one, other}}) do
        for at = {layout.HEADER_BYTES + 1}, #state, {layout.EVENT_BYTES} do
            events[#events + 1] = state:sub(at, at + {layout.EVENT_BYTES - 1})
        end
    end
    table.sort(events, function(a, b) return word(a, {layout.TIME}) < word(b, {layout.TIME}) end)
    local dropped, complete = math.max(0, #events - ARGV[1]), {layout.COMPLETE_FROM + 1}
    if dropped > 0 and word(events[dropped], 0) > word(head[complete], 0) then
        head[complete] = events[dropped]:sub(1, 8)
    end
    return table.concat(head) .. table.concat(events, '', dropped + 1)
end
for i = 2, #ARGV, 2 do
    local state, other = unpack(redis.call('HMGET', KEYS[1], ARGV[i], ARGV[i + 1]))
    if state then
        redis.call('HSET', KEYS[1], ARGV[i + 1], other and merged(state, other) or state)
        redis.call('HDEL', KEYS[1], ARGV[i])
        if other then redis.call('HINCRBY', KEYS[2], 'cards', -1) end
    end
end
"""
# A card whose spellings were on two partitions is split from now on.
_RENAME_IN_PARTITION_MAP = """
for i = 1, #ARGV, 2 do
    local entry, other = unpack(redis.call('HMGET', KEYS[1], ARGV[i], ARGV[i + 1]))
    if redis.call('SREM', KEYS[2], ARGV[i]) == 1 or (entry and other and entry ~= other) then
        redis.call('SADD', KEYS[2], ARGV[i + 1])
    end
    if entry then
        redis.call('HSETNX', KEYS[1], ARGV[i + 1], entry)
        redis.call('HDEL', KEYS[1], ARGV[i])
    end
end
"""
# A state that has changed since it was read is left alone: another worker has finished the migration and moved on.
_REPLACE_UNCHANGED = """
for i = 1, #ARGV, 3 do
    if redis.call('HGET', KEYS[1], ARGV[i]) == ARGV[i + 1] then redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2]) end
end
"""


def tokenise_state(
    redis: Any,
    namespace: str,
    partitions: list[int],
    max_events: int,
    tokens: CardTokens,
    recent: Iterable[pa.RecordBatch],
) -> None:
    """Renames the cards and updates the fingerprints of the `recent` transactions, unless that has been done.

    Each step is atomic and can be repeated, so workers may start together, or crash.
    """
    keys = Keys(namespace)
    if redis.get(keys.tokenised) == _VERSION:
        return
    for partition in partitions:
        for pairs in _with_tokens(tokens, _fields(redis, keys.cards(partition))):
            redis.eval(_RENAME_STATES, 2, keys.cards(partition), keys.marker(partition), max_events, *chain(*pairs))
    for pairs in _with_tokens(tokens, chain(_fields(redis, keys.partition_map), redis.sscan_iter(keys.split_cards))):
        redis.eval(_RENAME_IN_PARTITION_MAP, 2, keys.partition_map, keys.split_cards, *chain(*pairs))
    prefix = keys.figures_prefix
    for pairs in _with_tokens(tokens, (key[len(prefix) :] for key in redis.scan_iter(f"{prefix}*", _PAGE))):
        for number, token in pairs:
            if figures := redis.get(prefix + number):
                redis.set(prefix + token, figures, nx=True)
            redis.unlink(prefix + number)
    hashes = [key for key in map(keys.cards, partitions) if redis.exists(key)]
    if hashes and (changed := list(_changed_events(tokens, recent))):
        changes = _FingerprintChanges(*np.concatenate(changed, axis=1))
        for key in hashes:
            cards = redis.hscan_iter(key, count=_PAGE)
            while page := dict(islice(cards, _PAGE // 10)):
                redis.eval(_REPLACE_UNCHANGED, 1, key, *chain(*changes.applied_to(page)))
    redis.set(keys.tokenised, _VERSION)


def _fields(redis: Any, key: str) -> Iterator[bytes]:
    return (field for field, _ in redis.hscan_iter(key, count=_PAGE))


def _with_tokens(tokens: CardTokens, cards: Iterator[bytes]) -> Iterator[list[tuple[str, str]]]:
    """Yields pages of the card ids that change, each with its token."""
    while page := [card.decode() for card in islice(cards, _PAGE)]:
        new = tokens.cards(pa.array(page)).to_pylist()
        if pairs := [pair for pair in zip(page, new, strict=True) if pair[0] != pair[1]]:
            yield pairs


def _changed_events(tokens: CardTokens, batches: Iterable[pa.RecordBatch]) -> Iterator[Array]:
    """Yields the events that tokenising changes, in 32-bit words: as they are stored, and as they should be."""
    for batch in batches:
        if (tokenised := tokens.tokenise(batch)) is not batch:
            both = np.stack([_as_stored(batch), _as_stored(tokenised)])
            yield both[:, (both[0] != both[1]).any(axis=1)]


def _as_stored(batch: pa.RecordBatch) -> Array:
    events = layout.Events.of(batch)
    return np.hstack([np.ascontiguousarray(events.wide.T).view(np.int32), events.narrow.T])


class _FingerprintChanges:
    """Maps the fingerprints of ids, merchants and devices that held a card number to those of the tokenised texts.

    With the old fingerprints, a repeat would be decided again, and a card's usual merchant would look new.
    """

    def __init__(self, before: Array, after: Array) -> None:
        identity = [_ID, _ID + 1, _NARROW + layout.CONTENT]
        texts = [[_NARROW + field] for field in range(layout.MERCHANT, layout.LAT)]
        self._changes = []
        for words in (identity, *texts):
            changing = (before[:, words] != after[:, words]).any(axis=1)
            old, firsts = np.unique(_row_keys(before[changing][:, words]), return_index=True)
            if len(old):
                self._changes.append((words, old, after[changing][firsts][:, words]))

    def applied_to(self, states: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Yields each card whose state changes, with that state before and after."""
        events, start = layout.decode_events(states.values()).view(np.int32).reshape(-1, _EVENT_WORDS), 0
        for words, old, new in self._changes:
            indices = old.searchsorted(found := _row_keys(events[:, words])).clip(max=len(old) - 1)
            rows = np.flatnonzero(old[indices] == found)
            events[rows[:, None], words] = new[indices[rows]]
        for card, state in states.items():
            end = start + (len(state) - layout.HEADER_BYTES) // layout.EVENT_BYTES
            if (updated := state[: layout.HEADER_BYTES] + events[start:end].tobytes()) != state:
                yield card, state, updated
            start = end


def _row_keys(words: Array) -> Array:
    """Returns one value for each row, to sort and search by."""
    return np.ascontiguousarray(words).view(f"S{4 * words.shape[1]}")[:, 0]
