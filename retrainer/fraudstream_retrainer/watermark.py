"""The slow path's clock, which follows event time and shrugs off wrong dates."""

from collections.abc import Collection

import numpy as np

from fraudstream_schemas.columns import Array

_RECENT_EVENTS, _RECENT_OF_PARTITION = 101, 11
_SILENT_SECONDS = 30.0


class WatermarkTracker:
    """The running median of all events, held back by any active partition that is earlier.

    A partition can only hold the clock back, so a few events are enough to judge it by. A silent one holds nothing up.
    """

    def __init__(self) -> None:
        # Zeros at first, so that a handful of events cannot set the clock.
        self._all: Array = np.zeros(_RECENT_EVENTS, np.int64)
        self._recent: dict[int, Array] = {}
        self._heard_at: dict[int, float] = {}

    def observe(self, partition: int, times: Array, wall_seconds: float) -> None:
        self._all = np.concatenate([self._all, times])[-_RECENT_EVENTS:]
        recent = np.concatenate([self._recent.get(partition, times[:0]), times])
        self._recent[partition], self._heard_at[partition] = recent[-_RECENT_OF_PARTITION:], wall_seconds

    def now_ms(self, wall_seconds: float, behind: Collection[int] = ()) -> int:
        """`behind` names the partitions that have records waiting, which count however long that takes."""
        active = {partition for partition, heard in self._heard_at.items() if wall_seconds - heard < _SILENT_SECONDS}
        counted = active.union(behind)
        if not counted or not counted <= self._recent.keys():
            return 0
        samples = (self._all, *(self._recent[partition] for partition in counted))
        return min(int(np.sort(times)[len(times) // 2]) for times in samples)
