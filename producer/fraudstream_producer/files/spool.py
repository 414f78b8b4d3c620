"""Rows kept on disk, and sorted there."""

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from fraudstream_producer.stream import BATCH_ROWS
from fraudstream_schemas.columns import ROWS, Array, slices, times_ms

Batches = Callable[[], Iterator[pa.RecordBatch]]

SORT_BYTES = 64 * 2**20


class Spool:
    """Shelves of batches in a file that has no name: no other user can open it, and no crash leaves it behind."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._shelves: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.size = 0

    def add(self, rows: pa.RecordBatch, shelf: int = 0) -> None:
        length = self._file.write(rows.serialize())
        self._file.flush()
        self._shelves[shelf].append((length, self.size))
        self.size += length

    def batches(self, shelf: int = 0) -> Iterator[pa.RecordBatch]:
        for length, start in self._shelves[shelf]:
            yield pa.ipc.read_record_batch(pa.py_buffer(os.pread(self._file.fileno(), length, start)), ROWS)


def in_time_order(batches: Batches, times: Array, size: int) -> tuple[Batches, Array]:
    """Deals the rows onto shelves by rank, each small enough to sort in memory. Equal times keep their order."""
    if (times[:-1] <= times[1:]).all():
        return batches, times
    count, order = size // SORT_BYTES + 1, np.argsort(times, kind="stable")
    shelves = np.empty(len(times), np.int32)
    for shelf, places in enumerate(np.array_split(order, count)):
        shelves[places] = shelf
    spool, start = Spool(), 0
    for rows in batches():
        own = shelves[start : (start := start + len(rows))]
        dealt = rows.take(np.argsort(own, kind="stable"))
        for shelf, (first, end) in enumerate(pairwise([0, *np.bincount(own).cumsum()])):
            if end > first:
                spool.add(dealt[first:end], shelf)

    def ordered() -> Iterator[pa.RecordBatch]:
        for shelf in range(min(count, len(times))):
            rows = pa.concat_batches(list(spool.batches(shelf)))
            yield from slices(rows.take(np.argsort(times_ms(rows), kind="stable")), BATCH_ROWS)

    times = times[order]
    return ordered, times
