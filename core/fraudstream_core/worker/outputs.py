"""Encodes batches of features, alerts and dead letters, so that each record is within its topic's size limit."""

import logging
from collections.abc import Callable, Iterator
from itertools import repeat

import pyarrow as pa
from msgspec.structs import replace

from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.transport import Transport
from fraudstream_schemas.codecs.arrow import arrow_messages
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.events import Alert, DeadLetter

log = logging.getLogger(__name__)


def batch_values(kafka: Transport, topic: str, batch: pa.RecordBatch) -> list[bytes]:
    """The batch as one Arrow message or more. A row that is too large loses its attributes, and is flagged."""
    limit = kafka.size_limits.value_bytes(topic)

    def fitted(rows: pa.RecordBatch) -> Iterator[bytes]:
        count = min(len(rows), -(-pa.ipc.get_record_batch_size(rows) * 10 // (8 * limit)))
        if count <= 1 and max(map(len, values := list(arrow_messages(rows)))) <= limit:
            yield from values
        elif len(rows) > 1:
            size = -(-len(rows) // max(2, count))
            for start in range(0, len(rows), size):
                yield from fitted(rows.slice(start, size))
        else:
            log.warning("A payment is too large for %s, so it goes there without its attributes", topic)
            yield from arrow_messages(_without_attributes(rows))

    return list(fitted(batch))


def alert_values(kafka: Transport, alerts: list[Alert], framed: Callable[[list[bytes]], list[bytes]]) -> list[bytes]:
    """The encoded alerts. One that is too large loses its payment's attributes."""
    values, limit = framed(encode(alerts)), kafka.size_limits.value_bytes(kafka.topics.alerts)
    if max(map(len, values), default=0) <= limit:
        return values
    log.warning("An alert is too large for %s, so it goes there without its attributes", kafka.topics.alerts)
    return framed(
        encode(
            replace(alert, transaction=replace(alert.transaction, attributes=None, texts=None))
            if len(value) > limit
            else alert
            for alert, value in zip(alerts, values, strict=True)
        )
    )


def dead_letter_records(kafka: Transport, letters: list[DeadLetter]) -> Records:
    """The encoded dead letters. One that is too large has its record cut short."""

    def fitted(letter: DeadLetter, value: bytes) -> bytes:
        if (excess := len(value) - kafka.size_limits.value_bytes(kafka.topics.dead_letters)) <= 0:
            return value
        return encode([replace(letter, value=(letter.value or b"")[:-excess], truncated=True)])[0]

    return Records(kafka.topics.dead_letters, list(map(fitted, letters, encode(letters))))


def _without_attributes(rows: pa.RecordBatch) -> pa.RecordBatch:
    for name, value in (("attributes", None), ("texts", None), ("partial_history", True)):
        if (index := rows.schema.get_field_index(name)) >= 0:
            field = rows.schema.field(index)
            rows = rows.set_column(index, field, pa.array([value] * len(rows), field.type))
    return rows


class FeatureWriter:
    def __init__(self, kafka: Transport, scored: bool) -> None:
        self._kafka, self._topic, self._scored = kafka, kafka.topics.features, scored
        self._partitions = len(kafka.partitions(self._topic))

    def add(self, output: OutputBatch, rows: pa.RecordBatch, source: int, offset: int | None, control: int) -> None:
        """Adds the rows of a `source` partition, which is processed up to `offset`, under the control topic's offset.

        An empty batch goes too, since the retrainer follows `offset` to know how far the fast path has come.
        """
        common = {headers.SOURCE: str(source), headers.CONTROL: str(control), headers.SCORED: str(int(self._scored))}
        final = common | ({headers.SOURCE_OFFSET: str(offset)} if offset else {})
        *values, last = batch_values(self._kafka, self._topic, rows)
        output.add(Records(self._topic, values, None, repeat(source % self._partitions), common))
        output.add(Records(self._topic, [last], None, [source % self._partitions], final))
