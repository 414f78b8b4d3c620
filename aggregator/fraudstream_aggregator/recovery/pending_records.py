"""The records of every partition that its checkpoint does not hold yet: which card, and when it was sent."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from confluent_kafka import IsolationLevel, Message, TopicPartition
from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka, at_end
from fraudstream_core.kafka.message_columns import positions, sent_ms
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.columns import Array, to_numpy

_OFFSET, _CARD, _SENT_MS = range(3)
_NO_RECORDS = np.empty((3, 0), np.int64)
_NEVER_MS = 2**62
# Of each partition. Past this, or after so long, the rest is read when the checkpoint has come nearer.
_MOST_RECORDS, _READING_SECONDS = 200_000, 2


class PendingRecords:
    """Records of different partitions are ordered by their Kafka timestamps, and then by partition."""

    def __init__(self, kafka: Kafka) -> None:
        self._kafka, self._topic = kafka, kafka.topics.transactions
        self._consumer = kafka.consumer("reader", **{"auto.offset.reset": "earliest", "enable.partition.eof": True})
        self._records: dict[int, Array] = {}
        # Each partition has been read from its start up to its stop.
        self._starts: dict[int, int] = {}
        self._stops: dict[int, int] = {}
        self._assigned: set[int] = set()
        self.ends: dict[int, int] = {}

    def close(self) -> None:
        self._consumer.close()

    def follow(self, checkpoints: Mapping[int, int]) -> None:
        """Drops what lies before these offsets, and reads on towards the last committed record."""
        asked = {TopicPartition(self._topic, partition): OffsetSpec.latest() for partition in checkpoints}
        options: dict[str, Any] = {"isolation_level": IsolationLevel.READ_COMMITTED, "request_timeout": TIMEOUT_SECONDS}
        answers = self._kafka.admin.list_offsets(asked, **options)
        self.ends = {place.partition: answer.result().offset for place, answer in answers.items()}
        for partition, offset in checkpoints.items():
            if not self._starts.get(partition, offset + 1) <= offset <= self._stops[partition]:
                self._unassign(partition)
                self._records[partition], self._stops[partition] = _NO_RECORDS, offset
            records, self._starts[partition] = self._records[partition], offset
            self._records[partition] = records[:, records[_OFFSET].searchsorted(offset) :]
            if partition not in self._assigned and not self._full(partition):
                self._consumer.incremental_assign([TopicPartition(self._topic, partition, self._stops[partition])])
                self._assigned.add(partition)
        deadline = time.monotonic() + _READING_SECONDS
        while any(self._stops[each] < self.ends[each] for each in self._assigned) and time.monotonic() < deadline:
            if (first := self._consumer.poll(0.1)) is not None:
                self._add([first, *self._consumer.consume(20_000, 0)])

    def has_records_before(self, partition: int, offset: int) -> bool:
        return self._stops[partition] < offset or bool(np.any(self._records[partition][_OFFSET, :1] < offset))

    def awaited(self, partition: int, cards: Array, sent: Array) -> Array:
        """For each record of a partition, another partition that may have an earlier one of its card, or else -1."""
        awaited = np.full(len(cards), -1)
        for other, records in self._records.items():
            if other == partition:
                continue
            same = records[:, to_numpy(pc.is_in(records[_CARD], pa.array(cards[cards != ABSENT])))]
            same = same[:, np.argsort(same[_SENT_MS])]
            first = to_numpy(pc.index_in(cards, pa.array(same[_CARD])).fill_null(-1))
            earliest = np.append(same[_SENT_MS], _NEVER_MS)[first]
            if self._stops[other] < self.ends[other]:
                # What has not been read may hold any card. A median, or one old timestamp would hold up every record.
                read_until = int(np.median(records[_SENT_MS, -101:])) if records.size else -_NEVER_MS
                earliest = earliest.clip(max=read_until)
            awaited[earliest < sent + (other < partition)] = other
        return awaited

    def must_go_first(self, partition: int, offset: int) -> bool:
        """Whether partitions wait for each other in a ring, and this record is the earliest of those that wait."""
        ring, waiting = dict[int, Array](), partition
        while waiting not in ring:
            if waiting < 0 or not self._records[waiting].size:
                return False
            head = ring[waiting] = self._records[waiting][:, :1]
            waiting = int(self.awaited(waiting, head[_CARD], head[_SENT_MS])[0])
        earliest = min(ring, key=lambda each: (ring[each][_SENT_MS, 0], each))
        return waiting == earliest == partition and ring[partition][_OFFSET, 0] == offset

    def _add(self, polled: list[Any]) -> None:
        messages = [message for message in polled if not at_end(message)]
        if messages:
            rows = ingest_serde(self._kafka).transactions(messages)
            partitions, offsets = positions(messages)
            cards = np.full(len(messages), ABSENT, np.int64)
            cards[rows.positions] = fingerprints(rows.batch["card_id"])
            records = np.stack([offsets, cards, sent_ms(messages)])
            for partition in np.unique(partitions).tolist():
                self._records[partition] = np.hstack([self._records[partition], records[:, partitions == partition]])
                self._stops[partition] = int(self._records[partition][_OFFSET, -1]) + 1
        for end in filter(Message.error, polled):
            self._stops[end.partition()] = max(self._stops[end.partition()], end.offset())
        for partition in filter(self._full, self._records):
            self._unassign(partition)

    def _full(self, partition: int) -> bool:
        return bool(self._records[partition].shape[1] >= _MOST_RECORDS)

    def _unassign(self, partition: int) -> None:
        if partition in self._assigned:
            self._consumer.incremental_unassign([TopicPartition(self._topic, partition)])
            self._assigned.remove(partition)
