"""Sends verdicts to the labels topic. Each stays in the database until Kafka has confirmed it."""

from threading import Event

import msgspec
from confluent_kafka import KafkaError
from sqlalchemy import delete, select

from fraudstream.bus.entry import entry_to
from fraudstream.bus.kafka import TIMEOUT_SECONDS, Kafka
from fraudstream.console.database import Database
from fraudstream.console.tables import unsent_labels
from fraudstream_schemas.errors import Unreachable


def send_labels(kafka: Kafka, database: Database, stop: Event) -> None:
    """A crash between the send and the delete repeats a label exactly, which changes nothing."""
    failures: list[KafkaError] = []
    producer = kafka.producer(on_delivery=lambda error, _: failures.append(error))
    try:
        stopping = False
        while not stopping:
            stopping = stop.wait(0.2)
            with database.reading() as connection:
                rows = connection.execute(select(unsent_labels).order_by(unsent_labels.c.id).limit(5_000)).all()
            if not rows:
                continue
            for row, value in zip(rows, entry_to(kafka).label_records([row.body for row in rows]), strict=True):
                producer.produce(kafka.topics.labels, value, msgspec.json.decode(row.body)["transaction_id"])
            if producer.flush(TIMEOUT_SECONDS / 2) or failures:
                cause = failures[0].str() if failures else "no answer"
                raise Unreachable(f"Verdicts are kept until Kafka takes them: {cause}")
            with database.writing() as connection:
                # SQLite uses an id again once its row has gone, so the body is what names a label.
                connection.execute(delete(unsent_labels).where(unsent_labels.c.body.in_([row.body for row in rows])))
    finally:
        producer.purge()
