"""Finds an entity's payments in the archive: through the sorted copies, and directly in the files that they lack."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from threading import Event

import pyarrow as pa
import pyarrow.compute as pc
from filelock import Timeout

from fraudstream.console.db.database import console_folder
from fraudstream.console.entities import sorted_copies
from fraudstream.console.entities.archived_rows import (
    PAYMENT,
    column_of,
    newest_first,
    read_if_it_may_have,
    shown_schema,
)
from fraudstream.console.entities.sorted_copies import Source
from fraudstream.settings import Settings
from fraudstream_aggregator.features.entities import Entity
from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import TIME, times_ms
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS, to_ms

log = logging.getLogger(__name__)

END_OF_TIME_MS = 2**62
_LISTING_SECONDS, _RETRY_SECONDS = 3.0, 600.0


class PaymentLookup:
    def __init__(self, settings: Settings, known_entities: Callable[[], Mapping[str, Entity]]) -> None:
        self._home, self._folder = DataDir(settings.home), console_folder(settings) / "sorted"
        self._known_entities = known_entities
        self._sources: dict[Source, Path] = {}
        self._stale_at = 0.0

    def entities(self) -> dict[str, Entity]:
        """Returns all that can be looked up, by name."""
        return {**self._known_entities(), "payment": PAYMENT}

    def latest(self, entity: Entity, value: str, limit: int, before_ms: int = END_OF_TIME_MS) -> pa.Table:
        """Returns the value's latest archived payments, newest first."""
        try:
            with suppress(FileNotFoundError):
                if time.monotonic() < self._stale_at:
                    return self._latest(self._sources, entity, value, limit, before_ms)
            return self._latest(self._list_archive(), entity, value, limit, before_ms)
        except (OSError, pa.ArrowInvalid) as error:
            log.warning("The archive cannot be searched: %s", error)
            raise BadFile("The archive cannot be read. The console's log says why.") from error

    def keep_sorted(self, stop: Event) -> None:
        """Updates the copies until `stop` is set, resting after each step for as long as it took."""
        while not stop.is_set():
            began, pause = time.monotonic(), _LISTING_SECONDS
            try:
                # A file has just been merged away, or another console is at work.
                with suppress(FileNotFoundError, Timeout):
                    pause = 0 if self.sort_more() else pause
            except (OSError, pa.ArrowException) as error:
                log.warning("The archive cannot be sorted, so the pages of entities will be slow: %s", error)
                pause = _RETRY_SECONDS
            stop.wait(time.monotonic() - began + pause)

    def sort_more(self) -> bool:
        """Writes one missing copy. Returns False if there is none."""
        return sorted_copies.write_next_copy(self._folder, self._distinct_entities(), self._list_archive())

    def _latest(
        self, sources: Mapping[Source, Path], entity: Entity, value: str, limit: int, before_ms: int
    ) -> pa.Table:
        entities, copies = self._distinct_entities(), sorted_copies.valid_copies(self._folder, entity, sources)
        is_wanted = (pc.field(column_of(entity)) == value) & (pc.field("event_time") < pa.scalar(before_ms, TIME))
        # How to read each row group or file that may have the value, after the latest time that it can hold.
        places: list[tuple[int, Callable[[], Iterable[pa.Table]]]] = [
            (latest_ms, partial(copy.read, group))
            for copy in copies
            for latest_ms, group in copy.row_groups(value, before_ms)
        ]
        for source in sorted_copies.uncovered(sources, copies):
            places.append((_end_of(source.day), partial(read_if_it_may_have, sources[source], entity, value, entities)))
        found = shown_schema(entities).empty_table()
        for latest_ms, read in sorted(places, key=lambda each: -each[0]):
            if len(found) == limit and times_ms(found)[-1] > latest_ms:
                break
            if matching := [rows for part in read() if len(rows := part.filter(is_wanted))]:
                found = newest_first(concatenated([found, *matching]))[:limit]
        return found

    def _distinct_entities(self) -> list[Entity]:
        return list(dict.fromkeys(self.entities().values()))

    def _list_archive(self) -> dict[Source, Path]:
        self._sources = sources = sorted_copies.list_sources(self._home.history(0).transactions.files())
        self._stale_at = time.monotonic() + 2 * _LISTING_SECONDS
        return sources


def _end_of(day: str) -> int:
    return to_ms(datetime.fromisoformat(f"{day}T00:00Z")) + DAY_MS
