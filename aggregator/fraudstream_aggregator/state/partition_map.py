"""Which partition each card lives on, so that a card that arrives on two is noticed."""

from itertools import chain
from typing import Any

from fraudstream_aggregator.state.redis_store import Client, chunks

# A home is its partition, plus this many times its epoch. Adding partitions begins an epoch, in which cards may move.
_EPOCH = 1_000_000
_CLAIM = f"""
local homes, new, elsewhere = redis.call('HMGET', KEYS[1], unpack(ARGV, 2)), {{}}, {{}}
for i, home in ipairs(homes) do
    if not home or math.floor(home / {_EPOCH}) < math.floor(ARGV[1] / {_EPOCH}) then
        new[#new + 1], new[#new + 2] = ARGV[i + 1], ARGV[1]
    elseif home ~= ARGV[1] then
        elsewhere[#elsewhere + 1] = ARGV[i + 1]
    end
end
if #new > 0 then redis.call('HSET', KEYS[1], unpack(new)) end
return elsewhere
"""
_FORGET = f"""
for i, home in ipairs(redis.call('HMGET', KEYS[1], unpack(ARGV, 2))) do
    if home and home % {_EPOCH} == tonumber(ARGV[1]) then redis.call('HDEL', KEYS[1], ARGV[i + 1]) end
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
    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._keys = [f"{{{prefix}:homes}}", f"{{{prefix}:homes}}:split"]
        self._decided_key = f"{{{prefix}:homes}}:decided"
        self.split: set[str] = set()

    def claim(self, card_ids: list[str], partition: int, epoch: int) -> list[str]:
        """Registers cards that are new to a partition, and returns those that live on another."""
        elsewhere: list[str] = []
        for chunk in chunks(card_ids):
            found: Any = self._client.eval(_CLAIM, 2, *self._keys, epoch * _EPOCH + partition, *chunk)
            elsewhere += map(bytes.decode, found)
        return elsewhere

    def note_decided(self, offsets: dict[str, int], partition: int, stored: list[int]) -> list[str]:
        """Notes where each card is being decided, so that of two workers who decide it at once, the second knows.

        Returns the cards last decided on another partition, past the offset that is `stored` in its checkpoint.
        """
        overtaken: list[str] = []
        for chunk in chunks(list(offsets.items())):
            arguments: Any = partition, " ".join(map(str, stored)), *chain.from_iterable(chunk)
            found: Any = self._client.eval(_NOTE_DECIDED, 1, self._decided_key, *arguments)
            overtaken += map(bytes.decode, found)
        return overtaken

    def mark_split(self, card_ids: list[str]) -> None:
        for chunk in chunks(card_ids):
            self._client.sadd(self._keys[1], *chunk)
        self.split.update(card_ids)

    def forget(self, card_ids: list[str], partition: int) -> None:
        """For cards that a partition has dropped."""
        for chunk in chunks(card_ids):
            self._client.eval(_FORGET, 2, *self._keys, partition, *chunk)

    def refresh(self) -> None:
        """Learns of the splits that other workers found."""
        if self._client.scard(self._keys[1]) != len(self.split):
            members: Any = self._client.smembers(self._keys[1])
            self.split = set(map(bytes.decode, members))
