"""Copies alerts, labels, drift reports and decision counts from Kafka into the database, each exactly once."""

import logging
from collections.abc import Iterator
from contextlib import closing
from threading import Event
from typing import TypeVar

import msgspec
import pyarrow as pa
from sqlalchemy import Connection, insert, select, update

from fraudstream.console.cases.builder import redacted_labels, store_alerts, store_labels
from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import drift_reports, positions
from fraudstream.console.redaction import redacted_alerts, redacted_report
from fraudstream.console.sync import counters
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import InputBatch, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Label

log = logging.getLogger(__name__)

Decoded = TypeVar("Decoded")


class _AlreadyIngested(Exception):
    """Another console on the same database has already stored these records."""


def ingest(kafka: Kafka, database: Database, stop: Event) -> None:
    try:
        _Ingester(kafka, database).run(stop)
    except _AlreadyIngested:
        stop.wait(5)


class _Ingester:
    """Stores the Kafka offsets in the same database transaction as the records, so it needs no consumer group."""

    def __init__(self, kafka: Kafka, database: Database) -> None:
        self._kafka, self._database, self._topics = kafka, database, kafka.topics
        self._serde = ingest_serde(kafka)
        topics = (self._topics.alerts, self._topics.labels, self._topics.drift, self._topics.features)
        ids = self._topic_ids = {topic: kafka.topic_id(topic) for topic in topics}
        tps = kafka.topic_partitions(*topics)
        with database.writing(exclusive=True) as connection:
            starts = [{"topic_id": ids[tp.topic], "partition": tp.partition, "next_offset": BEGINNING} for tp in tps]
            connection.execute(upsert(connection, positions).on_conflict_do_nothing(), starts)
            stored = {(row.topic_id, row.partition): row.next_offset for row in connection.execute(select(positions))}
        self._offsets = {tp: stored[ids[tp.topic], tp.partition] for tp in tps}

    def run(self, stop: Event) -> None:
        # Waiting for more to arrive keeps a trickle of records from waking this process for each one.
        with closing(self._kafka.open_reader({"fetch.min.bytes": 1_000_000, "fetch.wait.max.ms": 250})) as reader:
            reader.assign(self._offsets)
            # A new partition ends this run, and the next one stores a position for it.
            while not (stop.is_set() or reader.assign_new_partitions()):
                if any((polled := reader.poll(0.25, 1_000)).values()):
                    self._store({topic: InputBatch.of(topic) for topic in self._topic_ids} | polled, reader.positions)

    def _store(self, by_topic: dict[str, InputBatch], read: dict[TopicPartition, int]) -> None:
        topics, reached = self._topics, {tp: offset for tp, offset in read.items() if offset != self._offsets[tp]}
        batches = list(_scored_batches(by_topic[topics.features]))
        tokens, alerts = self._serde.tokens, self._decode(by_topic[topics.alerts], Alert)
        alerts, labels = alerts and redacted_alerts(alerts, tokens), self._labels(by_topic[topics.labels])
        reports = encode([redacted_report(each, tokens) for each in self._decode(by_topic[topics.drift], DriftReport)])
        # Exclusive, or a label and its alert, ingested by two consoles at once, could miss each other.
        with self._database.writing(exclusive=True) as connection:
            for tp, offset in sorted(reached.items()):
                self._advance(connection, tp, offset)
            if alerts:
                store_alerts(connection, alerts)
            store_labels(connection, redacted_labels(connection, labels, alerts, tokens))
            if reports:
                connection.execute(insert(drift_reports), [{"body": body} for body in reports])
            if batches:
                counters.count(connection, batches)
        self._offsets |= reached

    def _advance(self, connection: Connection, tp: TopicPartition, offset: int) -> None:
        if_unchanged = update(positions).where(
            positions.c.topic_id == self._topic_ids[tp.topic],
            positions.c.partition == tp.partition,
            positions.c.next_offset == self._offsets[tp],
        )
        if not connection.execute(if_unchanged.values(next_offset=offset)).rowcount:
            raise _AlreadyIngested

    def _decode(self, records: InputBatch, kind: type[Decoded]) -> list[Decoded]:
        events = []
        for record in records:
            try:
                events.append(msgspec.json.decode(self._serde.framing.read_record(record), type=kind))
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                _log_skipped(record.topic, record.offset, error)
        return events

    def _labels(self, records: InputBatch) -> list[Label]:
        if not records:
            return []
        rows = self._serde.labels(records)
        for rejection in rows.rejections:
            _log_skipped(records.topic, records.offsets[rejection.position], rejection.detail)
        return [Label(**row) for row in rows.batch.to_pylist()]


def _log_skipped(topic: str, offset: int, cause: object) -> None:
    log.warning("The console passes over offset %s of %s: %s", offset, topic, cause)


def _scored_batches(records: InputBatch) -> Iterator[tuple[int, pa.RecordBatch]]:
    for record in records:
        try:
            if headers.numbers(record).get(headers.SCORED) == 1 and len(batch := read_batch(record.value)):
                yield record.timestamp_ms, batch.select(counters.COLUMNS)
        except (InvalidBatch, KeyError) as error:
            _log_skipped(record.topic, record.offset, error)
