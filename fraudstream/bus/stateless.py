"""What the jobs that keep no state have in common."""

from collections.abc import Callable
from typing import Any

from confluent_kafka import TopicPartition

from fraudstream.bus.commits import Outbox
from fraudstream.bus.loop import Handled, Place


class Stateless:
    topic: str

    def take(self, partitions: list[int], places: Callable[[], list[Place]]) -> dict[int, int]:
        return {place.partition: place.committed for place in places()}

    def advance(self, positions: dict[int, int]) -> None:
        """There is nothing to store."""

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        """There is nothing to store."""

    def release(self, cleanly: bool) -> None:
        """There is nothing to store."""

    def _done_with(self, messages: list[Any], outbox: Outbox) -> Handled:
        positions = {message.partition(): message.offset() + 1 for message in messages}
        outbox.offsets = [TopicPartition(self.topic, *position) for position in positions.items()]
        return Handled(outbox, {})
