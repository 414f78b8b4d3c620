"""The recovery topic: the few facts, beside the log itself, that a rebuild needs to give the same state again."""

import logging
from typing import TypeVar

import msgspec

from fraudstream.bus.commits import Outbox
from fraudstream.bus.kafka import TIMEOUT_SECONDS, Kafka
from fraudstream.bus.sending import Records, Sender
from fraudstream_schemas.errors import Unreachable, require_format

log = logging.getLogger(__name__)

RECOVERY_FORMAT = 1


class _Format(msgspec.Struct):
    format: int = RECOVERY_FORMAT


class Fact(msgspec.Struct, tag=True, kw_only=True, frozen=True):
    # Of the transactions topic. What was true of an earlier topic of the same name is ignored.
    topic_id: str
    format: int = RECOVERY_FORMAT

    @property
    def subject(self) -> str:
        """Of two facts of one kind with the same subject, the later one counts."""
        raise NotImplementedError

    @property
    def key(self) -> str:
        return f"{self.topic_id}/{type(self).__name__}/{self.subject}"


class ClockReading(Fact, frozen=True):
    """The worker's time when it read the offsets from `start` up to `stop`, and refused some as too far ahead."""

    partition: int
    start: int
    stop: int
    present_ms: int

    @property
    def subject(self) -> str:
        return f"{self.partition}/{self.start}"


class PartitionCount(Fact, frozen=True):
    """The topic was found to have so many partitions."""

    count: int
    found_ms: int

    @property
    def subject(self) -> str:
        return str(self.count)


class Fence(Fact, frozen=True):
    """For each partition, the offset from which all producers know of this count, so that no card moves any more."""

    count: int
    offsets: list[int]

    @property
    def subject(self) -> str:
        return str(self.count)


class InheritedStart(Fact, frozen=True):
    """An added partition has whole histories from this time, as had the partitions from which its cards come."""

    partition: int
    started_at_ms: int

    @property
    def subject(self) -> str:
        return str(self.partition)


_Kind = TypeVar("_Kind", bound=Fact)
_FACT = msgspec.json.Decoder(ClockReading | PartitionCount | Fence | InheritedStart)


class RecoveryLog:
    """What the topic held when this was made, and what has been added through it."""

    def __init__(self, kafka: Kafka, topic_id: str) -> None:
        self.topic_id, self._kafka, self._topic = topic_id, kafka, kafka.plans["recovery"].name
        self._facts: dict[str, Fact] = {}
        for message in kafka.read_all(self._topic, whole=True):
            try:
                value = message.value() or b""
                found = msgspec.json.decode(value, type=_Format).format
                require_format(f"A record of {self._topic}", found, RECOVERY_FORMAT)
                if (fact := _FACT.decode(value)).topic_id == topic_id:
                    self._facts[fact.key] = fact
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                log.error("Offset %s of %s is ignored: %s", message.offset(), self._topic, error)

    @classmethod
    def found(cls, kafka: Kafka) -> "RecoveryLog | None":
        """For a command that only reads. The topic is missing until a role of this release has run."""
        missing = kafka.plans["recovery"] in kafka.missing_topics()
        return None if missing else cls(kafka, kafka.topic_id(kafka.topics.transactions))

    def partition_count(self) -> int:
        return max((each.count for each in self.facts(PartitionCount)), default=0)

    def growth(self) -> PartitionCount | None:
        """The latest count, if the topic has had a smaller one."""
        counts = self.facts(PartitionCount)
        return max(counts, key=lambda each: each.count) if len(counts) > 1 else None

    def fence(self, growth: PartitionCount) -> list[int] | None:
        return next((fence.offsets for fence in self.facts(Fence) if fence.count == growth.count), None)

    def facts(self, kind: type[_Kind]) -> list[_Kind]:
        return [fact for fact in self._facts.values() if isinstance(fact, kind)]

    def add(self, fact: Fact, outbox: Outbox) -> None:
        """In the transaction of the batch that it is about."""
        self._facts[fact.key] = fact
        outbox.add(self._topic, [msgspec.json.encode(fact)], [fact.key])

    def send(self, fact: Fact) -> None:
        self._facts[fact.key] = fact
        sender = Sender(self._kafka)
        sender.send(Records(self._topic, [msgspec.json.encode(fact)], [fact.key]))
        if trouble := sender.trouble(TIMEOUT_SECONDS):
            sender.close()
            raise Unreachable(f"Kafka does not take a record on {self._topic}: {trouble}")
