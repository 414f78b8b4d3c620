"""Rows kept as Parquet, in one folder for each day of event time."""

import logging
import os
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fraudstream_core.atomic import atomic_path
from fraudstream_schemas.columns import times_ms, with_new_fields
from fraudstream_schemas.errors import BadFile, require_format
from fraudstream_schemas.time import DAY_MS, to_date

log = logging.getLogger(__name__)

ARCHIVE_FORMAT = 1
_FORMAT_KEY = b"fraudstream.format"
_CACHE_BYTES = 600 * 2**20
_MAX_PARTS = 16


class Archive:
    """Buffers rows in memory until `flush`, whose number names the files that it writes.

    The file `N-M.parquet` holds flushes N to M of its day. Opening the archive with `flushed` deletes all later
    flushes, so its owner commits a flush by recording the number in one atomic write.
    """

    def __init__(self, folder: Path, time_column: str, flushed: int | None = None) -> None:
        self._folder, self._time_column = folder, time_column
        self._parts: dict[int, list[Path]] = {}
        self._buffered: dict[int, list[pa.Table]] = defaultdict(list)
        self._cache: OrderedDict[int, tuple[pa.Table, int]] = OrderedDict()
        self._revisions: dict[int, int] = defaultdict(int)
        self.buffered_bytes = 0
        self._rows_a_day: int | None = None
        self._unmergeable: set[int] = set()
        found = {day: list(day.glob("[0-9]*.parquet")) for day in folder.glob("????-??-??")}
        # A crash leaves at most one flush unrecorded. More means that the record is lost, not that the files are spare.
        last_flushes = (_flush_range(part)[1] for parts in found.values() for part in parts)
        if flushed is not None and any(last > flushed + 1 for last in last_flushes):
            raise BadFile(f"The archive {folder} is newer than its journal. Restore the two from the same backup.")
        for day_folder, parts in found.items():
            kept = _without_merged([part for part in parts if flushed is None or _flush_range(part)[1] <= flushed])
            if kept:
                self._parts[int(np.datetime64(day_folder.name, "ms").astype(np.int64))] = kept
            for part in set(parts).difference(kept) if flushed is not None else ():
                part.unlink()

    def add(self, rows: pa.RecordBatch | pa.Table) -> None:
        days, table = times_ms(rows, self._time_column) // DAY_MS * DAY_MS, pa.table(rows)
        distinct = np.unique(days).tolist()
        for day in distinct:
            self._buffered[day].append(table if len(distinct) == 1 else table.filter(days == day))
            self._revisions[day] += 1
        self.buffered_bytes += table.nbytes

    def days(self) -> list[int]:
        return sorted(self._parts.keys() | self._buffered.keys())

    def files(self) -> list[Path]:
        return [part for parts in self._parts.values() for part in parts]

    def restrict(self, days: Iterable[int], rows_a_day: int) -> None:
        """Limits reads to these days, and to this many rows from each day's latest files."""
        self._parts, self._rows_a_day = {day: self._parts[day] for day in days}, rows_a_day

    def revision(self, day: int) -> int:
        """Returns a number that grows whenever the day's rows change, for use in cache keys."""
        return self._revisions.get(day, 0)

    def read(self, day: int) -> pa.Table:
        stored = [self._stored(day)] if day in self._parts else []
        return concatenated(stored + self._buffered.get(day, []))

    def scan(self, from_ms: int, columns: Collection[str]) -> Iterator[pa.Table]:
        """Yields each day's rows from this time's day on, with those of these columns that it has, and caches none."""
        for day in (day for day in self.days() if day + DAY_MS > from_ms):
            try:
                tables = [_read(part, list(columns)) for part in self._parts.get(day, ())]
            except BadFile as error:
                log.error("The rows of %s are left out: %s", to_date(day), error)
                continue
            tables += self._buffered.get(day, ())
            yield concatenated(
                [each.select([name for name in each.column_names if name in columns]) for each in tables]
            )

    def where(self, column: str, value: str, days: Iterable[int]) -> Iterator[pa.Table]:
        """Yields the stored rows whose column has this value. Files without a match have only that column read."""
        for part in (part for day in days for part in self._parts.get(day, ())):
            # The retrainer may have merged it into another file just now.
            with suppress(FileNotFoundError):
                if pc.any(matching := pc.equal(_read(part, [column])[column], value)).as_py():
                    yield _read(part).filter(matching)

    def flush(self, number: int) -> None:
        for day, tables in list(self._buffered.items()):
            self._write(day, concatenated(tables), number, number)
            del self._buffered[day]
        self.buffered_bytes = 0

    def compact(self) -> None:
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
                self._write(day, merged, _flush_range(small[0])[0], _flush_range(small[-1])[1])
                del parts[first:-1]
                for part in small:
                    part.unlink()

    def future_days(self, now_ms: int, margin_ms: int) -> list[int]:
        """Returns the days over `margin_ms` ahead of now and of their files' own times, in case our clock is slow."""
        return [
            day
            for day, parts in self._parts.items()
            if day > now_ms + margin_ms and all(day > part.stat().st_mtime * 1000 + margin_ms for part in parts)
        ]

    def set_aside(self, day: int, folder: Path) -> None:
        """Moves the day's files out of the archive."""
        for part in self._parts.pop(day):
            os.renames(part, folder / self._folder.name / part.relative_to(self._folder))
        self._revisions[day] += 1
        self._cache.pop(day, None)

    def drop_buffered(self, before_ms: int) -> None:
        """Discards the unflushed rows of earlier days, for an offline run that never flushes."""
        for day in [day for day in self._buffered if day < before_ms]:
            self.buffered_bytes -= sum(table.nbytes for table in self._buffered.pop(day))

    def _write(self, day: int, table: pa.Table, first: int, last: int) -> None:
        path = self._folder / to_date(day) / f"{first:010}-{last:010}.parquet"
        write_parquet(path, table.replace_schema_metadata({_FORMAT_KEY: str(ARCHIVE_FORMAT)}))
        self._parts.setdefault(day, []).append(path)
        self._cache.pop(day, None)

    def _stored(self, day: int) -> pa.Table:
        if day not in self._cache:
            table = concatenated(_read_latest(self._parts[day], self._rows_a_day))
            self._cache[day] = table, table.nbytes
            while len(self._cache) > 1 and sum(size for _, size in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        self._cache.move_to_end(day)
        return self._cache[day][0]


def concatenated(tables: list[pa.Table]) -> pa.Table:
    """Concatenates tables. A column that some lack, such as a feature declared later, is null in their rows."""
    return pa.concat_tables(tables, promote_options="permissive")


def upgraded(table: pa.Table) -> pa.Table:
    """Gives stored transactions the fields that were added since, as nulls. Any other table stays as it is."""
    names = table.schema.names
    return with_new_fields(table, names) if "attributes" in names else table


def write_parquet(path: Path, table: pa.Table) -> None:
    with atomic_path(path) as temporary:
        pq.write_table(table, temporary, use_dictionary=False, compression="lz4")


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
        format_version = int((file.schema_arrow.metadata or {})[_FORMAT_KEY])
        require_format(f"The archive file {part}", format_version, ARCHIVE_FORMAT)
        whole = limit is None or limit >= file.metadata.num_rows
        table = file.read(columns) if whole else pa.table(next(file.iter_batches(limit, columns=columns)))
    except (pa.ArrowInvalid, KeyError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise BadFile(f"The archive file {part} is damaged, or not ours: {error}") from error
    return upgraded(table).replace_schema_metadata()


def _flush_range(part: Path) -> tuple[int, int]:
    first, last = part.stem.split("-")
    return int(first), int(last)


def _without_merged(parts: list[Path]) -> list[Path]:
    """Returns the files without those that a merge had replaced but not yet deleted."""
    kept: list[Path] = []
    for part in sorted(parts, key=lambda part: (_flush_range(part)[0], -_flush_range(part)[1])):
        if not kept or _flush_range(part)[1] > _flush_range(kept[-1])[1]:
            kept.append(part)
    return kept
