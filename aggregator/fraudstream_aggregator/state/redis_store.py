"""Card state in Redis: the checkpoint of each partition, and the figures that any client can read.

A partition's cards are one hash, and its marker is another in the same cluster slot. The marker names
its owner and counts its writes and its cards. Every read and write checks all three, so a worker
notices a Redis that was emptied or rolled back, and one that was replaced as owner can write nothing.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import le
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from redis import Redis, RedisCluster

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.state.cache import Checkpoint
from fraudstream_aggregator.state.layout import AMOUNT_SCALE, NEVER
from fraudstream_aggregator.state.watermark import STARTED_AT
from fraudstream_schemas.codecs.json import encode, iso_times
from fraudstream_schemas.columns import TIME, Array
from fraudstream_schemas.errors import require_format

STATE_FORMAT = 1
Client = Redis | RedisCluster
_Item = TypeVar("_Item")

# At two arguments a card, a command stays below the 3,999 that ElastiCache Serverless takes.
CARDS_PER_COMMAND = 1_900
_WORDS_PER_COMMAND = 500_000
# All cards are looked over this many times while one grows idle, so it stays that much longer at most.
_SWEEPS_A_RETENTION, _CARDS_PER_PAGE = 4, 500

_GUARD = """
local marker = redis.call('HMGET', KEYS[1], 'owner', 'writes', 'cards')
if marker[1] ~= ARGV[1] or tonumber(marker[2]) < tonumber(ARGV[2])
    or tonumber(marker[3]) ~= redis.call('HLEN', KEYS[2]) then return false end
"""
_COUNT = "redis.call('HSET', KEYS[1], 'writes', ARGV[2] + 1, 'cards', redis.call('HLEN', KEYS[2]))\n"
_MARKER = "redis.call('HMGET', KEYS[1], 'format', 'offset', 'reach', 'clock', 'topic', 'cards', 'retention')"
# Only an empty state is given a format. One of an older format goes, and the log builds it again in this one.
_CLAIM = f"""
local format = tonumber(redis.call('HGET', KEYS[1], 'format') or 0)
if format <= {STATE_FORMAT} then
    if format < {STATE_FORMAT} or ARGV[2] == '1'
        or tonumber(redis.call('HGET', KEYS[1], 'cards')) ~= redis.call('HLEN', KEYS[2]) then
        redis.call('UNLINK', KEYS[1], KEYS[2])
        redis.call('HSET', KEYS[1], 'format', {STATE_FORMAT}, 'cards', 0)
    end
    redis.call('HSET', KEYS[1], 'owner', ARGV[1], 'writes', 0)
end
return {_MARKER}
"""
_PEEK = f"""
local marker = {_MARKER}
if tonumber(marker[1]) ~= {STATE_FORMAT} or tonumber(marker[6]) ~= redis.call('HLEN', KEYS[2]) then return false end
return {{marker, #ARGV > 0 and redis.call('HMGET', KEYS[2], unpack(ARGV)) or {{}}}}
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


def chunks(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """As many cards at a time as one command may name."""
    return (items[start : start + CARDS_PER_COMMAND] for start in range(0, len(items), CARDS_PER_COMMAND))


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
    # How long its cards were kept.
    retention_ms: int

    @classmethod
    def of(cls, fields: list[Any]) -> "Marker":
        _, offset, reach, clock, topic_id, cards, retention_ms = fields
        return cls(
            offset and int(offset),
            int(reach or 0),
            clock and np.frombuffer(clock, np.int64).copy(),
            topic_id and topic_id.decode(),
            int(cards),
            # The first release did not store it.
            int(retention_ms or FeaturePolicy().retention_ms),
        )


class CardFigures(msgspec.Struct, gc=False):
    """A card's payments up to and including its latest one."""

    as_of: str
    count_1h: int
    amount_sum_1h: float
    amount_mean_1h: float | None
    count_24h: int
    amount_sum_24h: float
    amount_mean_24h: float | None


_FIGURES = msgspec.json.Decoder(CardFigures)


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
        found: Any = self._client.eval(_CLAIM, 2, *self._keys, self._owner, int(discard))
        require_format(f"The Redis state of {self._name}", int(found[0]), STATE_FORMAT)
        marker = Marker.of(found)
        self._writes, self._reach = 0, marker.reach
        return marker

    def peek(self, card_ids: Sequence[str]) -> tuple[Marker, list[bytes | None]] | None:
        """Reads without taking over. No card is older than the marker. None if the state is not whole."""
        markers, states = [], []
        for chunk in list(chunks(card_ids)) or [[]]:
            found: Any = self._client.eval(_PEEK, 2, *self._keys, *chunk)
            if not found:
                return None
            markers.append(Marker.of(found[0]))
            states += found[1]
        return min(markers, key=lambda marker: NEVER if marker.offset is None else marker.offset), states

    def check(self) -> None:
        self._guarded(_CHECK)

    def read(self, card_ids: list[str]) -> list[bytes | None]:
        writes = self._writes
        replies: list[Any] = [self._client.hmget(self._keys[1], list(chunk)) for chunk in chunks(card_ids)]
        # Checked after the read: a card that Redis lost would look like a new one.
        self._guarded(_CHECK, writes=writes)
        return list(chain.from_iterable(replies))

    def write(self, checkpoint: Checkpoint, shared: bool = False, sweep: bool = True) -> list[str]:
        """Stores the cards and then the marker, and returns the idle cards that it dropped.

        Where cards are `shared` with other partitions, a rebuild leaves alone the later figures that those have shown.
        """
        self._reach = max(self._reach, checkpoint.offset)
        start = 0
        while start < len(checkpoint.card_ids):
            fitting = np.searchsorted(checkpoint.bounds, checkpoint.bounds[start] + _WORDS_PER_COMMAND)
            stop = min(int(fitting), start + CARDS_PER_COMMAND, len(checkpoint.card_ids))
            card_ids = checkpoint.card_ids[start:stop].to_pylist()
            pairs = chain.from_iterable(zip(card_ids, checkpoint.states(start, stop), strict=True))
            self._change(_WRITE, self._reach, *pairs)
            self._show(card_ids, checkpoint.figures[:, start:stop], shared)
            start = stop
        marker = {
            "offset": checkpoint.offset,
            "reach": self._reach,
            "clock": checkpoint.clock.tobytes(),
            "topic": self._topic_id,
            "retention": checkpoint.retention_ms,
        }
        cards = self._change(_MARK, *chain.from_iterable(marker.items()))
        return self._sweep(checkpoint, cards) if sweep else []

    def _show(self, card_ids: list[str], figures: Array, shared: bool) -> None:
        columns = [iso_times(pa.array(figures[0], TIME)).to_pylist()]
        for counts, totals in (figures[1:3], figures[3:5]):
            means = np.divide(totals, counts * AMOUNT_SCALE, out=np.full(len(counts), np.nan), where=counts > 0)
            columns += [counts.tolist(), (totals / AMOUNT_SCALE).tolist(), means.round(3).tolist()]
        keys = self._view_keys(card_ids)
        views = dict(zip(keys, encode(map(CardFigures, *columns)), strict=True))
        if shared:
            views = {key: views[key] for key in compress(keys, map(le, self._shown_times(keys), columns[0]))}
        if isinstance(self._client, RedisCluster):
            self._client.mset_nonatomic(views)
        elif views:
            self._client.execute_command("MSET", *chain.from_iterable(views.items()))

    def _shown_times(self, keys: Sequence[str]) -> list[str]:
        """As text, which sorts as the times do. It is empty where nothing is shown."""
        views: Any = (self._client.mget_nonatomic if isinstance(self._client, RedisCluster) else self._client.mget)(
            keys
        )
        return [_FIGURES.decode(view).as_of if view else "" for view in views]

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
        for keys in chunks(self._view_keys(idle)):
            # A card that has moved is idle here and in use elsewhere.
            limit = iso_times(pa.array([forgotten_before], TIME))[0].as_py()
            if unused := list(compress(keys, map(limit.__ge__, self._shown_times(keys)))):
                self._client.unlink(*unused)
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
