"""Merges the partitions of a topic by event time, keeping each partition's own order."""

from collections.abc import Collection, Iterable

import numpy as np

from fraudstream_aggregator.entity_windows.windows import TIME
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import HOUR_MS

# The columns that follow an event's own: where its record lies, its Kafka timestamp, and when it was read.
PARTITION, OFFSET, TIMESTAMP, READ_AT = range(-4, 0)
# How long a row of a replay or a backlog waits for a partition that seems to have nothing more.
GRACE_MS = 250
# A record that was sent this long after its event is taken for a replay, in which event time runs fast.
_REPLAYED_AFTER_MS = HOUR_MS
# A partition is paused when it is fuller than 1, and read again once it is less full than this.
RESUME_BELOW = 0.5
_ALWAYS = -NEVER


class EventTimeMerge:
    """Holds each partition's rows until no other partition is likely to have earlier ones.

    Rows of one time go in the order of their Kafka timestamps. A partition's watermark is the time and the timestamp of
    its newest row, so that payments which are dated to the second or the minute do not wait for the next one.
    """

    def __init__(self, partitions: Iterable[int], max_rows: int) -> None:
        self._watermarks = dict.fromkeys(partitions, (NEVER, NEVER))
        self._queues: dict[int, Array] = {}
        self._max_rows = max_rows // len(self._watermarks)

    def add(self, partition: int, rows: Array) -> None:
        if len(rows):
            held = self._queues.get(partition)
            self._queues[partition] = rows if held is None else np.concatenate([held, rows])

    def first_offset(self, partition: int) -> int | None:
        return int(self._queues[partition][0, OFFSET]) if partition in self._queues else None

    def fullness(self, partition: int) -> float:
        """Returns the rows held for a partition, as a share of its limit."""
        return len(self._queues.get(partition, ())) / self._max_rows

    def take(self, lagging: Collection[int], now_ms: int, backlog: bool = False) -> Array | None:
        """Removes and returns the rows that can go, in order. None passes the watermark of a `lagging` partition."""
        times = {partition: ordering_times(rows[:, TIME]) for partition, rows in self._queues.items()}
        in_grace_from = _ALWAYS
        for partition, rows in self._queues.items():
            newest = int(times[partition][-1])
            timestamp = int(rows[times[partition].searchsorted(newest) :, TIMESTAMP].max())
            # A partition that may be paused gives no more rows of its newest time, so those that it holds must go.
            self._watermarks[partition] = newest, _ALWAYS if self.fullness(partition) >= RESUME_BELOW else timestamp
            in_grace = rows[:, READ_AT] > now_ms - GRACE_MS
            if not backlog:
                in_grace &= rows[:, TIMESTAMP] - times[partition] > _REPLAYED_AFTER_MS
            in_grace_from = int(times[partition][in_grace].min(initial=in_grace_from))
        unless_lagging = max((in_grace_from, NEVER), min(self._watermarks.values()))
        until_time, until_timestamp = min([unless_lagging, *map(self._watermarks.__getitem__, lagging)])

        taken, keys = [], []
        for partition, rows in sorted(self._queues.items()):
            tied, later = times[partition].searchsorted([until_time, until_time + 1])
            if count := tied + np.maximum.accumulate(rows[tied:later, TIMESTAMP]).searchsorted(until_timestamp):
                taken.append(rows[:count])
                due = times[partition][:count]
                keys.append((_tie_breakers(due, rows[:count, TIMESTAMP]), due))
                self._queues[partition] = rows[count:]
            if count == len(rows):
                del self._queues[partition]
        if len(taken) <= 1:
            return taken[0] if taken else None
        return np.concatenate(taken)[np.lexsort(np.hstack(keys))]


def ordering_times(times: Array) -> Array:
    """Returns times that never fall. A date that is later than all of the next few is wrong, and holds up nothing."""
    following = np.append(times[1:], [_ALWAYS] * 8)
    for step in (1, 2, 4):
        following = np.maximum(following[:-step], following[step:])
    return np.maximum.accumulate(np.where(times > following, NEVER, times))


def _tie_breakers(times: Array, timestamps: Array) -> Array:
    """Returns the timestamps, raised where they would fall within a run of equal times."""
    runs = np.cumsum(np.append(0, times[1:] != times[:-1])) << 42
    return np.maximum.accumulate(timestamps.clip(0, 2**42 - 1) + runs) - runs
