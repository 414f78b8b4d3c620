"""Takes card numbers out of the state that an earlier version left in Redis, and keeps each card's windows."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import chain, islice, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.events import Events
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.columns import Array

# Grows whenever more is taken out, so that stored state is looked over once more.
_VERSION = b"2"
# At up to three arguments a card, a command stays below the 3,999 that ElastiCache Serverless takes.
_PAGE = 1_000
# Decisions wait for the migration, so the features topic is read backwards for no longer than this.
_READING_SECONDS, _OFFSETS_AT_ONCE = 30, 2_000
_HEAD_BYTES = 8 * layout.STORED_FIELDS
# A stored event in 32-bit words.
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
        for at = {_HEAD_BYTES + 1}, #state, {layout.EVENT_BYTES} do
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
# A card whose spellings lived on two partitions is split from now on.
_RENAME_HOMES = """
for i = 1, #ARGV, 2 do
    local home, other = unpack(redis.call('HMGET', KEYS[1], ARGV[i], ARGV[i + 1]))
    if redis.call('SREM', KEYS[2], ARGV[i]) == 1 or (home and other and home ~= other) then
        redis.call('SADD', KEYS[2], ARGV[i + 1])
    end
    if home then
        redis.call('HSETNX', KEYS[1], ARGV[i + 1], home)
        redis.call('HDEL', KEYS[1], ARGV[i])
    end
end
"""
# Another worker may have finished the same migration, and moved on.
_REPLACE_UNCHANGED = """
for i = 1, #ARGV, 3 do
    if redis.call('HGET', KEYS[1], ARGV[i]) == ARGV[i + 1] then redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2]) end
end
"""


def migrated_key(namespace: str) -> str:
    return f"{namespace}:tokenised"


def migrate_redis(kafka: Kafka) -> None:
    """Each step is atomic and can be repeated, so workers may start together, or crash."""
    tokens, namespace = checked_tokens(kafka), kafka.settings.bus.namespace
    redis: Any
    with closing(connect_redis(kafka.settings)) as redis:
        if redis.get(migrated_key(namespace)) == _VERSION:
            return
        slots = [f"{{{namespace}:{each}}}" for each in kafka.partitions(kafka.topics.transactions)]
        limit, homes, view = kafka.settings.features.max_card_events, f"{{{namespace}:homes}}", f"{namespace}:card:"
        for slot in slots:
            for pairs in _renamed(tokens, (card for card, _ in redis.hscan_iter(f"{slot}:cards", count=_PAGE))):
                redis.eval(_RENAME_STATES, 2, f"{slot}:cards", f"{slot}:marker", limit, *chain(*pairs))
        housed = (card for card, _ in redis.hscan_iter(homes, count=_PAGE))
        for pairs in _renamed(tokens, chain(housed, redis.sscan_iter(f"{homes}:split"))):
            redis.eval(_RENAME_HOMES, 2, homes, f"{homes}:split", *chain(*pairs))
        for pairs in _renamed(tokens, (key[len(view) :] for key in redis.scan_iter(f"{view}*", _PAGE))):
            for number, token in pairs:
                if figures := redis.get(view + number):
                    redis.set(view + token, figures, nx=True)
                redis.unlink(view + number)
        states = [key for slot in slots if redis.exists(key := f"{slot}:cards")]
        if states and (changed := list(_changed_events(kafka, tokens))):
            fingerprints = _Fingerprints(*np.concatenate(changed, axis=1))
            for key in states:
                cards = redis.hscan_iter(key, count=_PAGE)
                while page := dict(islice(cards, _PAGE // 10)):
                    redis.eval(_REPLACE_UNCHANGED, 1, key, *chain(*fingerprints.renewed(page)))
        redis.set(migrated_key(namespace), _VERSION)


def _renamed(tokens: CardTokens, cards: Iterator[bytes]) -> Iterator[list[tuple[str, str]]]:
    while page := [card.decode() for card in islice(cards, _PAGE)]:
        new = tokens.cards(pa.array(page)).to_pylist()
        if pairs := [pair for pair in zip(page, new, strict=True) if pair[0] != pair[1]]:
            yield pairs


def _changed_events(kafka: Kafka, tokens: CardTokens) -> Iterator[Array]:
    """The latest payments that would now be stored otherwise: their events as they are, and as they would be."""
    topic, deadline = kafka.topics.features, time.monotonic() + _READING_SECONDS
    firsts, ends = kafka.offsets(topic, end=False), kafka.offsets(topic)
    while unread := {partition: end for partition, end in ends.items() if end > firsts[partition]}:
        for partition, end in unread.items():
            ends[partition] = max(firsts[partition], end - _OFFSETS_AT_ONCE)
            with closing(kafka.read_all(topic, {partition: ends[partition]})) as messages:
                for message in takewhile(lambda each: (each.offset() or 0) < end, messages):  # noqa: B023
                    if time.monotonic() > deadline:
                        return
                    with suppress(InvalidBatch):
                        if (safe := tokens.rows(batch := read_batch(message.value()))) is not batch:
                            both = np.stack([_as_stored(batch), _as_stored(safe)])
                            yield both[:, (both[0] != both[1]).any(axis=1)]


def _as_stored(batch: pa.RecordBatch) -> Array:
    events = Events.of(batch)
    return np.hstack([np.ascontiguousarray(events.wide.T).view(np.int32), events.narrow.T])


class _Fingerprints:
    """State knows an id, a merchant or a device by a fingerprint of its text, which changes when a number leaves it.

    With the old ones, a repeat would be decided again, and a card's usual merchant would look new.
    """

    def __init__(self, before: Array, after: Array) -> None:
        identity = [_ID, _ID + 1, _NARROW + layout.CONTENT]
        texts = [[_NARROW + field] for field in range(layout.MERCHANT, layout.LAT)]
        self._changes = []
        for words in (identity, *texts):
            changing = (before[:, words] != after[:, words]).any(axis=1)
            old, firsts = np.unique(_joined(before[changing][:, words]), return_index=True)
            if len(old):
                self._changes.append((words, old, after[changing][firsts][:, words]))

    def renewed(self, states: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Each card that changes, with its state before and after."""
        stored = bytearray().join(state[_HEAD_BYTES:] for state in states.values())
        events, at = np.frombuffer(stored, np.int32).reshape(-1, _EVENT_WORDS), 0
        for words, old, new in self._changes:
            places = old.searchsorted(found := _joined(events[:, words])).clip(max=len(old) - 1)
            rows = np.flatnonzero(old[places] == found)
            events[rows[:, None], words] = new[places[rows]]
        for card, state in states.items():
            if (renewed := state[:_HEAD_BYTES] + stored[at : (at := at + len(state) - _HEAD_BYTES)]) != state:
                yield card, state, renewed


def _joined(words: Array) -> Array:
    """One value for each row, to sort and search by."""
    return np.ascontiguousarray(words).view(f"S{4 * words.shape[1]}")[:, 0]
