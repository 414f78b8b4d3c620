"""Records that get no decision, with their cause and origin."""

from contextlib import suppress
from typing import Any

from fraudstream_core.pan.masking import masked_record, without_secrets
from fraudstream_core.serde.framing import BadFrame
from fraudstream_core.serde.ingest import IngestSerde
from fraudstream_schemas.events import DeadLetter
from fraudstream_schemas.limits import MAX_RECORD_BYTES
from fraudstream_schemas.validation import Rejection

_MAX_KEY_BYTES = _MAX_DETAIL_LENGTH = 1024


def dead_letter(entry: IngestSerde, message: Any, rejection: Rejection, safe_value: bytes | None = None) -> DeadLetter:
    """The record stays whole at its origin. Here it is cut short past the size limit, and its numbers are masked."""
    key, (value,), detail = message.key(), entry.framing.values([message]), rejection.detail.encode(errors="replace")
    with suppress(BadFrame):
        value = value and entry.framing.read_message(message)
    size = len(safe_value or value or b"")
    if entry.tokens.enabled:
        key, value = key and masked_record(key), value and masked_record(value)
        detail = masked_record(detail) or b""
    elif value:
        value = without_secrets(value.decode("latin-1")).encode("latin-1")
    value = safe_value or value
    return DeadLetter(
        rejection.cause,
        detail.decode()[:_MAX_DETAIL_LENGTH],
        message.topic(),
        message.partition(),
        message.offset(),
        key and key[:_MAX_KEY_BYTES],
        value and value[:MAX_RECORD_BYTES],
        truncated=size > MAX_RECORD_BYTES or (size > 0 and value is None),
    )
