"""Sends verdicts to the labels topic. Each stays in the database until Kafka has confirmed it."""

from contextlib import closing
from threading import Event

import msgspec
from sqlalchemy import delete, select

from fraudstream.bus.entry import entry_to
from fraudstream.bus.kafka import TIMEOUT_SECONDS, Kafka
from fraudstream.bus.sending import Records, Sender
from fraudstream.console.database import Database
from fraudstream.console.tables import unsent_labels
from fraudstream_schemas.errors import Unreachable


def send_labels(kafka: Kafka, database: Database, stop: Event) -> None:
    """A crash between the send and the delete repeats a label exactly, which changes nothing."""
    with closing(Sender(kafka)) as sender:
        stopping = False
        while not stopping:
            stopping = stop.wait(0.2)
            with database.reading() as connection:
                rows = connection.execute(select(unsent_labels).order_by(unsent_labels.c.id).limit(5_000)).all()
            if not rows:
                continue
            bodies = [row.body for row in rows]
            keys = [msgspec.json.decode(body)["transaction_id"] for body in bodies]
            sender.send(Records(kafka.topics.labels, entry_to(kafka).label_records(bodies), keys))
            if cause := sender.trouble(TIMEOUT_SECONDS / 2):
                raise Unreachable(f"Verdicts are kept until Kafka takes them: {cause}")
            with database.writing() as connection:
                # SQLite uses an id again once its row has gone, so the body is what names a label.
                connection.execute(delete(unsent_labels).where(unsent_labels.c.body.in_(bodies)))
