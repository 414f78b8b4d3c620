"""Recovers a consumer group's expired offsets from the outputs of its role."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress

import numpy as np

from fraudstream.consumer_groups import input_topics
from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import Record
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import FraudstreamError

# A partition of a role's input, and an offset before which the role has handled it.
Progress = Generator[tuple[int, int]]


class LostOffsets(FraudstreamError):
    pass


def require_offsets(kafka: Transport, role: str) -> None:
    if offsets_are_lost(kafka, role):
        raise LostOffsets(
            f"The group {kafka.group(role)} has no offsets, but our outputs show that it has handled records of "
            f"{input_topics(kafka)[role]}, which would be handled twice. Kafka forgets the offsets of a group that "
            "stays empty. To go on where the outputs end, run `fraudstream restore-offsets`. To handle every retained "
            "record again, add --from-start."
        )


def offsets_are_lost(kafka: Transport, role: str) -> bool:
    """Whether the group has no offsets although it has outputs. A group's offsets expire together."""
    if kafka.committed(role, topic := input_topics(kafka)[role]):
        return False
    with closing(processed_offsets(kafka, role)) as evidence:
        if next(evidence, None) is None:
            return False
    # The outputs may be those of a worker that has just made the group's first commit.
    return not kafka.commits(role, topic, await_open=True)


def processed_offsets(kafka: Transport, role: str) -> Progress:
    ends = kafka.offsets(input_topics(kafka)[role])
    if any(ends.values()):
        with closing({"aggregator": _aggregated, "scorer": _scored, "rekeyer": _rekeyed}[role](kafka)) as evidence:
            # An offset past the end is one of an earlier topic of the same name.
            yield from ((partition, offset) for partition, offset in evidence if offset <= ends.get(partition, 0))


def _aggregated(kafka: Transport) -> Progress:
    """The aggregator's progress. The last batch of each commit names the offset that was committed with it."""
    since_ms = recovery.earlier_topic_until_ms() if (recovery := RecoveryLog.if_exists(kafka)) else 0
    with closing(kafka.read_all(kafka.topics.features)) as records:
        for record in records:
            header = headers.numbers(record) if record.timestamp_ms >= since_ms else {}
            if headers.SOURCE in header and headers.SOURCE_OFFSET in header and _first_id(record) is not None:
                yield header[headers.SOURCE], header[headers.SOURCE_OFFSET]


def _scored(kafka: Transport) -> Progress:
    """The scorer's progress. It writes each unscored batch again with its decisions, in a partition's order."""
    unscored: dict[tuple[int, int | str | None], tuple[int, int]] = {}
    with closing(kafka.read_all(kafka.topics.features)) as records:
        for record in records:
            header = headers.numbers(record)
            source, end, scored = map(header.get, (headers.SOURCE, headers.SOURCE_OFFSET, headers.SCORED))
            if source is None or (scored == 1 and not unscored) or (first_id := _first_id(record)) is None:
                continue
            if scored != 1:
                unscored[source, end or first_id] = record.partition, record.offset + 1
            else:
                yield from filter(None, (unscored.pop((source, name), None) for name in (first_id or None, end)))


def _first_id(record: Record) -> str | None:
    """A batch's first transaction id: empty for an empty batch, and None if no aggregator wrote it."""
    with suppress(InvalidBatch):
        if "partial_history" in (batch := read_batch(record.value)).schema.names:
            return batch["transaction_id"][0].as_py() if len(batch) else ""
    return None


def _rekeyed(kafka: Transport) -> Progress:
    """The rekeyer's progress: each partition's first run of payments that are on the transactions topic too."""
    batches = (ids for ids, _ in _ids(kafka, kafka.topics.transactions))
    if not len(copied := np.unique(np.concatenate([np.empty(0, np.int64), *batches]))):
        return
    for partition in kafka.partitions(source := input_topics(kafka)["rekeyer"]):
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


def _ids(kafka: Transport, topic: str, starts: dict[int, int] | None = None) -> Iterator[tuple[Array, Array]]:
    """The fingerprints of a topic's payments, with their offsets."""
    with closing(kafka.read_batches(topic, starts)) as batches:
        for batch in batches:
            rows = ingest_serde(kafka).transactions(batch)
            yield fingerprints(rows.batch["transaction_id"]), batch.offsets[rows.positions]
