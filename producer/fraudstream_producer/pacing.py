"""When each transaction of a replay is due."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.time import SECOND_MS

_STEP_SECONDS = 0.005


class Pace:
    """Paces a replay at `rate` transactions a second, or at `speed` times real time, or with neither at full speed."""

    def __init__(self, rate: float | None = None, speed: float | None = None) -> None:
        self._rate, self._speed = rate, speed
        self._sent = 0
        self._first_ms: int | None = None

    def schedule(self, batch: pa.RecordBatch) -> Iterator[tuple[float, pa.RecordBatch]]:
        """Yields slices of the batch, each with the seconds after the start at which it is due."""
        if not len(times := times_ms(batch)):
            return
        if self._first_ms is None:
            self._first_ms = int(times[0])
        due = np.zeros(len(batch))
        if self._rate:
            due = (self._sent + np.arange(len(batch))) / self._rate
        elif self._speed:
            due = (times - self._first_ms) / SECOND_MS / self._speed
        self._sent += len(batch)
        steps = np.flatnonzero(np.diff(due // _STEP_SECONDS)) + 1
        for start, stop in pairwise([0, *steps.tolist(), len(batch)]):
            yield float(due[stop - 1]), batch.slice(start, stop - start)
