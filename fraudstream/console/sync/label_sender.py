"""The transactional outbox of verdicts: each stays in `unsent_labels` until the labels topic has it."""

from contextlib import closing
from threading import Event

import msgspec
from sqlalchemy import delete, select

from fraudstream.console.cases import verdicts
from fraudstream.console.db.database import Database
from fraudstream.console.db.tables import held_verdicts, unsent_labels
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Records
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import wall_clock_ms


def send_labels(kafka: Kafka, database: Database, stop: Event) -> None:
    """Sends stored verdicts until `stop` is set. A crash may send one twice, which changes nothing."""
    with closing(kafka.open_producer()) as producer:
        stopping = False
        while not stopping:
            stopping = stop.wait(0.2)
            _release_verdicts(database, stopping)
            oldest = select(unsent_labels.c.body).order_by(unsent_labels.c.id).limit(5_000)
            with database.reading() as connection:
                bodies = list(connection.scalars(oldest))
            if not bodies:
                continue
            keys = [msgspec.json.decode(body)["transaction_id"] for body in bodies]
            producer.send(Records(kafka.topics.labels, ingest_serde(kafka).frame_labels(bodies), keys))
            if cause := producer.flush(TIMEOUT_SECONDS / 2):
                raise Unreachable(f"Verdicts are kept until Kafka takes them: {cause}")
            with database.writing() as connection:
                # SQLite uses an id again once its row has gone, so rows are deleted by their body.
                connection.execute(delete(unsent_labels).where(unsent_labels.c.body.in_(bodies)))


def _release_verdicts(database: Database, stopping: bool) -> None:
    """Moves the verdicts whose time for an undo is over to the outbox. A console that stops leaves none waiting."""
    is_due = held_verdicts.c.due_ms <= wall_clock_ms() + (verdicts.UNDO_MS if stopping else 0)
    with database.reading() as connection:
        if not connection.execute(select(held_verdicts).where(is_due).limit(1)).first():
            return
    with database.writing(exclusive=True) as connection:
        verdicts.release(connection, is_due)
