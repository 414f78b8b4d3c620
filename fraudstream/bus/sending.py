"""Records on their way to Kafka."""

from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, Producer

from fraudstream.bus.kafka import Kafka


class Records(NamedTuple):
    """For one topic, as columns. Without `partitions`, the keys choose them."""

    topic: str
    values: Sequence[bytes | None]
    keys: Iterable[str | None] | None = None
    partitions: Iterable[int] | None = None
    headers: dict[str, str] | None = None

    def produce(self, producer: Producer) -> None:
        produce: Any = producer.produce
        if self.headers:
            produce = partial(produce, headers=self.headers)
        placed = [self.partitions] if self.partitions else []
        deque(map(produce, repeat(self.topic), self.values, self.keys or repeat(None), *placed), maxlen=0)


class Sender:
    """Sends outside any transaction."""

    def __init__(self, kafka: Kafka) -> None:
        self._failures: list[KafkaError] = []
        self._producer = kafka.producer(on_delivery=lambda error, _: self._failures.append(error))

    @property
    def unsent(self) -> int:
        return len(self._producer)

    def send(self, records: Records) -> None:
        records.produce(self._producer)

    def trouble(self, seconds: float) -> str | None:
        """Waits for Kafka to take all that was sent, and says why it has not."""
        waiting = self._producer.flush(seconds)
        return self._failures[0].str() if self._failures else "no answer" if waiting else None

    def close(self) -> None:
        """Gives up on what is unsent."""
        self._producer.purge()
