"""What the jobs that keep no state have in common."""

from collections.abc import Callable
from typing import Any

from confluent_kafka import TopicPartition

from fraudstream_core.kafka.commits import OutputBatch
from fraudstream_core.worker.loop import PartitionAssignment, Processed


class StatelessProcessor:
    topic: str

    def take(self, partitions: list[int], places: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        return {place.partition: place.committed for place in places()}

    def advance(self, positions: dict[int, int]) -> None:
        """There is nothing to store."""

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        """There is nothing to store."""

    def release(self, cleanly: bool) -> None:
        """There is nothing to store."""

    def _done_with(self, messages: list[Any], output: OutputBatch) -> Processed:
        positions = {message.partition(): message.offset() + 1 for message in messages}
        output.offsets = [TopicPartition(self.topic, *position) for position in positions.items()]
        return Processed(output, {})
