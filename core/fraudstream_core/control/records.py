"""Reads and publishes control records."""

import logging
import secrets
from collections.abc import Iterable

import msgspec

from fraudstream_core.control.index import ControlIndex, key_of
from fraudstream_core.kafka.commits import transaction
from fraudstream_core.kafka.records import Record, Records
from fraudstream_core.kafka.transport import Transport
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.control import ControlRecord, decode_control

log = logging.getLogger(__name__)


def control_records(kafka: Transport, records: Iterable[ControlRecord]) -> Records:
    records = list(records)
    return Records(kafka.topics.control, encode(records), [record.key for record in records])


def tombstones(kafka: Transport, keys: list[str]) -> Records:
    return Records(kafka.topics.control, [None] * len(keys), keys)


def publish_control(kafka: Transport, records: Iterable[ControlRecord]) -> None:
    """Sends the records in one transaction."""
    with transaction(kafka, f"publisher-{secrets.token_hex(6)}") as output:
        output.add(control_records(kafka, records))


def try_decode_control(record: Record) -> ControlRecord | None:
    """Decodes a control record. Returns None for a tombstone, and for a corrupt record, which is logged."""
    try:
        return decode_control(record.value) if record.value else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        log.error("The control record at offset %s is ignored: %s", record.offset, error)
        return None


def read_index(kafka: Transport) -> ControlIndex:
    index = ControlIndex()
    for record in kafka.read_all(kafka.topics.control):
        index.add(record, try_decode_control(record) if key_of(record).startswith(ControlIndex.DECODED) else None)
    return index
