"""Takes alerts, labels, drift reports and counts from Kafka into the database, each exactly once."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from threading import Event
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from confluent_kafka import OFFSET_BEGINNING, TopicPartition
from sqlalchemy import Connection, insert, select, update

from fraudstream.console.cases.builder import redacted_labels, store_alerts, store_labels
from fraudstream.console.db.database import Database, upsert
from fraudstream.console.db.tables import drift_reports, positions
from fraudstream.console.redaction import redacted_alerts, redacted_report
from fraudstream.console.sync import counters
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.cluster import Kafka, at_end
from fraudstream_core.kafka.new_partitions import NewPartitions
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Label

log = logging.getLogger(__name__)

Record = TypeVar("Record")


class _Overtaken(Exception):
    """Another console on the same database has taken in these records."""


def take_in(kafka: Kafka, database: Database, stop: Event) -> None:
    try:
        _Intake(kafka, database).run(stop)
    except _Overtaken:
        stop.wait(5)


class _Intake:
    """Offsets are stored with what they brought, in one transaction, so no consumer group is needed."""

    def __init__(self, kafka: Kafka, database: Database) -> None:
        self._kafka, self._database, self._topics = kafka, database, kafka.topics
        self._entry = ingest_serde(kafka)
        topics = (self._topics.alerts, self._topics.labels, self._topics.drift, self._topics.features)
        self._ids = {topic: kafka.topic_id(topic) for topic in topics}
        places = [(topic, partition) for topic in topics for partition in kafka.partitions(topic)]
        with database.writing(exclusive=True) as connection:
            starts = [
                {"topic_id": self._ids[topic], "partition": partition, "next_offset": OFFSET_BEGINNING}
                for topic, partition in places
            ]
            connection.execute(upsert(connection, positions).on_conflict_do_nothing(), starts)
            stored = {(row.topic_id, row.partition): row.next_offset for row in connection.execute(select(positions))}
        self._next = {(topic, partition): stored[self._ids[topic], partition] for topic, partition in places}

    def run(self, stop: Event) -> None:
        # Waiting for more to arrive keeps a trickle of records from waking this process for each one.
        options: dict[str, Any] = {
            "auto.offset.reset": "earliest",
            "fetch.min.bytes": 1_000_000,
            "fetch.wait.max.ms": 250,
        }
        with closing(self._kafka.consumer(**options)) as consumer:
            consumer.assign([TopicPartition(*place, offset) for place, offset in self._next.items()])
            # A new partition ends this run, and the next one stores a position for it.
            new_partitions = NewPartitions(self._kafka, consumer, self._ids)
            while not (stop.is_set() or new_partitions.assign()):
                if messages := [message for message in consumer.consume(1_000, 0.25) if not at_end(message)]:
                    self._store(messages)

    def _store(self, messages: list[Any]) -> None:
        by_topic, topics = defaultdict(list), self._topics
        for message in messages:
            by_topic[message.topic()].append(message)
        reached = {(message.topic(), message.partition()): message.offset() + 1 for message in messages}
        batches = list(_scored_batches(by_topic[topics.features]))
        tokens, alerts = self._entry.tokens, self._decoded(by_topic[topics.alerts], Alert)
        alerts, labels = alerts and redacted_alerts(alerts, tokens), self._labels(by_topic[topics.labels])
        reports = encode([redacted_report(each, tokens) for each in self._decoded(by_topic[topics.drift], DriftReport)])
        # Otherwise a label and its alert, taken in by two consoles at once, would not see each other.
        with self._database.writing(exclusive=True) as connection:
            for place, offset in sorted(reached.items()):
                self._advance(connection, *place, offset)
            if alerts:
                store_alerts(connection, alerts)
            store_labels(connection, redacted_labels(connection, labels, alerts, tokens))
            if reports:
                connection.execute(insert(drift_reports), [{"body": body} for body in reports])
            if batches:
                counters.count(connection, batches)
        self._next |= reached

    def _advance(self, connection: Connection, topic: str, partition: int, offset: int) -> None:
        unmoved = update(positions).where(
            positions.c.topic_id == self._ids[topic],
            positions.c.partition == partition,
            positions.c.next_offset == self._next[topic, partition],
        )
        if not connection.execute(unmoved.values(next_offset=offset)).rowcount:
            raise _Overtaken

    def _decoded(self, messages: list[Any], kind: type[Record]) -> list[Record]:
        records = []
        for message in messages:
            try:
                records.append(msgspec.json.decode(self._entry.framing.read_message(message), type=kind))
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                _pass_over(message, error)
        return records

    def _labels(self, messages: list[Any]) -> list[Label]:
        if not messages:
            return []
        rows = self._entry.labels(messages)
        for rejection in rows.rejections:
            _pass_over(messages[rejection.position], rejection.detail)
        return [Label(**row) for row in rows.batch.to_pylist()]


def _pass_over(message: Any, cause: object) -> None:
    log.warning("The console passes over offset %s of %s: %s", message.offset(), message.topic(), cause)


def _scored_batches(messages: list[Any]) -> Iterator[tuple[int, pa.RecordBatch]]:
    for message in messages:
        try:
            if headers.number(message, headers.SCORED) == 1 and len(batch := read_batch(message.value())):
                yield message.timestamp()[1], batch.select(counters.COLUMNS)
        except (InvalidBatch, KeyError) as error:
            _pass_over(message, error)
