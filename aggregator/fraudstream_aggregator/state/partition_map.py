"""Records in Redis which partition each card belongs to, so that a card that arrives on two is noticed."""

from itertools import chain
from typing import Any

from fraudstream_aggregator.state.redis_store import Keys, chunks
from fraudstream_core.redis_client import Client

# A card's entry is its epoch times this, plus its partition. Adding partitions begins an epoch, so cards may move.
_EPOCH = 1_000_000
_CLAIM = f"""
local entries, new, elsewhere = redis.call('HMGET', KEYS[1], unpack(ARGV, 2)), {{}}, {{}}
for i, entry in ipairs(entries) do
    if not entry or math.floor(entry / {_EPOCH}) < math.floor(ARGV[1] / {_EPOCH}) then
        new[#new + 1], new[#new + 2] = ARGV[i + 1], ARGV[1]
    elseif entry ~= ARGV[1] then
        elsewhere[#elsewhere + 1] = ARGV[i + 1]
    end
end
if #new > 0 then redis.call('HSET', KEYS[1], unpack(new)) end
return elsewhere
"""
_FORGET = f"""
for i, entry in ipairs(redis.call('HMGET', KEYS[1], unpack(ARGV, 2))) do
    if entry and entry % {_EPOCH} == tonumber(ARGV[1]) then redis.call('HDEL', KEYS[1], ARGV[i + 1]) end
end
redis.call('SREM', KEYS[2], unpack(ARGV, 2))
"""
_NOTE_DECIDED = """
local stored, overtaken = {}, {}
for offset in string.gmatch(ARGV[2], '%d+') do stored[#stored + 1] = tonumber(offset) end
for i = 3, #ARGV, 2 do
    local partition, offset = string.match(redis.call('HGET', KEYS[1], ARGV[i]) or '', '(%d+):(%d+)')
    if partition and partition ~= ARGV[1] and tonumber(offset) >= (stored[partition + 1] or 0) then
        overtaken[#overtaken + 1] = ARGV[i]
    else
        redis.call('HSET', KEYS[1], ARGV[i], ARGV[1] .. ':' .. ARGV[i + 1])
    end
end
redis.call('EXPIRE', KEYS[1], 3600)
return overtaken
"""


class CardPartitionMap:
    """The map that all workers share. `split` holds the cards that are known to arrive on several partitions."""

    def __init__(self, client: Client, namespace: str) -> None:
        self._client, self._keys = client, Keys(namespace)
        self.split: set[str] = set()

    def claim(self, card_ids: list[str], partition: int, epoch: int) -> list[str]:
        """Registers cards that are new to a partition, and returns those that belong to another."""
        elsewhere: list[str] = []
        for chunk in chunks(card_ids):
            found: Any = self._client.eval(_CLAIM, 1, self._keys.partition_map, epoch * _EPOCH + partition, *chunk)
            elsewhere += map(bytes.decode, found)
        return elsewhere

    def note_decided(self, offsets: dict[str, int], partition: int, stored: list[int]) -> list[str]:
        """Records the offset at which each card is decided, so that a second worker deciding it at once finds out.

        Returns the cards last decided on another partition, past the offset that is `stored` in its checkpoint.
        """
        overtaken: list[str] = []
        for chunk in chunks(list(offsets.items())):
            arguments: Any = partition, " ".join(map(str, stored)), *chain.from_iterable(chunk)
            found: Any = self._client.eval(_NOTE_DECIDED, 1, self._keys.decided_offsets, *arguments)
            overtaken += map(bytes.decode, found)
        return overtaken

    def mark_split(self, card_ids: list[str]) -> None:
        for chunk in chunks(card_ids):
            self._client.sadd(self._keys.split_cards, *chunk)
        self.split.update(card_ids)

    def forget(self, card_ids: list[str], partition: int) -> None:
        """Removes the cards that a partition has deleted as idle."""
        for chunk in chunks(card_ids):
            self._client.eval(_FORGET, 2, self._keys.partition_map, self._keys.split_cards, partition, *chunk)

    def refresh(self) -> None:
        """Reads the split cards that other workers have found."""
        if self._client.scard(self._keys.split_cards) != len(self.split):
            members: Any = self._client.smembers(self._keys.split_cards)
            self.split = set(map(bytes.decode, members))
