"""Keeps what the follower has made of one partition's records, by offset, for the worker to read."""

from collections import deque
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array


class _Chunk(NamedTuple):
    offsets: Array
    values: Array
    partial: Array


class PartitionResults:
    """Holds the results of the offsets from `start` to `stop`."""

    def __init__(self, start: int) -> None:
        self.start, self.stop = start, -1
        self._chunks = deque[_Chunk]()

    def add(self, offsets: Array, values: Array, partial: Array) -> None:
        self._chunks.append(_Chunk(offsets, values, partial))
        self.drop_before(self.start)

    def drop_before(self, offset: int) -> None:
        self.start = max(self.start, offset)
        while self._chunks and self._chunks[0].offsets[-1] < self.start:
            self._chunks.popleft()

    def rows_from(self, offset: int) -> int:
        """Returns at most how many rows it holds from this offset on."""
        return max(0, self.stop - max(offset, self.start))

    def read(self, offsets: Array, values: Array, partial: Array) -> None:
        """Copies the results of these ascending offsets. Those of an offset that it lacks are left as they are."""
        for chunk in reversed(self._chunks):
            if chunk.offsets[-1] < offsets[0]:
                return
            if chunk.offsets[0] <= offsets[-1]:
                indices = chunk.offsets.searchsorted(offsets).clip(max=len(chunk.offsets) - 1)
                found = np.flatnonzero(chunk.offsets[indices] == offsets)
                values[:, found], partial[found] = chunk.values[:, indices[found]], chunk.partial[indices[found]]


class DecodedRows:
    """Holds decoded transactions until the worker has passed them, which spares it a second decoding."""

    def __init__(self) -> None:
        self._chunks = deque[tuple[Array, pa.RecordBatch]]()

    def add(self, offsets: Array, rows: pa.RecordBatch) -> None:
        self._chunks.append((offsets, rows))

    def take(self, offsets: range) -> list[pa.RecordBatch]:
        """Returns the rows that it has among these offsets, and forgets those before them."""
        while self._chunks and self._chunks[0][0][-1] < offsets.start:
            self._chunks.popleft()
        reached = takewhile(lambda chunk: chunk[0][0] < offsets.stop, self._chunks)
        return [rows[slice(*held.searchsorted([offsets.start, offsets.stop]))] for held, rows in reached]
