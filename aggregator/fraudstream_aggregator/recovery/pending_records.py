"""The records of every partition that its checkpoint does not hold yet: which card, and when it was sent."""

import time
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_core.kafka.records import InputBatch, TopicPartition
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.columns import Array, to_numpy

_OFFSET, _CARD, _TIMESTAMP = range(3)
_NO_RECORDS = np.empty((3, 0), np.int64)
_NEVER_MS = 2**62
# For each partition. Past this many records, or after so long, the rest is read when the checkpoint has come nearer.
_MOST_RECORDS, _READING_SECONDS = 200_000, 2


class PendingRecords:
    """Records of different partitions are ordered by their Kafka timestamps, and then by partition."""

    def __init__(self, kafka: Transport) -> None:
        self._kafka, self._topic = kafka, kafka.topics.transactions
        self._reader = kafka.open_reader()
        self._records: dict[int, Array] = {}
        # Each partition has been read from its start up to its stop.
        self._starts: dict[int, int] = {}
        self._stops: dict[int, int] = {}
        self.ends: dict[int, int] = {}

    def close(self) -> None:
        self._reader.close()

    def follow(self, checkpoints: Mapping[int, int]) -> None:
        """Drops the records before these checkpoint offsets, and reads newer ones towards the last stable offset."""
        self.ends, reader = self._kafka.offsets(self._topic, stable=True), self._reader
        for partition, offset in checkpoints.items():
            tp = TopicPartition(self._topic, partition)
            if not self._starts.get(partition, offset + 1) <= offset <= self._stops[partition]:
                reader.unassign(tp)
                self._records[partition], self._stops[partition] = _NO_RECORDS, offset
            records, self._starts[partition] = self._records[partition], offset
            self._records[partition] = records[:, records[_OFFSET].searchsorted(offset) :]
            if tp not in reader.positions and not self._full(partition):
                reader.assign({tp: self._stops[partition]})
        deadline = time.monotonic() + _READING_SECONDS
        while any(at < self.ends[tp.partition] for tp, at in reader.positions.items()) and time.monotonic() < deadline:
            for batch in reader.poll(0.1, 20_000).values():
                self._add(batch)

    def has_records_before(self, partition: int, offset: int) -> bool:
        return self._stops[partition] < offset or bool(np.any(self._records[partition][_OFFSET, :1] < offset))

    def awaited(self, partition: int, cards: Array, timestamps_ms: Array) -> Array:
        """For each record of a partition, another partition that may have an earlier one of its card, or else -1."""
        awaited = np.full(len(cards), -1)
        for other, records in self._records.items():
            if other == partition:
                continue
            same = records[:, to_numpy(pc.is_in(records[_CARD], pa.array(cards[cards != ABSENT])))]
            same = same[:, np.argsort(same[_TIMESTAMP])]
            first = to_numpy(pc.index_in(cards, pa.array(same[_CARD])).fill_null(-1))
            earliest = np.append(same[_TIMESTAMP], _NEVER_MS)[first]
            if self._stops[other] < self.ends[other]:
                # What has not been read may hold any card. A median, or one old timestamp would hold up every record.
                read_until = int(np.median(records[_TIMESTAMP, -101:])) if records.size else -_NEVER_MS
                earliest = earliest.clip(max=read_until)
            awaited[earliest < timestamps_ms + (other < partition)] = other
        return awaited

    def breaks_deadlock(self, partition: int, offset: int) -> bool:
        """Whether partitions are deadlocked in a cycle, and this record is its earliest and so breaks it."""
        ring, waiting = dict[int, Array](), partition
        while waiting not in ring:
            if waiting < 0 or not self._records[waiting].size:
                return False
            head = ring[waiting] = self._records[waiting][:, :1]
            waiting = int(self.awaited(waiting, head[_CARD], head[_TIMESTAMP])[0])
        earliest = min(ring, key=lambda each: (ring[each][_TIMESTAMP, 0], each))
        return waiting == earliest == partition and ring[partition][_OFFSET, 0] == offset

    def _add(self, batch: InputBatch) -> None:
        if batch:
            rows, cards = ingest_serde(self._kafka).transactions(batch), np.full(len(batch), ABSENT, np.int64)
            cards[rows.positions] = fingerprints(rows.batch["card_id"])
            records = np.stack([batch.offsets, cards, batch.timestamps_ms])
            for each in batch.offset_ranges():
                self._records[each] = np.hstack([self._records[each], records[:, batch.partitions == each]])
        for tp, position in self._reader.positions.copy().items():
            self._stops[tp.partition] = max(self._stops[tp.partition], position)
            if self._full(tp.partition):
                self._reader.unassign(tp)

    def _full(self, partition: int) -> bool:
        return bool(self._records[partition].shape[1] >= _MOST_RECORDS)
