"""Keeps copies of a few columns of the archive, each sorted by one entity.

The archive is in the order of arrival. In a sorted copy, Parquet's statistics lead to the row groups of one value.
A copy names the files that it was made from, and counts only while all of them are unchanged.
"""

import hashlib
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock

from fraudstream.console.entities.archived_rows import column_of, read_file, shown_schema
from fraudstream_aggregator.features.entities import Entity
from fraudstream_core.atomic import atomic_path
from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_schemas.columns import Array, times_ms

log = logging.getLogger(__name__)

# The column that a copy is sorted by: the fingerprint of the entity's value.
_KEY = "key"
_BOUNDED = [_KEY, "event_time"]
_COPY_ROWS, _ROW_GROUP_ROWS = 1_000_000, 4_096
# Up to this much is quick to read without a copy.
_FEW_ROWS, _FEW_FILES = 20_000, 16


class Source(NamedTuple):
    """One version of a file of the archive."""

    day: str
    name: str
    modified_ns: int
    rows: int


class Copy(NamedTuple):
    path: Path
    sources: frozenset[Source]
    footer: pq.FileMetaData
    # For each row group, from its statistics: the lowest and highest key, and the earliest and latest time.
    bounds: Array

    def row_groups(self, value: str, before_ms: int) -> list[tuple[int, int]]:
        """Returns the row groups that may have the value before this time, each after its latest time."""
        key, (lowest, highest, earliest, latest) = fingerprints(pa.array([value]))[0], self.bounds.T
        chosen = np.flatnonzero((lowest <= key) & (key <= highest) & (earliest < before_ms))
        return list(zip(latest[chosen].tolist(), chosen.tolist(), strict=True))

    def read(self, row_group: int) -> list[pa.Table]:
        with pq.ParquetFile(self.path, metadata=self.footer) as file:
            return [file.read_row_group(row_group, self.footer.schema.names[:-1], use_threads=False)]


def list_sources(files: Iterable[Path]) -> dict[Source, Path]:
    sources = {}
    for path in files:
        with suppress(FileNotFoundError):
            modified_ns = path.stat().st_mtime_ns
            if rows := _count_rows(path, modified_ns):
                sources[Source(path.parent.name, path.name, modified_ns, rows)] = path
    return sources


def valid_copies(folder: Path, entity: Entity, sources: Mapping[Source, Path]) -> list[Copy]:
    """Returns the entity's copies whose sources are unchanged, without those that a larger one has replaced."""
    found = (_open(path, path.stat().st_mtime_ns) for path in folder.glob(f"{_digest(entity.fields)}-*.parquet"))
    valid = [copy for copy in found if copy and copy.sources <= sources.keys()]
    return [copy for copy in valid if not any(copy.sources < other.sources for other in valid)]


def uncovered(sources: Iterable[Source], copies: Iterable[Copy]) -> list[Source]:
    """Returns the files that are in no copy, latest first."""
    return sorted(set(sources).difference(*(copy.sources for copy in copies)), reverse=True)


def write_next_copy(folder: Path, entities: Sequence[Entity], sources: Mapping[Source, Path]) -> bool:
    """Deletes the outdated copies, and writes one that is missing. Returns False if none is."""
    folder.mkdir(exist_ok=True)
    # Consoles that share a home take turns.
    with FileLock(folder / "lock", timeout=0):
        copies = {entity: valid_copies(folder, entity, sources) for entity in entities}
        current = {copy.path for each in copies.values() for copy in each}
        for path in folder.glob("*.parquet"):
            if path not in current:
                path.unlink()
        for entity in entities:
            if chosen := _next_sources(sources, copies[entity], set(map(column_of, entities))):
                _write(folder, entity, entities, {source: sources[source] for source in sorted(chosen)})
                return True
    return False


def _next_sources(sources: Collection[Source], copies: Sequence[Copy], columns: set[str]) -> Collection[Source]:
    """Chooses the files for an entity's next copy, if it needs one."""
    latest_day, waiting = max((source.day for source in sources), default=""), uncovered(sources, copies)
    # The retrainer still merges the latest day's files, so a copy of one of those holds no other.
    if large := [source for source in waiting if source.day == latest_day and source.rows > _FEW_ROWS]:
        return large[:1]
    waiting = [source for source in waiting if source.day < latest_day]
    small = [each.sources for each in copies if _rows(each.sources) < _COPY_ROWS and max(each.sources).day < latest_day]
    if len(waiting) > _FEW_FILES or _rows(waiting) > _FEW_ROWS or len(small) > 1:
        chosen: set[Source] = set()
        for more in (*small, *({source} for source in waiting)):
            if _rows(chosen := chosen | more) >= _COPY_ROWS:
                break
        return chosen
    return next((copy.sources for copy in copies if columns.difference(copy.footer.schema.names)), ())


def _write(folder: Path, entity: Entity, entities: Sequence[Entity], sources: Mapping[Source, Path]) -> None:
    path, made_from = (
        folder / f"{_digest(entity.fields)}-{_digest([*sources])}.parquet",
        msgspec.json.encode([*sources]),
    )
    schema = shown_schema(entities).append(pa.field(_KEY, pa.int64())).with_metadata({"sources": made_from})
    options = {"compression": "zstd", "use_dictionary": False, "write_statistics": _BOUNDED}
    with atomic_path(path) as draft, pq.ParquetWriter(draft, schema, **options) as writer:
        for rows in _runs(part for file in sources.values() for part in read_file(file, entities)):
            keys = fingerprints(rows[column_of(entity)])
            order = np.lexsort((-times_ms(rows), keys))
            if len(order := order[keys[order] != ABSENT]):
                writer.write_table(rows.append_column(_KEY, [keys]).take(order), _ROW_GROUP_ROWS)


def _runs(parts: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Joins tables into runs that are small enough to sort in memory."""
    run, rows = list[pa.Table](), 0
    for part in parts:
        run.append(part)
        if (rows := rows + len(part)) >= 1.5 * _COPY_ROWS:
            yield pa.concat_tables(run)
            run, rows = [], 0
    if run:
        yield pa.concat_tables(run)


def _rows(sources: Iterable[Source]) -> int:
    return sum(source.rows for source in sources)


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]


@lru_cache(maxsize=100_000)
def _count_rows(path: Path, _modified_ns: int) -> int:
    try:
        return int(pq.read_metadata(path).num_rows)
    except pa.ArrowInvalid as error:
        log.warning("The pages of entities leave out the archive's file %s, which is damaged: %s", path, error)
        return 0


@lru_cache(maxsize=512)
def _open(path: Path, _modified_ns: int) -> Copy | None:
    """Reads a copy's footer. Returns None for a damaged copy, which is then deleted and written again."""
    with suppress(pa.ArrowInvalid):
        footer = pq.read_metadata(path)
        columns = [footer.schema.names.index(name) for name in _BOUNDED]
        statistics = [
            footer.row_group(group).column(at).statistics for group in range(footer.num_row_groups) for at in columns
        ]
        bounds = np.array([(each.min_raw, each.max_raw) for each in statistics], np.int64).reshape(-1, 4)
        return Copy(path, msgspec.json.decode(footer.metadata[b"sources"], type=frozenset[Source]), footer, bounds)
    return None
