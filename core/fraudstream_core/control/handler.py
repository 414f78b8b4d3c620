"""The base of every state that is built from control records."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict

import pyarrow as pa

from fraudstream_schemas.control import Chunk, ControlRecord, Lists, join_chunks

log = logging.getLogger(__name__)


class ControlHandler(ABC):
    """Its state must depend only on the last record of each key, so that compaction cannot change it."""

    # The names of the blobs whose chunks it keeps begin with one of these.
    BLOB_PREFIXES: tuple[str, ...]

    def __init__(self) -> None:
        self._chunks = defaultdict[str, dict[int, Chunk]](dict)

    def apply(self, record: ControlRecord) -> None:
        if isinstance(record, Chunk) and record.blob.startswith(self.BLOB_PREFIXES):
            self._chunks[record.blob][record.index] = record
        try:
            self._apply(record)
        except (ValueError, KeyError, OSError, StopIteration, TypeError, pa.ArrowException) as error:
            log.error("The control record %s is ignored: %s", record.key, str(error) or "its data is damaged")

    def remove(self, key: str) -> None:
        """Applies a tombstone."""
        # The lists' keys are used again, so their chunks may belong to the next version.
        if (blob := key.rpartition("/")[0]) != Lists(0).blob:
            self._chunks.pop(blob, None)
        self._remove(key)

    @abstractmethod
    def prepare(self) -> None:
        """Does any slow loading, so that no transaction waits for it. Once the topic is read, it follows each poll."""

    @abstractmethod
    def _apply(self, record: ControlRecord) -> None: ...

    @abstractmethod
    def _remove(self, key: str) -> None: ...

    def _take_blob(self, name: str) -> bytes:
        return join_chunks(self._chunks.pop(name, {}).values())
