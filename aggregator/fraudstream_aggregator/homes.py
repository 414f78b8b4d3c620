"""Which partition each card lives on, so that a card that arrives on two is noticed."""

from typing import Any

from fraudstream_aggregator.store import Client, chunks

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


class CardHomes:
    def __init__(self, client: Client, prefix: str) -> None:
        self._client = client
        self._keys = [f"{{{prefix}:homes}}", f"{{{prefix}:homes}}:split"]
        self.split: set[str] = set()

    def claim(self, card_ids: list[str], partition: int, epoch: int) -> list[str]:
        """Registers cards that are new to a partition, and returns those that live on another."""
        elsewhere: list[str] = []
        for chunk in chunks(card_ids):
            found: Any = self._client.eval(_CLAIM, 2, *self._keys, epoch * _EPOCH + partition, *chunk)
            elsewhere += map(bytes.decode, found)
        return elsewhere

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
