"""Reads and publishes control records."""

import logging
import secrets
from collections.abc import Iterable

import msgspec
from confluent_kafka import Message

from fraudstream_core.control.index import ControlIndex, key_of
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import OutputBatch, transaction
from fraudstream_core.kafka.producer import Records
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.control import ControlRecord, decode_control

log = logging.getLogger(__name__)


def control_records(kafka: Kafka, records: Iterable[ControlRecord]) -> Records:
    records = list(records)
    return Records(kafka.topics.control, encode(records), [record.key for record in records])


def add_control(output: OutputBatch, kafka: Kafka, records: Iterable[ControlRecord]) -> None:
    output.add(*control_records(kafka, records))


def publish_control(kafka: Kafka, records: Iterable[ControlRecord]) -> None:
    """All of the records or none."""
    with transaction(kafka, f"publisher-{secrets.token_hex(6)}") as output:
        add_control(output, kafka, records)


def readable_control(message: Message) -> ControlRecord | None:
    try:
        return decode_control(value) if (value := message.value()) else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        log.error("The control record at offset %s is ignored: %s", message.offset(), error)
        return None


def read_index(kafka: Kafka) -> ControlIndex:
    index = ControlIndex()
    for message in kafka.read_all(kafka.topics.control):
        index.note(message, readable_control(message) if key_of(message).startswith(ControlIndex.DECODED) else None)
    return index
