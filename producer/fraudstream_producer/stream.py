"""A finite stream of rows in time order, whatever it came from."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

import numpy as np
import pyarrow as pa

from fraudstream_core.pan.masking import masked
from fraudstream_schemas.columns import Array, one_batch, slices, times_ms
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import to_ms

BATCH_ROWS = 65_536
_MAX_REASONS = 5


@dataclass
class SkippedRows:
    """The count of a file's rows that are not in its stream, and the reasons for the first few."""

    count: int = 0
    reasons: list[str] = field(default_factory=list)

    def add(self, count: int, reasons: Iterable[str]) -> None:
        self.count += count
        self.reasons += islice(map(masked, reasons), _MAX_REASONS - len(self.reasons))


@dataclass(frozen=True)
class Stream:
    """Transactions with their labels. `batches` yields them from the start, in the `ROWS` schema, at each call."""

    name: str
    times: Array
    batches: Callable[[], Iterator[pa.RecordBatch]]
    labelled: bool
    # Why each column that reaches no model was left out.
    left_out: dict[str, str] = field(default_factory=dict)
    skipped: SkippedRows = field(default_factory=SkippedRows)
    # What the user should know about how the file was read.
    notes: list[str] = field(default_factory=list)
    # The error message for a command that needs labels, if there are none.
    why_unlabelled: str = "The transactions have no labels"
    # The fields, and attributes as `attributes.NAME`, that the user has declared absent.
    absent: frozenset[str] = frozenset()
    # The fields that have a column, even if its cells are blank.
    fields: frozenset[str] = frozenset()
    # The field, or the attribute as `attributes.NAME`, that each of the file's columns is read as.
    sources: dict[str, str] = field(default_factory=dict)
    # The zone in which times without an offset were read.
    time_zone: str = "UTC"

    @classmethod
    def of(cls, name: str, rows: pa.RecordBatch) -> "Stream":
        """Sorts the rows by time, keeping their order among equal times."""
        if (np.diff(times_ms(rows)) < 0).any():
            rows = rows.take(np.argsort(times_ms(rows), kind="stable"))
        labelled = rows["is_fraud"].null_count < len(rows)
        return cls(name, times_ms(rows), lambda: slices(rows, BATCH_ROWS), labelled)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def span_ms(self) -> int:
        return int(self.times[-1] - self.times[0]) if len(self) else 0

    def rows_before(self, time_ms: int) -> int:
        return int(np.searchsorted(self.times, time_ms))

    def time_at_share(self, share: float) -> int:
        """The time from which at least `1 - share` of the rows remain."""
        row = int(len(self) * share)
        return int(self.times[row] if row < len(self) else self.times[-1] + 1)

    def parse_time(self, given: str) -> int:
        """Parses a date, a date and time, or a share of the rows such as `80%`, into milliseconds."""
        with suppress(ValueError):
            if not given.endswith("%"):
                return to_ms(datetime.fromisoformat(given))
            if 0 <= (percent := float(given[:-1])) <= 100:
                return self.time_at_share(percent / 100)
        raise BadSetting(f"{given!r} is neither a date like 2026-03-01 nor a share of the rows like 80%")

    def whole(self) -> pa.RecordBatch:
        return one_batch(pa.Table.from_batches(self.batches()))
