"""A partition's event-time watermark, by which idle cards are forgotten. Its stored state is the event clock.

It follows the median time of each block of records, so a few wrong dates cannot move it. It stays as far behind
that median as a payment may be dated ahead, so it never passes the present, and it depends on the log alone.
"""

import numpy as np

from fraudstream_aggregator.state.layout import NEVER
from fraudstream_core.kernels import inlined
from fraudstream_schemas.columns import Array
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import DAY_MS

# The fields of an event clock. The partition has seen every payment from STARTED_AT on. NOW is the watermark. From
# BLOCK on are the FILLED event times of the current block, sorted.
STARTED_AT, NOW, FILLED, BLOCK = range(4)
BLOCK_RECORDS = 255
# So that a burst which is far ahead of all other traffic does not make every card idle at once.
_LONGEST_STEP_MS = 2 * DAY_MS


def new_event_clock() -> Array:
    clock = np.zeros(BLOCK + BLOCK_RECORDS, np.int64)
    clock[[STARTED_AT, NOW]] = NEVER
    return clock


@inlined
def advance(clock: Array, time: int) -> None:
    """Adds one record's event time to the block, and moves the watermark if that fills it."""
    if clock[STARTED_AT] == NEVER:
        # The next midnight, so that all partitions of a new installation agree.
        clock[STARTED_AT] = (time // DAY_MS + 1) * DAY_MS
    position = BLOCK + clock[FILLED]
    while position > BLOCK and clock[position - 1] > time:
        clock[position] = clock[position - 1]
        position -= 1
    clock[position] = time
    clock[FILLED] += 1
    if clock[FILLED] == BLOCK_RECORDS:
        furthest = max(clock[NOW], clock[STARTED_AT]) + _LONGEST_STEP_MS
        clock[NOW] = max(clock[NOW], min(clock[BLOCK + BLOCK_RECORDS // 2] - MAX_AHEAD_MS, furthest))
        clock[FILLED] = 0


def complete_from(clock: Array, retention_ms: int) -> int:
    """Returns the time since which a card that the partition does not hold has made no payment there."""
    return max(int(clock[STARTED_AT]), int(clock[NOW]) - retention_ms)


def in_the_future(clock: Array, present_ms: int) -> bool:
    """Returns whether the event clock is further ahead than a payment may be dated, as in some older stored state."""
    return bool(max(clock[NOW], clock[STARTED_AT] - DAY_MS) > present_ms + MAX_AHEAD_MS)


def resumed(stored: Array, stored_retention_ms: int, retention_ms: int, present_ms: int) -> Array:
    """Returns a restored watermark, capped at the present. If retention grew, expired history counts as missing."""
    clock = stored.copy()
    clock[NOW] = min(clock[NOW], present_ms)
    clock[BLOCK:] = clock[BLOCK:].clip(max=present_ms + MAX_AHEAD_MS)
    if stored[NOW] - stored_retention_ms > clock[NOW] - retention_ms:
        clock[STARTED_AT] = complete_from(stored, stored_retention_ms)
    return clock
