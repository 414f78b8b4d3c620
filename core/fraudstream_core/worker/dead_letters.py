"""Makes dead letters of the records that get no decision, with their cause and origin."""

from contextlib import suppress
from functools import partial

import numpy as np

from fraudstream_core.kafka.records import InputBatch, Record
from fraudstream_core.pan.masking import masked_record, without_secrets
from fraudstream_core.serde.framing import BadFrame
from fraudstream_core.serde.ingest import IngestSerde
from fraudstream_schemas.events import DeadLetter
from fraudstream_schemas.limits import MAX_RECORD_BYTES
from fraudstream_schemas.validation import Rejection

_MAX_KEY_BYTES = _MAX_DETAIL_LENGTH = 1024


def dead_letters(serde: IngestSerde, batch: InputBatch, rejections: list[Rejection]) -> list[DeadLetter]:
    if not (rejections := sorted(rejections)):
        return []
    records = batch.take(np.array([each.position for each in rejections]))
    return list(map(partial(dead_letter, serde), records, rejections))


def dead_letter(
    serde: IngestSerde, record: Record, rejection: Rejection, safe_value: bytes | None = None
) -> DeadLetter:
    """A copy of the record with its card numbers masked, cut short past the size limit. The original stays whole."""
    key, value, detail = record.key, serde.framing.value(record), rejection.detail.encode(errors="replace")
    with suppress(BadFrame):
        value = value and serde.framing.read_record(record)
    size = len(safe_value or value or b"")
    if serde.tokens.enabled:
        key, value = key and masked_record(key), value and masked_record(value)
        detail = masked_record(detail) or b""
    elif value:
        value = without_secrets(value.decode("latin-1")).encode("latin-1")
    value = safe_value or value
    return DeadLetter(
        rejection.cause,
        detail.decode()[:_MAX_DETAIL_LENGTH],
        record.topic,
        record.partition,
        record.offset,
        key and key[:_MAX_KEY_BYTES],
        value and value[:MAX_RECORD_BYTES],
        truncated=size > MAX_RECORD_BYTES or (size > 0 and value is None),
    )
