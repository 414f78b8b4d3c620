"""Partitions that are added to a topic while a consumer outside any group reads it."""

import time
from collections.abc import Iterable

from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from fraudstream_core.kafka.cluster import RECOUNT_SECONDS, Kafka


class NewPartitions:
    def __init__(self, kafka: Kafka, consumer: Consumer, topics: Iterable[str]) -> None:
        self._kafka, self._consumer, self._topics = kafka, consumer, list(topics)
        self._checked_at = time.monotonic()

    def assign(self) -> list[tuple[str, int]]:
        """Call it before each poll. The consumer reads each new partition from its start, and they are returned."""
        if time.monotonic() - self._checked_at < RECOUNT_SECONDS:
            return []
        self._checked_at = time.monotonic()
        assigned = {(each.topic, each.partition) for each in self._consumer.assignment()}
        existing = {(topic, partition) for topic in self._topics for partition in self._kafka.partitions(topic)}
        if new := sorted(existing - assigned):
            self._consumer.incremental_assign([TopicPartition(*each, OFFSET_BEGINNING) for each in new])
        return new
