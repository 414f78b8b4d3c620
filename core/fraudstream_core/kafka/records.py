"""What a transport reads and writes: batches of records, as columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import Array, to_numpy

# The type of keys, values and headers. A batch of large records can pass the 2 GB that `pa.binary()` holds.
BYTES = pa.large_binary()


class TopicPartition(NamedTuple):
    topic: str
    partition: int


class Commit(NamedTuple):
    """A consumer group's committed offset, with the text that was committed beside it."""

    offset: int
    metadata: str = ""


class Record(NamedTuple):
    """One row of an `InputBatch`, for topics whose records are few."""

    topic: str
    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    headers: Mapping[str, bytes | None]


@dataclass(frozen=True)
class InputBatch:
    """Records of one topic. Each partition's are in order of offset."""

    topic: str
    partitions: Array
    offsets: Array
    timestamps_ms: Array
    keys: pa.Array
    values: pa.Array
    # A column for each name in `headers.READ` that any record has.
    headers: Mapping[str, pa.Array]

    @classmethod
    def of(cls, topic: str, records: Sequence[Record] = ()) -> "InputBatch":
        numbers = np.array([(each.partition, each.offset, each.timestamp_ms) for each in records], np.int64)
        partitions, offsets, timestamps_ms = numbers.reshape(-1, 3).T
        keys, values = (
            pa.array([each.key for each in records], BYTES),
            pa.array([each.value for each in records], BYTES),
        )
        names = {name for each in records for name in each.headers}
        headers = {name: pa.array([each.headers.get(name) for each in records], BYTES) for name in names}
        return cls(topic, partitions, offsets, timestamps_ms, keys, values, headers)

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Record]:
        rows = zip(*map(to_list, self.headers.values()), strict=True)
        headers = (dict(zip(self.headers, row, strict=True)) for row in rows) if self.headers else repeat({})
        numbers = self.partitions.tolist(), self.offsets.tolist(), self.timestamps_ms.tolist()
        return map(Record, repeat(self.topic), *numbers, to_list(self.keys), to_list(self.values), headers)

    def take(self, rows: Array) -> "InputBatch":
        numbers = self.partitions[rows], self.offsets[rows], self.timestamps_ms[rows]
        headers = {name: column.take(rows) for name, column in self.headers.items()}
        return InputBatch(self.topic, *numbers, self.keys.take(rows), self.values.take(rows), headers)

    def by_partition(self) -> "InputBatch":
        """The same records, sorted by partition."""
        is_sorted = (self.partitions[1:] >= self.partitions[:-1]).all()
        return self if is_sorted else self.take(np.argsort(self.partitions, kind="stable"))

    def before(self, stops: Mapping[int, int]) -> "InputBatch":
        """Without the records at or after a partition's stop offset."""
        late = np.zeros(len(self), bool)
        for partition, stop in stops.items():
            late |= (self.partitions == partition) & (self.offsets >= stop)
        return self.take(np.flatnonzero(~late)) if late.any() else self

    def offset_ranges(self) -> dict[int, range]:
        """For each partition, from its first offset here to the one after its last."""
        offsets = {each: self.offsets[self.partitions == each] for each in np.unique(self.partitions).tolist()}
        return {partition: range(each[0], each[-1] + 1) for partition, each in offsets.items()}


class Records(NamedTuple):
    """Records to send to one topic. Without `partitions`, the keys choose them. A column may be read twice."""

    topic: str
    values: Sequence[bytes | None] | pa.Array
    keys: Iterable[str | None] | pa.Array | None = None
    partitions: Iterable[int] | None = None
    headers: dict[str, str] | None = None
    # By default the present. Only records with keys and partitions can have them.
    timestamps_ms: Sequence[int] | None = None

    @property
    def are_columns(self) -> bool:
        """Whether they are just Arrow columns of values and keys, which a transaction sends without a step for each."""
        extras = self.partitions or self.headers or self.timestamps_ms
        return isinstance(self.values, pa.Array) and isinstance(self.keys, pa.Array) and not extras

    def as_objects(self) -> "Records":
        """The same records, with lists in place of Arrow columns."""
        values = to_list(self.values.cast(BYTES)) if isinstance(self.values, pa.Array) else self.values
        return self._replace(values=values, keys=to_list(self.keys) if isinstance(self.keys, pa.Array) else self.keys)


@dataclass
class OutputBatch:
    """The records and input offsets that one Kafka transaction commits."""

    records: list[Records] = field(default_factory=list)
    offsets: dict[TopicPartition, Commit] = field(default_factory=dict)
    on_commit: list[Callable[[], None]] = field(default_factory=list)

    def add(self, records: Records) -> None:
        if len(records.values):
            self.records.append(records)

    def __bool__(self) -> bool:
        return bool(self.records or self.offsets)


def to_list(column: pa.Array) -> list[Any]:
    """The column's texts or bytes. Older versions of Arrow take many times as long in `to_pylist`."""
    return to_numpy(column).tolist()
