"""Rows kept as Parquet, in one folder for each day of event time."""

import logging
import os
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fraudstream_core.atomic import atomic_path
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.errors import BadFile, require_format
from fraudstream_schemas.time import DAY_MS, to_date

log = logging.getLogger(__name__)

ARCHIVE_FORMAT = 1
_FORMAT_KEY = b"fraudstream.format"
_CACHE_BYTES = 600 * 2**20
_MAX_PARTS = 16


class Archive:
    """Rows wait in memory until `flush`, whose number names the files that it writes.

    The file `N-M.parquet` holds flushes N to M of its day. Opening the archive as of a flush discards
    all later ones, so its owner can make a flush count by recording the number in one atomic write.
    """

    def __init__(self, folder: Path, time_column: str, flushed: int | None = None) -> None:
        self._folder, self._time_column = folder, time_column
        self._parts: dict[int, list[Path]] = {}
        self._waiting: dict[int, list[pa.Table]] = defaultdict(list)
        self._cache: OrderedDict[int, pa.Table] = OrderedDict()
        self._changes: dict[int, int] = defaultdict(int)
        self._cached_bytes = self.buffered_bytes = 0
        self._rows_a_day: int | None = None
        self._unmergeable: set[int] = set()
        found = {day: list(day.glob("[0-9]*.parquet")) for day in folder.glob("????-??-??")}
        # A crash leaves at most one flush unrecorded. More means that the record is lost, not that the files are spare.
        if flushed is not None and any(_span(part)[1] > flushed + 1 for parts in found.values() for part in parts):
            raise BadFile(f"The archive {folder} is newer than its journal. Restore the two from the same backup.")
        for day_folder, parts in found.items():
            kept = _outermost([part for part in parts if flushed is None or _span(part)[1] <= flushed])
            if kept:
                self._parts[int(np.datetime64(day_folder.name, "ms").astype(np.int64))] = kept
            for part in set(parts).difference(kept) if flushed is not None else ():
                part.unlink()

    def add(self, rows: pa.RecordBatch | pa.Table) -> None:
        days, table = times_ms(rows, self._time_column) // DAY_MS * DAY_MS, pa.table(rows)
        distinct = np.unique(days).tolist()
        for day in distinct:
            self._waiting[day].append(table if len(distinct) == 1 else table.filter(days == day))
            self._changes[day] += 1
        self.buffered_bytes += table.nbytes

    def days(self) -> list[int]:
        return sorted(self._parts.keys() | self._waiting.keys())

    def restrict(self, days: Iterable[int], rows_a_day: int) -> None:
        """For a reader that is short of time: only these days, and of each so many rows from its latest files."""
        self._parts, self._rows_a_day = {day: self._parts[day] for day in days}, rows_a_day

    def changes(self, day: int) -> int:
        """A number that grows whenever the day gains rows."""
        return self._changes.get(day, 0)

    def read(self, day: int) -> pa.Table:
        stored = [self._stored(day)] if day in self._parts else []
        return concatenated(stored + self._waiting.get(day, []))

    def where(self, column: str, value: str, days: Iterable[int]) -> Iterator[pa.Table]:
        """The stored rows with this value. Only that column is read of the files that have none."""
        for part in (part for day in days for part in self._parts.get(day, ())):
            # The retrainer may have merged it into another file just now.
            with suppress(FileNotFoundError):
                if pc.any(matching := pc.equal(_read(part, [column])[column], value)).as_py():
                    yield _read(part).filter(matching)

    def flush(self, number: int) -> None:
        for day, tables in list(self._waiting.items()):
            self._write(day, concatenated(tables), number, number)
            del self._waiting[day]
        self.buffered_bytes = 0

    def tidy(self) -> None:
        """Merges each day's small files into one. Call it only when every flush has been recorded."""
        for day, parts in self._parts.items():
            while len(parts) >= _MAX_PARTS and day not in self._unmergeable:
                # Leaving out a file larger than all after it keeps a row from being rewritten again and again.
                sizes = [part.stat().st_size for part in parts]
                first = next((i for i in range(len(parts) - 2) if sizes[i] <= sum(sizes[i + 1 :])), 0)
                small = parts[first:]
                try:
                    merged = concatenated(list(map(_read, small)))
                except (BadFile, pa.ArrowException) as error:
                    log.error("The archive's files of %s cannot be merged: %s", to_date(day), error)
                    self._unmergeable.add(day)
                    break
                self._write(day, merged, _span(small[0])[0], _span(small[-1])[1])
                del parts[first:-1]
                for part in small:
                    part.unlink()

    def future_days(self, now_ms: int, margin_ms: int) -> list[int]:
        """The stored days past the margin. Their files' own times count too, in case it is our clock that is wrong."""
        return [
            day
            for day, parts in self._parts.items()
            if day > now_ms + margin_ms and all(day > part.stat().st_mtime * 1000 + margin_ms for part in parts)
        ]

    def set_aside(self, day: int, folder: Path) -> None:
        """Moves the day's files out of the archive."""
        for part in self._parts.pop(day):
            os.renames(part, folder / self._folder.name / part.relative_to(self._folder))
        self._changes[day] += 1
        if day in self._cache:
            self._cached_bytes -= self._cache.pop(day).nbytes

    def forget_waiting(self, before_ms: int) -> None:
        """For a run that needs only recent days and keeps nothing."""
        for day in [day for day in self._waiting if day < before_ms]:
            self.buffered_bytes -= sum(table.nbytes for table in self._waiting.pop(day))

    def _write(self, day: int, table: pa.Table, first: int, last: int) -> None:
        path = self._folder / to_date(day) / f"{first:010}-{last:010}.parquet"
        with atomic_path(path) as draft:
            stamped = table.replace_schema_metadata({_FORMAT_KEY: str(ARCHIVE_FORMAT)})
            pq.write_table(stamped, draft, use_dictionary=False, compression="lz4")
        self._parts.setdefault(day, []).append(path)
        if day in self._cache:
            self._cached_bytes -= self._cache.pop(day).nbytes

    def _stored(self, day: int) -> pa.Table:
        if day not in self._cache:
            self._cache[day] = concatenated(_read_latest(self._parts[day], self._rows_a_day))
            self._cached_bytes += self._cache[day].nbytes
            while self._cached_bytes > _CACHE_BYTES and len(self._cache) > 1:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        self._cache.move_to_end(day)
        return self._cache[day]


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """A column that some tables lack, such as a feature declared later, is missing in their rows."""
    return pa.concat_tables(tables, promote_options="permissive")


def _read_latest(parts: list[Path], limit: int | None) -> list[pa.Table]:
    tables: list[pa.Table] = []
    for part in reversed(parts):
        if limit is None or limit > 0:
            tables.append(_read(part, limit=limit))
            limit = limit and limit - len(tables[-1])
    return tables[::-1]


def _read(part: Path, columns: list[str] | None = None, limit: int | None = None) -> pa.Table:
    try:
        file = pq.ParquetFile(part)
        stamp = int((file.schema_arrow.metadata or {})[_FORMAT_KEY])
        require_format(f"The archive file {part}", stamp, ARCHIVE_FORMAT)
        whole = limit is None or limit >= file.metadata.num_rows
        table = file.read(columns) if whole else pa.table(next(file.iter_batches(limit, columns=columns)))
    except (pa.ArrowInvalid, KeyError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise BadFile(f"The archive file {part} is damaged, or not ours: {error}") from error
    return table.replace_schema_metadata()


def _span(part: Path) -> tuple[int, int]:
    first, last = part.stem.split("-")
    return int(first), int(last)


def _outermost(parts: list[Path]) -> list[Path]:
    """Without the files that a merge had replaced but not yet deleted."""
    kept: list[Path] = []
    for part in sorted(parts, key=lambda part: (_span(part)[0], -_span(part)[1])):
        if not kept or _span(part)[1] > _span(kept[-1])[1]:
            kept.append(part)
    return kept
