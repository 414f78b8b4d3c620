"""Keeps a file's parsed rows on disk, and sorts them there by time."""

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
    """Batches in numbered buckets, in a file with no name: no other user can open it, and no crash leaves it behind."""

    def __init__(self) -> None:
        self._file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._buckets: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self.size = 0

    def add(self, rows: pa.RecordBatch, bucket: int = 0) -> None:
        length = self._file.write(rows.serialize())
        self._file.flush()
        self._buckets[bucket].append((length, self.size))
        self.size += length

    def batches(self, bucket: int = 0) -> Iterator[pa.RecordBatch]:
        for length, start in self._buckets[bucket]:
            yield pa.ipc.read_record_batch(pa.py_buffer(os.pread(self._file.fileno(), length, start)), ROWS)


def in_time_order(batches: Batches, times: Array, size: int) -> tuple[Batches, Array]:
    """Sorts the rows stably by time, in buckets that each fit in memory. Returns the sorted batches and times."""
    if (times[:-1] <= times[1:]).all():
        return batches, times
    count, order = size // SORT_BYTES + 1, np.argsort(times, kind="stable")
    buckets = np.empty(len(times), np.int32)
    for bucket, indices in enumerate(np.array_split(order, count)):
        buckets[indices] = bucket
    spool, start = Spool(), 0
    for rows in batches():
        own = buckets[start : (start := start + len(rows))]
        grouped = rows.take(np.argsort(own, kind="stable"))
        for bucket, (first, end) in enumerate(pairwise([0, *np.bincount(own).cumsum()])):
            if end > first:
                spool.add(grouped[first:end], bucket)

    def ordered() -> Iterator[pa.RecordBatch]:
        for bucket in range(min(count, len(times))):
            rows = pa.concat_batches(list(spool.batches(bucket)))
            yield from slices(rows.take(np.argsort(times_ms(rows), kind="stable")), BATCH_ROWS)

    return ordered, times[order]
