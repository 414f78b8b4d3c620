"""Translates the Kafka client's exceptions into the transport's."""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import KafkaError, KafkaException

from fraudstream_core.kafka.acls import GRANT
from fraudstream_core.kafka.transport import Fenced, KafkaFailure, RecordTooLarge

# What a producer is told once another has taken its id, depending on the step that it had reached.
_FENCED = (
    KafkaError._FENCED,
    KafkaError._FATAL,
    KafkaError._STATE,
    KafkaError.PRODUCER_FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_TXN_STATE,
)
_KINDS = dict.fromkeys(_FENCED, Fenced) | {KafkaError.MSG_SIZE_TOO_LARGE: RecordTooLarge}


def failure(error: KafkaError) -> KafkaFailure:
    advice = f" {GRANT}." if "AUTHORIZATION_FAILED" in error.name() else ""
    return _KINDS.get(error.code(), KafkaFailure)(f"Kafka failed: {error.str().rstrip('.')}.{advice}")


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except KafkaException as error:
        raise failure(error.args[0]) from error
