"""What the control topic holds, without its blobs, and which of its records nothing needs any more."""

from collections.abc import Collection
from threading import Lock
from typing import NamedTuple

from confluent_kafka import Message

from fraudstream_aggregator.merchants import expired
from fraudstream_retrainer.clock import CLOCK_SKEW_MS
from fraudstream_retrainer.release_history import ReleaseHistory
from fraudstream_schemas.control import ControlRecord, MerchantChanges, Pin, Release
from fraudstream_schemas.time import to_ms

KEPT_RULE_VERSIONS = 200


def key_of(message: Message) -> str:
    return (message.key() or b"").decode(errors="replace")


class _Entry(NamedTuple):
    record: Release | MerchantChanges | Pin | None
    timestamp_ms: int


class ControlIndex:
    """The last record of each key, in the topic's order. One thread may add to it while another reads."""

    # Of other records it keeps only the key.
    DECODED = ("release/", "merchants/", "pin")

    def __init__(self) -> None:
        self._by_key: dict[str, _Entry] = {}
        self._lock = Lock()

    def note(self, message: Message, record: ControlRecord | None) -> None:
        key, kept = key_of(message), record if isinstance(record, Release | MerchantChanges | Pin) else None
        with self._lock:
            self._by_key.pop(key, None)
            if message.value():
                self._by_key[key] = _Entry(kept, message.timestamp()[1])

    @property
    def _entries(self) -> dict[str, _Entry]:
        with self._lock:
            return self._by_key.copy()

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def history(self) -> ReleaseHistory:
        records = [entry.record for entry in self._entries.values()]
        return ReleaseHistory(tuple(each for each in records if isinstance(each, Release)), Pin(True) in records)

    def merchant_versions(self) -> list[MerchantChanges]:
        """Oldest first."""
        records = (entry.record for entry in self._entries.values() if isinstance(entry.record, MerchantChanges))
        return sorted(records, key=lambda record: to_ms(record.effective_from))

    def in_future(self, now_ms: int) -> list[Release | MerchantChanges]:
        """Records dated after the present. Their own timestamps count too, in case it is our clock that is wrong."""
        return [
            record
            for record, timestamp_ms in self._entries.values()
            if isinstance(record, Release | MerchantChanges)
            and record.effective_from
            and to_ms(record.effective_from) > max(now_ms, timestamp_ms) + CLOCK_SKEW_MS
        ]

    def expired_keys(self, now_ms: int) -> list[str]:
        """Those of merchant risk that no window reaches or that is in the future, and of old versions of the rules."""
        versions, future = self.merchant_versions(), self.in_future(now_ms)
        old = [each for each in versions if expired(each, versions[-1]) or each in future]
        rules = [key for key in self._entries if key.startswith("rules/") and key[6:].isdecimal()]
        rules.sort(key=lambda key: int(key[6:]))
        return [*(each.key for each in old), *self._chunks({each.blob for each in old}), *rules[:-KEPT_RULE_VERSIONS]]

    def retired_keys(self, now_ms: int) -> list[str]:
        """Those of releases that are too old or in the future, and of the bundles that only they name."""
        releases, future = self.history().releases, self.in_future(now_ms)
        kept = ReleaseHistory(tuple(each for each in releases if each not in future)).retained()
        if not kept:
            return []
        old = [each for each in releases if each not in kept]
        blobs = {blob for each in old for blob in (each.blob, each.own_blob)} - {each.blob for each in kept}
        return [*(each.key for each in old), *self._chunks(blobs)]

    def _chunks(self, blobs: Collection[str]) -> list[str]:
        return [key for key in self._entries if key.rpartition("/")[0] in blobs]
