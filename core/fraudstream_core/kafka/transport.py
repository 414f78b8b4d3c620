"""The one interface through which services use Kafka. `cluster.Kafka` and `memory.MemoryTransport` implement it.

`options` are client settings under Kafka's own names.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Mapping
from contextlib import closing
from functools import cached_property
from typing import Any, Generic, Protocol

from typing_extensions import TypeVar

from fraudstream_core.kafka.records import Commit, InputBatch, Record, Records, TopicPartition
from fraudstream_core.kafka.size_limits import SizeLimits
from fraudstream_core.kafka.topics import TopicPlan, topic_plans
from fraudstream_core.settings import CoreSettings
from fraudstream_schemas.errors import Unreachable

TIMEOUT_SECONDS = 10
# Offsets that stand for a partition's first record, and for its end.
BEGINNING, END = -2, -1
# How soon we look again for partitions that have been added.
_RECOUNT_SECONDS = 2
# Longer than Kafka takes to abort the transaction of a dead process of ours.
_OPEN_TRANSACTION_SECONDS = 30

Options = Mapping[str, Any]
NO_OPTIONS: Options = {}
# Is given the error, or else None with the record's partition and offset.
OnDelivery = Callable[[str | None, int, int], None]
SettingsType = TypeVar("SettingsType", bound=CoreSettings, default=CoreSettings, covariant=True)


class KafkaFailure(Unreachable):
    """Kafka or its client has refused a request."""


class Fenced(KafkaFailure):
    """Another producer has taken this one's transactional id."""


class RecordTooLarge(KafkaFailure):
    pass


class Rebalanced(Unreachable):
    """The assignment has changed, and the worker must restart from its last commit."""


class Reader(ABC):
    """A consumer outside any group, which reads the committed records of the partitions that it is assigned."""

    def __init__(self, transport: "Transport") -> None:
        # The next offset of each assigned partition, and the partitions that have been read to their end.
        self.positions: dict[TopicPartition, int] = {}
        self.at_end: set[TopicPartition] = set()
        self._transport, self._counted_at = transport, time.monotonic()

    def assign(self, starts: Mapping[TopicPartition, int]) -> None:
        """Adds partitions, each with the offset to read from."""
        self._assign(starts)
        self.positions |= starts

    def unassign(self, tp: TopicPartition) -> None:
        if self.positions.pop(tp, None) is not None:
            self.at_end.discard(tp)
            self._unassign(tp)

    def assign_new_partitions(self) -> list[TopicPartition]:
        """Assigns and returns the partitions that its topics have gained. It looks only every few seconds."""
        if time.monotonic() - self._counted_at < _RECOUNT_SECONDS:
            return []
        self._counted_at = time.monotonic()
        existing = self._transport.topic_partitions(*{tp.topic for tp in self.positions})
        if new := [tp for tp in existing if tp not in self.positions]:
            self.assign(dict.fromkeys(new, BEGINNING))
        return new

    def poll(self, seconds: float, limit: int = 10_000) -> dict[str, InputBatch]:
        """Waits for a record, and returns all that has arrived, by topic. Reaching an end gives an empty batch."""
        batches, ends = self._fetch(seconds, limit)
        read = {
            TopicPartition(topic, partition): offsets.stop
            for topic, batch in batches.items()
            for partition, offsets in batch.offset_ranges().items()
        }
        ends = {tp: end for tp, end in ends.items() if end >= read.get(tp, 0)}
        self.positions |= read | ends
        self.at_end = (self.at_end - read.keys()) | ends.keys()
        return batches | {tp.topic: InputBatch.of(tp.topic) for tp in ends if tp.topic not in batches}

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _assign(self, starts: Mapping[TopicPartition, int]) -> None: ...

    @abstractmethod
    def _unassign(self, tp: TopicPartition) -> None: ...

    @abstractmethod
    def _fetch(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        """The records by topic, and the offset of each partition's end that has just been reached."""


class RebalanceListener(Protocol):
    """Its methods are called inside `GroupMember.poll`, which raises their errors."""

    def on_assign(self, partitions: list[int]) -> Mapping[int, int]:
        """Returns the offset from which to read each partition. One that is left out is held, but not read."""

    def on_revoke(self) -> None:
        """The partitions are about to go to another member, and offsets can still be committed."""

    def on_lost(self) -> None:
        """The partitions may already be another member's."""


class GroupMember(ABC):
    """A consumer of one topic in a consumer group."""

    @abstractmethod
    def poll(self, seconds: float, limit: int = 1) -> InputBatch:
        """Waits for a first record, and returns all that has arrived."""

    @abstractmethod
    def seek(self, partition: int, offset: int) -> None: ...

    @abstractmethod
    def pause(self, partitions: Collection[int]) -> None: ...

    @abstractmethod
    def resume(self, partitions: Collection[int]) -> None: ...

    @abstractmethod
    def positions(self) -> dict[int, int]:
        """The next offset of each partition that has been read from. It passes commit markers and aborted records."""

    @abstractmethod
    def lag(self) -> int:
        """The consumer lag from the current positions, computed without asking the broker."""

    @abstractmethod
    def commits(self, partitions: Collection[int]) -> dict[int, Commit]:
        """The group's offsets, once any transaction that holds some of them has ended."""

    @abstractmethod
    def group_metadata(self) -> Any:
        """Identifies this member's present assignment. Offsets that are sent with an outdated one are refused."""

    @abstractmethod
    def close(self) -> None:
        """Leaves the group, and calls the listener no more."""


class Producer(ABC):
    """One with a transactional id sends only between `begin` and `commit` or `abort`."""

    @property
    @abstractmethod
    def unsent(self) -> int: ...

    @abstractmethod
    def send(self, records: Records, on_delivery: OnDelivery | None = None) -> None:
        """Queues the records. With `on_delivery`, which a later `flush` calls for each, it fails rather than waits."""

    @abstractmethod
    def flush(self, seconds: float) -> str | None:
        """Waits for Kafka to take all that was sent, and returns why it has not."""

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def send_offsets(self, offsets: Mapping[TopicPartition, Commit], group_metadata: Any) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def close(self, seconds: float = 3 * TIMEOUT_SECONDS) -> None:
        """Aborts an open transaction, and gives up on what is unsent."""


class Transport(ABC, Generic[SettingsType]):
    """An installation's topics and consumer groups, with its settings. A group is named by its role."""

    def __init__(self, settings: SettingsType) -> None:
        self.settings, self.topics, self.plans = settings, settings.topics, topic_plans(settings)
        self.history_topic = self.plans["history"].name
        self._counts: dict[str, tuple[float, int]] = {}

    @abstractmethod
    def open_reader(self, options: Options = NO_OPTIONS) -> Reader:
        """By default, a partition whose offset is out of range is read from its first record."""

    @abstractmethod
    def join_group(
        self, role: str, topic: str, listener: RebalanceListener, options: Options = NO_OPTIONS
    ) -> GroupMember: ...

    @abstractmethod
    def open_producer(self, transactional_id: str | None = None, options: Options = NO_OPTIONS) -> Producer:
        """Taking a transactional id fences its last holder, and aborts whatever that left open."""

    @abstractmethod
    def partitions(self, topic: str) -> list[int]: ...

    @abstractmethod
    def partitions_of(self, keys: list[str], count: int) -> list[int]:
        """The partition to which our producers would send each key."""

    @abstractmethod
    def topic_id(self, topic: str) -> str:
        """Differs between a topic and an earlier one of the same name."""

    @abstractmethod
    def missing_topics(self) -> list[TopicPlan]:
        """The installation's topics that do not exist, or that this user may not see."""

    @abstractmethod
    def offsets(self, topic: str, end: bool = True, stable: bool = False) -> dict[int, int]:
        """Each partition's end offset, or its first if not `end`. With `stable`, the last stable offset (LSO)."""

    @abstractmethod
    def commits(self, role: str, topic: str, await_open: bool = False) -> dict[int, Commit]:
        """The group's offsets. With `await_open`, this waits for a transaction that holds some of them."""

    @abstractmethod
    def members(self, role: str) -> int: ...

    @abstractmethod
    def _max_message_bytes(self) -> dict[str, int | None]:
        """The size limit of each topic that we write, or None where this user may not read it."""

    @cached_property
    def size_limits(self) -> SizeLimits:
        return SizeLimits(self.settings, self._max_message_bytes)

    def group(self, role: str) -> str:
        return f"{self.settings.bus.namespace}.{role}"

    def topic_partitions(self, *topics: str) -> list[TopicPartition]:
        return [TopicPartition(topic, partition) for topic in topics for partition in self.partitions(topic)]

    def partition_count(self, topic: str) -> int:
        """Cached for a few seconds, so that it can be asked for each batch."""
        expires_at, count = self._counts.get(topic, (0.0, 0))
        if time.monotonic() >= expires_at:
            count = len(self.partitions(topic))
            self._counts[topic] = time.monotonic() + _RECOUNT_SECONDS, count
        return count

    def committed(self, role: str, topic: str) -> dict[int, int]:
        return {partition: commit.offset for partition, commit in self.commits(role, topic).items()}

    def lag(self, role: str, topic: str) -> int:
        """The group's consumer lag, from its first unprocessed record. Transaction markers alone are no lag."""
        ends, lag = self.offsets(topic), 0
        for partition, start in (self.offsets(topic, end=False) | self.committed(role, topic)).items():
            with closing(self.read_all(topic, {partition: start})) as records:
                if first := next(records, None):
                    lag += max(1, ends[partition] - first.offset)
        return lag

    def read_batches(
        self, topic: str, starts: Mapping[int, int] | None = None, await_open: bool = False
    ) -> Generator[InputBatch]:
        """Every committed record that the topic holds now, or those from `starts` in its partitions.

        An open transaction hides all that follows its first record. With `await_open` this waits for it to end, as
        does any read of the control topic, since changes are built on what it finds.
        """
        ends, await_open = self.offsets(topic), await_open or topic == self.topics.control
        starts = dict.fromkeys(ends, 0) if starts is None else starts
        if not (unread := {TopicPartition(topic, each) for each, start in starts.items() if start < ends[each]}):
            return
        with closing(self.open_reader()) as reader:
            reader.assign({tp: starts[tp.partition] or BEGINNING for tp in unread})
            while unread:
                blocked = unread & reader.at_end
                if not (polled := reader.poll(_OPEN_TRANSACTION_SECONDS if blocked else TIMEOUT_SECONDS)):
                    if blocked:
                        raise Unreachable(f"An open transaction holds up {topic}. Try again when it has ended.")
                    raise Unreachable(f"Kafka at {self.settings.kafka} stopped answering")
                if batch := polled[topic].before(ends):
                    yield batch
                unread = {tp for tp in unread if reader.positions[tp] < ends[tp.partition]}
                unread -= set() if await_open else reader.at_end

    def read_all(
        self, topic: str, starts: Mapping[int, int] | None = None, await_open: bool = False
    ) -> Generator[Record]:
        """As `read_batches`, a record at a time."""
        with closing(self.read_batches(topic, starts, await_open)) as batches:
            for batch in batches:
                yield from batch
