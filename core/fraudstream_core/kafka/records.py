"""What a transport reads and writes: batches of records, as columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple

import numpy as np

from fraudstream_schemas.columns import Array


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
    # These hold `bytes` or None. The client gives objects and the decoders take them, so Arrow would add two copies.
    keys: Array
    values: Array
    # A column for each name in `headers.READ` that any record has.
    headers: Mapping[str, Array]

    @classmethod
    def of(cls, topic: str, records: Sequence[Record] = ()) -> "InputBatch":
        numbers = np.array([(each.partition, each.offset, each.timestamp_ms) for each in records], np.int64)
        partitions, offsets, timestamps_ms = numbers.reshape(-1, 3).T
        keys, values = object_column(each.key for each in records), object_column(each.value for each in records)
        names = {name for each in records for name in each.headers}
        headers = {name: object_column(each.headers.get(name) for each in records) for name in names}
        return cls(topic, partitions, offsets, timestamps_ms, keys, values, headers)

    def __len__(self) -> int:
        return len(self.offsets)

    def __iter__(self) -> Iterator[Record]:
        rows = zip(*self.headers.values(), strict=True)
        headers = (dict(zip(self.headers, row, strict=True)) for row in rows) if self.headers else repeat({})
        numbers = self.partitions.tolist(), self.offsets.tolist(), self.timestamps_ms.tolist()
        return map(Record, repeat(self.topic), *numbers, self.keys, self.values, headers)

    def take(self, rows: Array) -> "InputBatch":
        numbers = self.partitions[rows], self.offsets[rows], self.timestamps_ms[rows]
        headers = {name: column[rows] for name, column in self.headers.items()}
        return InputBatch(self.topic, *numbers, self.keys[rows], self.values[rows], headers)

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
    values: Sequence[bytes | None]
    keys: Iterable[str | None] | None = None
    partitions: Iterable[int] | None = None
    headers: dict[str, str] | None = None
    # By default the present. Only records with keys and partitions can have them.
    timestamps_ms: Sequence[int] | None = None


@dataclass
class OutputBatch:
    """The records and input offsets that one Kafka transaction commits."""

    records: list[Records] = field(default_factory=list)
    offsets: dict[TopicPartition, Commit] = field(default_factory=dict)
    on_commit: list[Callable[[], None]] = field(default_factory=list)

    def add(self, records: Records) -> None:
        if records.values:
            self.records.append(records)

    def __bool__(self) -> bool:
        return bool(self.records or self.offsets)


def object_column(values: Iterable[bytes | None]) -> Array:
    return np.fromiter(values, object)
