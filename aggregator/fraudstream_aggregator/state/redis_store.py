"""Stores card state in Redis: each partition's checkpoint, and each card's figures, which any client may read.

`Keys` names every key, and `layout` defines the bytes of a card's state. A partition's cards are one hash, and its
marker is another. The marker names the owner and counts its writes and its cards. Every read and write checks all
three, so a worker notices a Redis that was emptied or rolled back, and one that was replaced can write nothing.
"""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, islice
from operator import le
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from redis import RedisCluster

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.cache import Checkpoint
from fraudstream_aggregator.state.layout import AMOUNT_SCALE, NEVER
from fraudstream_aggregator.state.watermark import STARTED_AT
from fraudstream_core.redis_client import Client
from fraudstream_schemas.codecs.json import encode, iso_times
from fraudstream_schemas.columns import TIME, Array
from fraudstream_schemas.errors import Unreachable, require_format

STATE_FORMAT = 1
_Item = TypeVar("_Item")

# At two arguments a card, a command stays below the 3,999 that ElastiCache Serverless takes.
CARDS_PER_COMMAND = 1_900
_WORDS_PER_COMMAND = 500_000
# All cards are scanned this many times per retention period, which bounds how long an idle one stays stored.
_SWEEPS_PER_RETENTION, _CARDS_PER_PAGE = 4, 500

# Lua scripts. KEYS are the marker and the cards. After `_GUARD`, ARGV[1] is the owner and ARGV[2] its count of writes.
_GUARD = """
local marker = redis.call('HMGET', KEYS[1], 'owner', 'writes', 'cards')
if marker[1] ~= ARGV[1] or tonumber(marker[2]) < tonumber(ARGV[2])
    or tonumber(marker[3]) ~= redis.call('HLEN', KEYS[2]) then return false end
"""
_COUNT = "redis.call('HSET', KEYS[1], 'writes', ARGV[2] + 1, 'cards', redis.call('HLEN', KEYS[2]))\n"
_MARKER = "redis.call('HMGET', KEYS[1], 'format', 'offset', 'reach', 'clock', 'topic', 'cards', 'retention')"
# State of an older format is deleted, to be rebuilt from the log. State of a newer format is left as it is.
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
_WRITE_CARDS = f"""{_GUARD}
redis.call('HSET', KEYS[1], 'reach', ARGV[3])
redis.call('HSET', KEYS[2], unpack(ARGV, 4))
{_COUNT}return 1"""
_WRITE_MARKER = f"""{_GUARD}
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


class Keys:
    """The name of every Redis key of an installation. Keys with the same text in braces share a cluster slot."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.figures_prefix = f"{namespace}:card:"
        self.partition_map = f"{{{namespace}:homes}}"
        self.split_cards, self.decided_offsets = f"{self.partition_map}:split", f"{self.partition_map}:decided"
        self.tokenised = f"{namespace}:tokenised"
        # Together they match all keys but `tokenised`.
        self.state_patterns = f"{{{namespace}:*", f"{self.figures_prefix}*"

    def marker(self, partition: int) -> str:
        return f"{{{self._namespace}:{partition}}}:marker"

    def cards(self, partition: int) -> str:
        return f"{{{self._namespace}:{partition}}}:cards"

    def figures(self, card_ids: list[str]) -> list[str]:
        return list(map(self.figures_prefix.__add__, card_ids))


def chunks(items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
    """Yields the items in pieces that are small enough for one Redis command."""
    return (items[start : start + CARDS_PER_COMMAND] for start in range(0, len(items), CARDS_PER_COMMAND))


class StateLost(Unreachable):
    """Redis no longer holds this worker's checkpoint, so the state must be rebuilt from the log."""


@dataclass(frozen=True)
class CheckpointMarker:
    """Checkpoint metadata: the stored cards include all records before `offset`, and none from `reach` on."""

    offset: int | None
    reach: int
    event_clock: Array | None
    topic_id: str | None
    cards: int
    retention_ms: int

    @classmethod
    def decode(cls, fields: list[Any]) -> "CheckpointMarker":
        _, offset, reach, event_clock, topic_id, cards, retention_ms = fields
        return cls(
            offset and int(offset),
            int(reach or 0),
            event_clock and np.frombuffer(event_clock, np.int64).copy(),
            topic_id and topic_id.decode(),
            int(cards),
            # Older state has no retention, and was kept for the default.
            int(retention_ms or FeaturePolicy().retention_ms),
        )


class CardFigures(msgspec.Struct, gc=False):
    """The JSON that is published for each card: its spending in the hour and the day up to its latest payment."""

    as_of: str
    count_1h: int
    amount_sum_1h: float
    amount_mean_1h: float | None
    count_24h: int
    amount_sum_24h: float
    amount_mean_24h: float | None


_FIGURES = msgspec.json.Decoder(CardFigures)


class PartitionStore:
    """Reads and writes one partition's checkpoint. One thread may write while another reads."""

    def __init__(self, client: Client, namespace: str, partition: int, topic_id: str) -> None:
        self._client, self._keys, self._topic_id = client, Keys(namespace), topic_id
        self._name = f"partition {partition}"
        self._script_keys = self._keys.marker(partition), self._keys.cards(partition)
        self._owner, self._writes, self._reach = secrets.token_hex(8), 0, 0
        self._sweep_cursor, self._swept_ms = b"0", NEVER

    def claim(self, discard: bool = False) -> CheckpointMarker:
        """Becomes the partition's owner and returns its marker. Deletes the state if it lacks cards, or on request."""
        found: Any = self._client.eval(_CLAIM, 2, *self._script_keys, self._owner, int(discard))
        require_format(f"The Redis state of {self._name}", int(found[0]), STATE_FORMAT)
        marker = CheckpointMarker.decode(found)
        self._writes, self._reach = 0, marker.reach
        return marker

    def peek(self, card_ids: Sequence[str]) -> tuple[CheckpointMarker, list[bytes | None]] | None:
        """Returns the marker and these cards' states without becoming the owner, or None if the state is incomplete.

        No card's state is older than the marker.
        """
        markers, states = [], []
        for chunk in list(chunks(card_ids)) or [[]]:
            found: Any = self._client.eval(_PEEK, 2, *self._script_keys, *chunk)
            if not found:
                return None
            markers.append(CheckpointMarker.decode(found[0]))
            states += found[1]
        return min(markers, key=lambda marker: NEVER if marker.offset is None else marker.offset), states

    def check(self) -> None:
        """Raises `StateLost` unless Redis still holds what this owner wrote."""
        self._guarded(_CHECK)

    def read(self, card_ids: list[str]) -> list[bytes | None]:
        writes = self._writes
        replies: list[Any] = [self._client.hmget(self._script_keys[1], list(chunk)) for chunk in chunks(card_ids)]
        # Checked after the read: a card that Redis lost would look like a new one.
        self._guarded(_CHECK, writes=writes)
        return list(chain.from_iterable(replies))

    def write(self, checkpoint: Checkpoint, shared: bool = False, sweep: bool = True) -> list[str]:
        """Stores the cards and then the marker, and returns the idle cards that it deleted.

        If cards may be `shared` with other partitions, later figures that those have written are left as they are.
        """
        self._reach = max(self._reach, checkpoint.offset)
        start = 0
        while start < len(checkpoint.card_ids):
            fitting = np.searchsorted(checkpoint.bounds, checkpoint.bounds[start] + _WORDS_PER_COMMAND)
            stop = min(int(fitting), start + CARDS_PER_COMMAND, len(checkpoint.card_ids))
            card_ids = checkpoint.card_ids[start:stop].to_pylist()
            pairs = chain.from_iterable(zip(card_ids, checkpoint.states(start, stop), strict=True))
            self._change(_WRITE_CARDS, self._reach, *pairs)
            self._write_figures(card_ids, checkpoint.figures[:, start:stop], shared)
            start = stop
        marker = {
            "offset": checkpoint.offset,
            "reach": self._reach,
            "clock": checkpoint.event_clock.tobytes(),
            "topic": self._topic_id,
            "retention": checkpoint.retention_ms,
        }
        cards = self._change(_WRITE_MARKER, *chain.from_iterable(marker.items()))
        return self._sweep(checkpoint, cards) if sweep else []

    def _write_figures(self, card_ids: list[str], figures: Array, shared: bool) -> None:
        columns = [iso_times(pa.array(figures[0], TIME)).to_pylist()]
        for counts, totals in (figures[1:3], figures[3:5]):
            means = np.divide(totals, counts * AMOUNT_SCALE, out=np.full(len(counts), np.nan), where=counts > 0)
            columns += [counts.tolist(), (totals / AMOUNT_SCALE).tolist(), means.round(3).tolist()]
        keys = self._keys.figures(card_ids)
        encoded = dict(zip(keys, encode(map(CardFigures, *columns)), strict=True))
        if shared:
            encoded = {key: encoded[key] for key in compress(keys, map(le, self._figure_times(keys), columns[0]))}
        if isinstance(self._client, RedisCluster):
            self._client.mset_nonatomic(encoded)
        elif encoded:
            self._client.execute_command("MSET", *chain.from_iterable(encoded.items()))

    def _figure_times(self, keys: Sequence[str]) -> list[str]:
        """Returns the `as_of` of the figures at each key, or "" where there are none. The texts sort as times do."""
        mget: Any = self._client.mget_nonatomic if isinstance(self._client, RedisCluster) else self._client.mget
        return [_FIGURES.decode(value).as_of if value else "" for value in mget(keys)]

    def _sweep(self, checkpoint: Checkpoint, cards: int) -> list[str]:
        """Deletes and returns idle cards, scanning a share of all cards that grows with the event time passed."""
        forgotten_before, started_at = checkpoint.forgotten_before, int(checkpoint.event_clock[STARTED_AT])
        # No card is idle until the partition is older than the retention period.
        passed_ms = max(0, forgotten_before - max(self._swept_ms, started_at)) if self._swept_ms > NEVER else 0
        due = cards * min(1, _SWEEPS_PER_RETENTION * passed_ms / checkpoint.retention_ms)
        self._swept_ms = forgotten_before
        idle: list[str] = []
        for _ in range(1 + int(due / _CARDS_PER_PAGE)):
            self._sweep_cursor, dropped = self._change(_SWEEP, self._sweep_cursor, forgotten_before)
            idle += map(bytes.decode, dropped)
            if self._sweep_cursor == b"0":
                break
        for keys in chunks(self._keys.figures(idle)):
            # A card that has moved may be idle here and active elsewhere, and then its figures stay.
            limit = iso_times(pa.array([forgotten_before], TIME))[0].as_py()
            if unused := list(compress(keys, map(limit.__ge__, self._figure_times(keys)))):
                self._client.unlink(*unused)
        return idle

    def _change(self, script: str, *arguments: Any) -> Any:
        result = self._guarded(script, *arguments)
        self._writes += 1
        return result

    def _guarded(self, script: str, *arguments: Any, writes: int | None = None) -> Any:
        seen = self._writes if writes is None else writes
        result = self._client.eval(script, 2, *self._script_keys, self._owner, seen, *arguments)
        if result is None:
            raise StateLost(f"Redis has lost state of {self._name}, or another worker has taken it over")
        return result


class CardHistory(NamedTuple):
    """A card's stored events in time order, as columns. Texts are stored only as fingerprints, with 0 for none."""

    times_ms: Array
    amounts: Array
    transaction_ids: Array
    merchants: Array
    countries: Array
    devices: Array


def read_card_history(client: Client, namespace: str, partitions: int, card_id: str) -> CardHistory:
    """Reads a card's payments and refunds from every partition, since the bank's producer chooses the card's."""
    pipeline: Any = client.pipeline(transaction=False)
    for partition in range(partitions):
        pipeline.hget(Keys(namespace).cards(partition), card_id)
    events = layout.decode_events(pipeline.execute())
    # A card that has moved has copies of its events on two partitions, of which the lower amount is the newer.
    by_amount = np.argsort(events["wide"][:, layout.AMOUNT], kind="stable")
    events = events[np.sort(by_amount[np.unique(events["wide"][by_amount, layout.ID], return_index=True)[1]])]
    events = events[events["wide"][:, layout.AMOUNT] > layout.CANCELLED]
    events = events[np.argsort(events["wide"][:, layout.TIME], kind="stable")]
    wide, texts = events["wide"].T, events["narrow"].T[[layout.MERCHANT, layout.COUNTRY, layout.DEVICE]]
    return CardHistory(wide[layout.TIME], wide[layout.AMOUNT] / AMOUNT_SCALE, wide[layout.ID], *texts)


def delete_state(client: Client, namespace: str) -> None:
    """Deletes all card state, so that the workers rebuild it from the log."""
    for pattern in Keys(namespace).state_patterns:
        keys = client.scan_iter(pattern, count=CARDS_PER_COMMAND)
        while page := list(islice(keys, CARDS_PER_COMMAND)):
            client.unlink(*page)
