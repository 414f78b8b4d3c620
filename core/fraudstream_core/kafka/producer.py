"""Records on their way to Kafka."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer

from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka


class Records(NamedTuple):
    """For one topic, as columns. Without `partitions`, the keys choose them. A column may be read twice."""

    topic: str
    values: Sequence[bytes | None]
    keys: Iterable[str | None] | None = None
    partitions: Iterable[int] | None = None
    headers: dict[str, str] | None = None

    def produce(self, producer: Producer) -> None:
        produce: Any = producer.produce
        if self.headers:
            produce = partial(produce, headers=self.headers)
        columns = [self.values, self.keys or repeat(None), *([self.partitions] if self.partitions else [])]
        queued, deadline = list[None](), time.monotonic() + TIMEOUT_SECONDS
        while True:
            try:
                rest = (islice(column, len(queued), None) for column in columns)
                return queued.extend(map(produce, repeat(self.topic), *rest))
            except BufferError:
                producer.flush(1)
            except KafkaException as error:
                if error.args[0].code() != KafkaError._UNKNOWN_PARTITION or time.monotonic() > deadline:
                    raise
                # The partition is newer than what this producer knows of the topic.
                producer.list_topics(self.topic, TIMEOUT_SECONDS)
                time.sleep(0.05)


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
