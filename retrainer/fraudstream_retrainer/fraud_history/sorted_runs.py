"""A table of integers that only grows, in which adding a row and finding a key both take logarithmic time."""

from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import read_only
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import Array

KEY, TIME = 0, 1
_EARLIEST, _LATEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
# A run of this size is merged no further, and moves from memory to a temporary file.
_FULL_RUN_BYTES = 16 * 2**20


class _Run(NamedTuple):
    rows: Array
    first_ms: int
    last_ms: int


class SortedRuns:
    """Rows in a few runs that are each sorted by key and time, as in a log-structured merge tree.

    Rows of one key and time stay in the order in which they were added.
    """

    def __init__(self, columns: int, folder: Path | None = None) -> None:
        self._empty, self._folder = np.empty((0, columns), np.int64), folder
        self._runs: list[_Run] = []
        self._unsorted: list[Array] = []
        self._unsorted_bytes = 0

    def add(self, rows: Array) -> None:
        if len(rows):
            self._unsorted.append(rows)
            self._unsorted_bytes += rows.nbytes
        if self._unsorted_bytes >= _FULL_RUN_BYTES:
            self._sort()

    def find(self, keys: Array, from_ms: int = _EARLIEST, until_ms: int = _LATEST) -> Array:
        """Returns the rows of these distinct keys in a span of time, in order of key and time."""
        found = [_find(run.rows, keys, from_ms, until_ms) for run in self._overlapping(from_ms, until_ms)]
        return _sorted(np.concatenate([self._empty, *found]))

    def count(self, keys: Array, from_ms: Array, until_ms: Array) -> Array:
        """Returns each key's number of rows in its own span of time."""
        counts = np.zeros(len(keys), np.int64)
        for run in self._overlapping(from_ms.min(), until_ms.max()) if len(keys) else ():
            _count(run.rows, keys, from_ms, until_ms, counts)
        return counts

    def keys_where(self, column: int, from_ms: int) -> Array:
        """Returns the distinct keys of the rows from this time on in which a column is not 0."""
        runs = (run.rows for run in self._overlapping(from_ms, _LATEST))
        keys = (rows[(rows[:, column] != 0) & (rows[:, TIME] >= from_ms), KEY] for rows in runs)
        return np.unique(np.concatenate([self._empty[:, KEY], *keys]))

    def drop_before(self, time_ms: int) -> None:
        """Frees the runs that hold nothing from this time on."""
        self._runs = [run for run in self._runs if run.last_ms >= time_ms]

    def _overlapping(self, from_ms: int, until_ms: int) -> list[_Run]:
        if self._unsorted:
            self._sort()
        return [run for run in self._runs if run.last_ms >= from_ms and run.first_ms < until_ms]

    def _sort(self) -> None:
        rows = _sorted(np.concatenate(self._unsorted))
        self._unsorted, self._unsorted_bytes = [], 0
        while self._runs and self._runs[-1].rows.nbytes < min(_FULL_RUN_BYTES, 2 * rows.nbytes):
            rows = _merge(self._runs.pop().rows, rows)
        if rows.nbytes >= _FULL_RUN_BYTES:
            rows = _on_disk(rows, self._folder)
        self._runs.append(_Run(read_only(rows), int(rows[:, TIME].min()), int(rows[:, TIME].max())))


def _on_disk(rows: Array, folder: Path | None) -> Array:
    """Returns the rows mapped from a file that is already deleted. Unlike NumPy's, Arrow's map keeps no descriptor."""
    with NamedTemporaryFile(dir=folder, prefix=".run-") as file:
        file.write(rows.data)
        file.flush()
        with pa.memory_map(file.name) as mapped:
            return np.frombuffer(mapped.read_buffer(), np.int64).reshape(rows.shape)


def _sorted(rows: Array) -> Array:
    return rows[np.lexsort((rows[:, TIME], rows[:, KEY]))]


@inlined
def _first_from(rows: Array, key: int, time_ms: int) -> int:
    """Returns the position of the first row that is not before this key and time."""
    low, high = 0, len(rows)
    while low < high:
        middle = (low + high) // 2
        if rows[middle, KEY] < key or (rows[middle, KEY] == key and rows[middle, TIME] < time_ms):
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def _find(rows: Array, keys: Array, from_ms: int, until_ms: int) -> Array:
    found = []
    for key in keys:
        row = _first_from(rows, key, from_ms)
        while row < len(rows) and rows[row, KEY] == key and rows[row, TIME] < until_ms:
            found.append(row)
            row += 1
    return rows[np.array(found, np.int64)]


@kernel
def _count(rows: Array, keys: Array, from_ms: Array, until_ms: Array, counts: Array) -> None:
    for each, key in enumerate(keys):
        first = _first_from(rows, key, from_ms[each])
        if first < len(rows) and rows[first, KEY] == key:
            counts[each] += _first_from(rows, key, until_ms[each]) - first


@kernel
def _merge(older: Array, newer: Array) -> Array:
    merged, old, new = np.empty((len(older) + len(newer), older.shape[1]), np.int64), 0, 0
    for row in range(len(merged)):
        is_old = new == len(newer) or (
            old < len(older) and (older[old, KEY], older[old, TIME]) <= (newer[new, KEY], newer[new, TIME])
        )
        for column in range(merged.shape[1]):
            merged[row, column] = older[old, column] if is_old else newer[new, column]
        old, new = old + is_old, new + (not is_old)
    return merged
