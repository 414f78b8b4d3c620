"""What the control topic holds, without its blobs, and which of its records nothing needs any more."""

from collections.abc import Collection
from threading import Lock
from typing import NamedTuple, TypeVar

from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_core.kafka.records import Record
from fraudstream_schemas.control import (
    HISTORY_DAYS_IN_FORCE,
    ControlRecord,
    FraudReports,
    HistoryRecord,
    OutcomeChanges,
    Pin,
    Release,
    Watermark,
)
from fraudstream_schemas.limits import CLOCK_SKEW_MS
from fraudstream_schemas.time import to_ms

KEPT_RULE_VERSIONS = 200
Kind = TypeVar("Kind")


def key_of(record: Record) -> str:
    return (record.key or b"").decode(errors="replace")


class _Entry(NamedTuple):
    record: Release | HistoryRecord | Pin | Watermark
    timestamp_ms: int


class ControlIndex:
    """The last record of each key, in the topic's order. One thread may add to it while another reads."""

    # The prefixes of the keys whose records it keeps. Of other records it keeps only the key.
    DECODED = ("release/", "merchants/", "frauds/", "pin", "watermark")

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._decoded: dict[str, _Entry] = {}
        self._lock = Lock()

    def add(self, record: Record, control: ControlRecord | None) -> None:
        key = key_of(record)
        with self._lock:
            (self._keys.add if record.value else self._keys.discard)(key)
            self._decoded.pop(key, None)
            if isinstance(control, Release | HistoryRecord | Pin | Watermark):
                self._decoded[key] = _Entry(control, record.timestamp_ms)

    def __contains__(self, key: str) -> bool:
        return key in self._keys

    def history(self) -> ReleaseHistory:
        return ReleaseHistory(tuple(self._all(Release)), Pin(True) in self._all(Pin))

    def watermark_ms(self) -> int:
        return max((to_ms(each.time) for each in self._all(Watermark)), default=0)

    def outcome_versions(self) -> list[OutcomeChanges]:
        """The versions of the daily outcomes, oldest first."""
        return sorted(self._all(OutcomeChanges), key=lambda record: to_ms(record.effective_from))

    def report_versions(self) -> list[FraudReports]:
        """The first record of each day's fraud reports, oldest first."""
        firsts = (record for record in self._all(FraudReports) if record.number == 0)
        return sorted(firsts, key=lambda record: to_ms(record.effective_from))

    def report_keys(self, versions: Collection[FraudReports]) -> list[str]:
        """The keys of all records and chunks of these days' fraud reports."""
        prefixes = tuple(name.rpartition("/")[0] + "/" for each in versions for name in (each.key, each.blob))
        return [key for key in self._keys.copy() if key.startswith(prefixes)] if prefixes else []

    def in_future(self, now_ms: int) -> list[Release | HistoryRecord]:
        """Records dated after the present. Their own timestamps count too, in case it is our clock that is wrong."""
        return [
            record
            for record, timestamp_ms in self._entries()
            if isinstance(record, Release | HistoryRecord)
            and record.effective_from
            and to_ms(record.effective_from) > max(now_ms, timestamp_ms) + CLOCK_SKEW_MS
        ]

    def expired_keys(self, now_ms: int) -> list[str]:
        """The keys of fraud history that no window reaches or that are in the future, and of old rules."""
        versions, future = self.outcome_versions(), self.in_future(now_ms)
        old = [each for each in versions if each.expired(versions[-1]) or each in future]
        rules = [key for key in self._keys.copy() if key.startswith("rules/") and key[6:].isdecimal()]
        rules.sort(key=lambda key: int(key[6:]))
        reports = self.report_versions()
        in_force = [each for each in reports if each not in future][-HISTORY_DAYS_IN_FORCE:]
        return [
            *(each.key for each in old),
            *self._chunks({each.blob for each in old}),
            *self.report_keys([each for each in reports if each not in in_force]),
            *rules[:-KEPT_RULE_VERSIONS],
        ]

    def retired_keys(self, now_ms: int) -> list[str]:
        """The keys of releases that are too old or in the future, and of the bundles that only they name."""
        releases, future = self.history().releases, self.in_future(now_ms)
        kept = ReleaseHistory(tuple(each for each in releases if each not in future)).retained()
        if not kept:
            return []
        old = [each for each in releases if each not in kept]
        blobs = {blob for each in old for blob in (each.blob, each.own_blob)} - {each.blob for each in kept}
        return [*(each.key for each in old), *self._chunks(blobs)]

    def _chunks(self, blobs: Collection[str]) -> list[str]:
        return [key for key in self._keys.copy() if key.rpartition("/")[0] in blobs]

    def _all(self, kind: type[Kind]) -> list[Kind]:
        return [entry.record for entry in self._entries() if isinstance(entry.record, kind)]

    def _entries(self) -> list[_Entry]:
        with self._lock:
            return list(self._decoded.values())
