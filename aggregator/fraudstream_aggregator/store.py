"""Card state in Redis: the checkpoint of each partition, and the figures that any client can read.

A partition's cards are one hash, and its marker is another in the same cluster slot. The marker names
its owner and counts its writes and its cards. Every read and write checks all three, so a worker
notices a Redis that was emptied or rolled back, and one that was replaced as owner can write nothing.
"""

import secrets
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from redis import Redis, RedisCluster

from fraudstream_aggregator.cards import Checkpoint
from fraudstream_aggregator.layout import AMOUNT_SCALE, NEVER
from fraudstream_aggregator.windows import STARTED_AT
from fraudstream_schemas.columns import TIME, Array
from fraudstream_schemas.encoding import encode, iso_times
from fraudstream_schemas.errors import require_format

STATE_FORMAT = 1
Client = Redis | RedisCluster

# Lua unpacks at most 8,000 values, and short commands let other clients in between.
CARDS_PER_COMMAND = 2_000
_WORDS_PER_COMMAND = 500_000
# All cards are looked over this many times while one grows idle, so it stays that much longer at most.
_SWEEPS_A_RETENTION, _CARDS_PER_PAGE = 4, 500

_GUARD = """
local marker = redis.call('HMGET', KEYS[1], 'owner', 'writes', 'cards')
if marker[1] ~= ARGV[1] or tonumber(marker[2]) < tonumber(ARGV[2])
    or tonumber(marker[3]) ~= redis.call('HLEN', KEYS[2]) then return false end
"""
_COUNT = "redis.call('HSET', KEYS[1], 'writes', ARGV[2] + 1, 'cards', redis.call('HLEN', KEYS[2]))\n"
_CLAIM = """
if tonumber(redis.call('HGET', KEYS[1], 'format') or 0) <= tonumber(ARGV[2]) then
    if tonumber(redis.call('HGET', KEYS[1], 'cards')) ~= redis.call('HLEN', KEYS[2]) or ARGV[3] == '1' then
        redis.call('UNLINK', KEYS[1], KEYS[2])
    end
    redis.call('HSET', KEYS[1], 'format', ARGV[2], 'owner', ARGV[1], 'writes', 0)
    redis.call('HSET', KEYS[1], 'cards', redis.call('HLEN', KEYS[2]))
end
return redis.call('HMGET', KEYS[1], 'format', 'offset', 'reach', 'clock', 'topic', 'cards')
"""
_CHECK = _GUARD + "return 1"
_WRITE = f"""{_GUARD}
redis.call('HSET', KEYS[1], 'reach', ARGV[3])
redis.call('HSET', KEYS[2], unpack(ARGV, 4))
{_COUNT}return 1"""
_MARK = f"""{_GUARD}
redis.call('HSET', KEYS[1], unpack(ARGV, 3))
{_COUNT}return redis.call('HLEN', KEYS[2])"""
_SWEEP = f"""{_GUARD}
local page, idle = redis.call('HSCAN', KEYS[2], ARGV[3], 'COUNT', {_CARDS_PER_PAGE}), {{}}
for i = 1, #page[2], 2 do
    if struct.unpack('<i8', page[2][i + 1]) < tonumber(ARGV[4]) then
        redis.call('HDEL', KEYS[2], page[2][i])
        idle[#idle + 1] = page[2][i]
    end
end
{_COUNT}return {{page[1], idle}}"""


class StateLost(Exception):
    """Redis no longer holds what this worker left there, so the log must fill it again."""


@dataclass(frozen=True)
class Marker:
    """All records before `offset` are in the stored cards, and none from `reach` on."""

    offset: int | None
    reach: int
    clock: Array | None
    topic_id: str | None
    cards: int


class CardFigures(msgspec.Struct, gc=False):
    """A card's payments up to and including its latest one."""

    as_of: str
    count_1h: int
    amount_sum_1h: float
    amount_mean_1h: float | None
    count_24h: int
    amount_sum_24h: float
    amount_mean_24h: float | None


class PartitionStore:
    """One thread may write a checkpoint while another reads."""

    def __init__(self, client: Client, prefix: str, partition: int, topic_id: str) -> None:
        self._client, self._prefix, self._topic_id = client, prefix, topic_id
        self._name = f"partition {partition}"
        self._keys = [f"{{{prefix}:{partition}}}:marker", f"{{{prefix}:{partition}}}:cards"]
        self._owner, self._writes, self._reach = secrets.token_hex(8), 0, 0
        self._sweep_cursor, self._swept_ms = b"0", NEVER

    def claim(self, discard: bool = False) -> Marker:
        """Takes the partition over. Its state is dropped if cards are missing from it, or on request."""
        arguments = (self._owner, STATE_FORMAT, int(discard))
        found: Any = self._client.eval(_CLAIM, 2, *self._keys, *arguments)
        version, offset, reach, clock, topic_id, cards = found
        require_format(f"The Redis state of {self._name}", int(version), STATE_FORMAT)
        self._writes, self._reach = 0, int(reach or 0)
        return Marker(
            offset and int(offset),
            self._reach,
            clock and np.frombuffer(clock, np.int64).copy(),
            topic_id and topic_id.decode(),
            int(cards),
        )

    def check(self) -> None:
        self._guarded(_CHECK)

    def read(self, card_ids: list[str]) -> list[bytes | None]:
        writes = self._writes
        states: Any = self._client.hmget(self._keys[1], card_ids) if card_ids else []
        # Checked after the read: a card that Redis lost would look like a new one.
        self._guarded(_CHECK, writes=writes)
        return states

    def write(self, checkpoint: Checkpoint) -> list[str]:
        """Stores the cards and then the marker, and returns the idle cards that it dropped."""
        self._reach = max(self._reach, checkpoint.offset)
        start = 0
        while start < len(checkpoint.card_ids):
            fitting = np.searchsorted(checkpoint.bounds, checkpoint.bounds[start] + _WORDS_PER_COMMAND)
            stop = min(int(fitting), start + CARDS_PER_COMMAND, len(checkpoint.card_ids))
            card_ids = checkpoint.card_ids[start:stop].to_pylist()
            pairs = chain.from_iterable(zip(card_ids, checkpoint.states(start, stop), strict=True))
            self._change(_WRITE, self._reach, *pairs)
            self._show(card_ids, checkpoint.figures[:, start:stop])
            start = stop
        clock = checkpoint.clock.tobytes()
        marker = {"offset": checkpoint.offset, "reach": self._reach, "clock": clock, "topic": self._topic_id}
        return self._sweep(checkpoint, cards=self._change(_MARK, *chain.from_iterable(marker.items())))

    def _show(self, card_ids: list[str], figures: Array) -> None:
        columns = [iso_times(pa.array(figures[0], TIME)).to_pylist()]
        for counts, totals in (figures[1:3], figures[3:5]):
            means = np.divide(totals, counts * AMOUNT_SCALE, out=np.full(len(counts), np.nan), where=counts > 0)
            columns += [counts.tolist(), (totals / AMOUNT_SCALE).tolist(), means.round(3).tolist()]
        views = zip(self._view_keys(card_ids), encode(map(CardFigures, *columns)), strict=True)
        if isinstance(self._client, RedisCluster):
            self._client.mset_nonatomic(dict(views))
        else:
            self._client.execute_command("MSET", *chain.from_iterable(views))

    def _sweep(self, checkpoint: Checkpoint, cards: int) -> list[str]:
        """Keeps pace with event time, by which cards grow idle."""
        forgotten_before, started_at = checkpoint.forgotten_before, int(checkpoint.clock[STARTED_AT])
        # Nothing is idle until the installation is as old as its cards' memory.
        passed_ms = max(0, forgotten_before - max(self._swept_ms, started_at)) if self._swept_ms > NEVER else 0
        due = cards * min(1, _SWEEPS_A_RETENTION * passed_ms / checkpoint.retention_ms)
        self._swept_ms = forgotten_before
        idle: list[str] = []
        for _ in range(1 + int(due / _CARDS_PER_PAGE)):
            self._sweep_cursor, dropped = self._change(_SWEEP, self._sweep_cursor, forgotten_before)
            idle += map(bytes.decode, dropped)
            if self._sweep_cursor == b"0":
                break
        if idle:
            self._client.unlink(*self._view_keys(idle))
        return idle

    def _view_keys(self, card_ids: list[str]) -> list[str]:
        return list(map(f"{self._prefix}:card:".__add__, card_ids))

    def _change(self, script: str, *arguments: Any) -> Any:
        result = self._guarded(script, *arguments)
        self._writes += 1
        return result

    def _guarded(self, script: str, *arguments: Any, writes: int | None = None) -> Any:
        seen = self._writes if writes is None else writes
        result = self._client.eval(script, 2, *self._keys, self._owner, seen, *arguments)
        if result is None:
            raise StateLost(f"Redis has lost state of {self._name}, or another worker has taken it over")
        return result
