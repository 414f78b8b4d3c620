"""The recovery topic: what a rebuild needs, beside the log itself, to give the same state again."""

import logging
from contextlib import closing
from typing import ClassVar, TypeVar

import msgspec
from msgspec.structs import astuple

from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, Transport
from fraudstream_schemas.errors import Unreachable, require_format

log = logging.getLogger(__name__)

RECOVERY_FORMAT = 1


class _Format(msgspec.Struct):
    format: int = RECOVERY_FORMAT


class RecoveryRecord(msgspec.Struct, tag=True, kw_only=True, frozen=True):
    # Of the transactions topic. What was true of an earlier topic of the same name is ignored.
    topic_id: str
    format: int = RECOVERY_FORMAT
    # A record replaces an earlier one of its kind that has the same values in this many first fields.
    KEY_FIELDS: ClassVar[int] = 1

    @property
    def key(self) -> str:
        return "/".join(map(str, (self.topic_id, type(self).__name__, *astuple(self)[: self.KEY_FIELDS])))


class ClockReading(RecoveryRecord, frozen=True):
    """The worker's time when it read the offsets from `start` up to `stop`, and refused some as too far ahead."""

    partition: int
    start: int
    stop: int
    present_ms: int
    KEY_FIELDS: ClassVar[int] = 2


class PartitionCount(RecoveryRecord, frozen=True):
    """A partition count that was observed on the transactions topic."""

    count: int
    found_ms: int


class Cutover(RecoveryRecord, frozen=True):
    """For each partition, the offset from which all producers know of this count, so that no card moves any more."""

    count: int
    offsets: list[int]


class InheritedStart(RecoveryRecord, frozen=True):
    """The time from which an added partition's card histories are complete, inherited from the older partitions."""

    partition: int
    started_at_ms: int


_Kind = TypeVar("_Kind", bound=RecoveryRecord)
_RECORD = msgspec.json.Decoder(ClockReading | PartitionCount | Cutover | InheritedStart)


class RecoveryLog:
    """The records that the recovery topic held when this was created, and those added through it since."""

    def __init__(self, kafka: Transport, topic_id: str) -> None:
        self.topic_id, self._kafka, self._topic = topic_id, kafka, kafka.plans["recovery"].name
        self._records: dict[str, RecoveryRecord] = {}
        self._had_another_topic = False
        for message in kafka.read_all(self._topic, await_open=True):
            try:
                value = message.value or b""
                found = msgspec.json.decode(value, type=_Format).format
                require_format(f"A record of {self._topic}", found, RECOVERY_FORMAT)
                if (record := _RECORD.decode(value)).topic_id == topic_id:
                    self._records[record.key] = record
                else:
                    self._had_another_topic = True
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                log.error("Offset %s of %s is ignored: %s", message.offset, self._topic, error)

    @classmethod
    def if_exists(cls, kafka: Transport) -> "RecoveryLog | None":
        """Reads the topic, or returns None if no role has created it yet."""
        missing = kafka.plans["recovery"] in kafka.missing_topics()
        return None if missing else cls(kafka, kafka.topic_id(kafka.topics.transactions))

    def earlier_topic_until_ms(self) -> int:
        """The time before which our outputs came from another transactions topic, such as a deleted one, or 0."""
        first_found_ms = min((each.found_ms for each in self.records(PartitionCount)), default=2**62)
        return first_found_ms if self._had_another_topic else 0

    def partition_count(self) -> int:
        return max((each.count for each in self.records(PartitionCount)), default=0)

    def growth(self) -> PartitionCount | None:
        """The latest partition count, or None if the topic has never grown."""
        counts = self.records(PartitionCount)
        return max(counts, key=lambda each: each.count) if len(counts) > 1 else None

    def cutover(self, growth: PartitionCount) -> list[int] | None:
        return next((cutover.offsets for cutover in self.records(Cutover) if cutover.count == growth.count), None)

    def records(self, kind: type[_Kind]) -> list[_Kind]:
        return [record for record in self._records.values() if isinstance(record, kind)]

    def add(self, record: RecoveryRecord, output: OutputBatch) -> None:
        """Adds the record to the transaction of the batch that it is about."""
        output.add(self._stored(record))

    def send(self, record: RecoveryRecord) -> None:
        with closing(self._kafka.open_producer()) as producer:
            producer.send(self._stored(record))
            if error := producer.flush(TIMEOUT_SECONDS):
                raise Unreachable(f"Kafka does not take a record on {self._topic}: {error}")

    def _stored(self, record: RecoveryRecord) -> Records:
        self._records[record.key] = record
        return Records(self._topic, [msgspec.json.encode(record)], [record.key])
