"""What a service implements to be run by the worker loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from fraudstream_core.kafka.records import Commit, InputBatch, OutputBatch, TopicPartition


@dataclass(frozen=True)
class PartitionAssignment:
    """A partition's first offset, the offset from which it still needs outputs, and the last commit's metadata."""

    partition: int
    first_offset: int
    committed: int
    metadata: str


@dataclass(frozen=True)
class Processed:
    output: OutputBatch
    # By partition, the offset of the first record that must wait until the processor is `ready`.
    paused: dict[int, int] = field(default_factory=dict)
    # By partition, the offset of the first record to read again at once.
    retry: dict[int, int] = field(default_factory=dict)


class Processor(ABC):
    """Turns batches of `topic` into outputs, in the consumer group `role`. The defaults suit one without state."""

    role: str
    topic: str

    @property
    def ready(self) -> bool:
        """Whether paused partitions may be read again."""
        return True

    def start(self) -> None:  # noqa: B027
        """Does slow work, such as compiling kernels, before any partition waits for it."""

    def on_assign(self, partitions: list[int], assignments: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        """Returns the offset from which to read each partition. `assignments` asks Kafka for their commits."""
        return {each.partition: each.committed for each in assignments()}

    @abstractmethod
    def process(self, batch: InputBatch) -> Processed: ...

    def advance(self, positions: dict[int, int]) -> None:  # noqa: B027
        """Moves the positions past trailing transaction markers and aborted records."""

    def checkpoint(self, await_commit: Callable[[], None], idle: bool) -> None:  # noqa: B027
        """May store state, between batches. `await_commit` waits for the commit of all that has been processed."""

    def on_revoke(self, cleanly: bool) -> None:  # noqa: B027
        """Gives up all partitions. `cleanly` says that everything is committed, so that state may be stored."""


def output_with_offsets(batch: InputBatch) -> OutputBatch:
    """Returns an output batch with no records, and the offsets that commit this input batch."""
    ranges = batch.offset_ranges().items()
    return OutputBatch(offsets={TopicPartition(batch.topic, each): Commit(offsets.stop) for each, offsets in ranges})
