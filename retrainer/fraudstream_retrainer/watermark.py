"""The retrainer's event-time watermark, which a few wrong timestamps cannot move."""

from collections.abc import Collection

import numpy as np

from fraudstream_schemas.columns import Array

_RECENT_EVENTS, _RECENT_OF_PARTITION = 101, 11
_IDLE_SECONDS = 30.0


class WatermarkTracker:
    """Tracks the median time of recent events, held back by any active partition whose own median is earlier.

    A partition can only hold the watermark back, so a few of its events are enough. An idle one is ignored.
    """

    def __init__(self) -> None:
        # Zeros at first, so that a handful of events cannot set the watermark.
        self._all: Array = np.zeros(_RECENT_EVENTS, np.int64)
        self._recent: dict[int, Array] = {}
        self._last_seen_seconds: dict[int, float] = {}

    def observe(self, partition: int, times: Array, wall_seconds: float) -> None:
        self._all = np.concatenate([self._all, times])[-_RECENT_EVENTS:]
        recent = np.concatenate([self._recent.get(partition, times[:0]), times])
        self._recent[partition], self._last_seen_seconds[partition] = recent[-_RECENT_OF_PARTITION:], wall_seconds

    def now_ms(self, wall_seconds: float, behind: Collection[int] = ()) -> int:
        """Returns the watermark, or 0 if unknown. The partitions in `behind` have unread records, so are not idle."""
        last_seen = self._last_seen_seconds
        active = {partition for partition, seen in last_seen.items() if wall_seconds - seen < _IDLE_SECONDS}
        counted = active.union(behind)
        if not counted or not counted <= self._recent.keys():
            return 0
        samples = (self._all, *(self._recent[partition] for partition in counted))
        return min(int(np.sort(times)[len(times) // 2]) for times in samples)
