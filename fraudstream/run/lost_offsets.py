"""Kafka forgets the offsets of a group that has been empty for a week. Its outputs still tell how far it had come."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

import numpy as np
from confluent_kafka import KafkaException, TopicPartition

from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import FraudstreamError

# A partition of a role's input, and an offset before which the role has handled it.
Handled = Generator[tuple[int, int]]

_RECORDS_AT_ONCE = 20_000


class LostOffsets(FraudstreamError):
    pass


def inputs(kafka: Kafka) -> dict[str, str]:
    """The topic that each role reads as a group."""
    rekeyer = {"rekeyer": source} if (source := kafka.settings.rekey_from) else {}
    return rekeyer | {"aggregator": kafka.topics.transactions, "scorer": kafka.topics.features}


def require_offsets(kafka: Kafka, role: str) -> None:
    if offsets_are_lost(kafka, role):
        raise LostOffsets(
            f"The group {kafka.group(role)} has no offsets, but our outputs show that it has handled records of "
            f"{inputs(kafka)[role]}, which would be handled twice. Kafka forgets the offsets of a group that stays "
            "empty. To go on where the outputs end, run `fraudstream restore-offsets`. To handle every retained "
            "record again, add --from-start."
        )


def offsets_are_lost(kafka: Kafka, role: str) -> bool:
    """A group's offsets expire together."""
    if kafka.committed(role, topic := inputs(kafka)[role]):
        return False
    with closing(handled(kafka, role)) as evidence:
        if next(evidence, None) is None:
            return False
    # The outputs may be those of a worker that has just made the group's first commit. This consumer waits for that.
    with closing(kafka.consumer(role)) as consumer:
        partitions = [TopicPartition(topic, partition) for partition in kafka.partitions(topic)]
        answers = consumer.committed(partitions, 3 * TIMEOUT_SECONDS)
    if error := next(filter(None, (answer.error for answer in answers)), None):
        raise KafkaException(error)
    return all(answer.offset < 0 for answer in answers)


def handled(kafka: Kafka, role: str) -> Handled:
    ends = kafka.offsets(inputs(kafka)[role])
    if any(ends.values()):
        with closing({"aggregator": _aggregated, "scorer": _scored, "rekeyer": _rekeyed}[role](kafka)) as evidence:
            # An offset past the end is one of an earlier topic of the same name.
            yield from ((partition, offset) for partition, offset in evidence if offset <= ends.get(partition, 0))


def _aggregated(kafka: Kafka) -> Handled:
    """The last batch of each commit names the offset that was committed with it."""
    since_ms = recovery.earlier_topic_until_ms() if (recovery := RecoveryLog.found(kafka)) else 0
    with closing(kafka.read_all(kafka.topics.features)) as messages:
        for message in messages:
            marks = headers.highest([message]) if message.timestamp()[1] >= since_ms else {}
            if headers.SOURCE in marks and headers.SOURCE_OFFSET in marks and _first_id(message) is not None:
                yield marks[headers.SOURCE], marks[headers.SOURCE_OFFSET]


def _scored(kafka: Kafka) -> Handled:
    """A scorer writes each unscored batch again, with its decisions, and it takes a partition's batches in order."""
    unscored: dict[tuple[int, int | str | None], tuple[int, int]] = {}
    messages: Any = kafka.read_all(kafka.topics.features)
    with closing(messages):
        for message in messages:
            marks = headers.highest([message])
            source, end, scored = marks.get(headers.SOURCE), marks.get(headers.SOURCE_OFFSET), marks.get(headers.SCORED)
            if source is None or (scored == 1 and not unscored) or (first_id := _first_id(message)) is None:
                continue
            if scored != 1:
                unscored[source, end or first_id] = message.partition(), message.offset() + 1
            else:
                yield from filter(None, (unscored.pop((source, name), None) for name in (first_id or None, end)))


def _first_id(message: Any) -> str | None:
    """Empty for an empty batch, and None for what no aggregator wrote, whatever its headers say."""
    with suppress(InvalidBatch):
        if "partial_history" in (batch := read_batch(message.value())).schema.names:
            return batch["transaction_id"][0].as_py() if len(batch) else ""
    return None


def _rekeyed(kafka: Kafka) -> Handled:
    """Each partition's first run of payments that are on the transactions topic. Any later one there is a repeat."""
    batches = (ids for ids, _ in _ids(kafka, kafka.topics.transactions))
    if not len(copied := np.unique(np.concatenate([np.empty(0, np.int64), *batches]))):
        return
    for partition in kafka.partitions(source := inputs(kafka)["rekeyer"]):
        begun = False
        for ids, offsets in _ids(kafka, source, {partition: 0}):
            found = copied.searchsorted(ids, "left") < copied.searchsorted(ids, "right")
            # The copies of the oldest records may have expired.
            missing = ~found & (begun | np.logical_or.accumulate(found))
            end = missing.argmax() if missing.any() else len(found)
            if found[:end].any():
                begun = True
                yield partition, int(offsets[end - 1]) + 1
            if missing.any():
                break


def _ids(kafka: Kafka, topic: str, starts: dict[int, int] | None = None) -> Iterator[tuple[Array, Array]]:
    """The fingerprints of a topic's payments, with their offsets."""
    with closing(kafka.read_all(topic, starts)) as messages:
        while some := list(islice(messages, _RECORDS_AT_ONCE)):
            rows = ingest_serde(kafka).transactions(some)
            yield fingerprints(rows.batch["transaction_id"]), np.array([each.offset() for each in some])[rows.positions]
