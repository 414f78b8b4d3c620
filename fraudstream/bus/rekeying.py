"""Copies a topic that is not keyed by card onto the transactions topic, each record exactly once."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from confluent_kafka import Producer, TopicPartition

from fraudstream.bus.commits import Outbox
from fraudstream.bus.control import ControlListener
from fraudstream.bus.dead_letters import dead_letter
from fraudstream.bus.entry import entry_to
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.loop import Handled, Place
from fraudstream.bus.pulse import Pulse
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.encoding import encode


@dataclass
class _Copies(Outbox):
    """Records that have both a key and a partition."""

    placed: list[tuple[str, bytes, str, int]] = field(default_factory=list)

    def produce(self, producer: Producer) -> None:
        for record in self.placed:
            producer.produce(*record)
        super().produce(producer)


class Rekeying:
    role = "rekeyer"

    def __init__(self, kafka: Kafka, pulse: Pulse, _listener: ControlListener) -> None:
        self.topic, self._topics = kafka.settings.rekey_from or "", kafka.topics
        self._entry, self._pulse = entry_to(kafka), pulse
        self._partitions = len(kafka.partitions(kafka.topics.transactions))

    def take(self, partitions: list[int], places: Callable[[], list[Place]]) -> dict[int, int]:
        return {place.partition: place.committed for place in places()}

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        """It keeps no state."""

    def release(self, cleanly: bool) -> None:
        """It keeps no state."""

    def handle(self, messages: list[Any]) -> Handled:
        rows, outbox = self._entry.transactions(messages), _Copies()
        # A card's payments come from several partitions, in no order between them.
        batch = rows.batch.take(np.argsort(times_ms(rows.batch), kind="stable"))
        records = zip(*self._entry.records(batch, self._partitions), strict=True)
        outbox.placed = [(self._topics.transactions, *record) for record in records]
        letters = [dead_letter(self._entry, messages[each.position], each) for each in sorted(rows.refusals)]
        outbox.add(self._topics.dead_letters, encode(letters))
        positions = {message.partition(): message.offset() + 1 for message in messages}
        outbox.offsets = [TopicPartition(self.topic, *position) for position in positions.items()]
        self._pulse.counts.update(records=len(messages), dead_letters=len(letters))
        return Handled(outbox, {})
