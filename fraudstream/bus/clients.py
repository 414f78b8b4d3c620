"""How every Kafka client is configured: our defaults, then the bank's settings, then the caller's options."""

import re
import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, consistent, fnv1a, murmur2
from confluent_kafka.admin import AdminClient

from fraudstream.settings import Settings
from fraudstream_schemas.errors import BadSetting

PARTITIONERS: dict[str, Callable[[bytes, int], int]] = {"murmur2": murmur2, "consistent": consistent, "fnv1a": fnv1a}

_COMMON = {
    # Otherwise a broker that allows it creates any topic that a producer names.
    "allow.auto.create.topics": False,
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1_000,
}
_PRODUCER = {
    # Java's partitioner, so that a card has one partition whoever sends it.
    "partitioner": "murmur2_random",
    "enable.idempotence": True,
    "linger.ms": 5,
    # A transaction begun just after another is refused at first, and the default waits 100 ms to retry.
    "retry.backoff.ms": 1,
    "retry.backoff.max.ms": 200,
    "queue.buffering.max.messages": 0,
    "delivery.report.only.error": True,
    # A dead worker's open transaction holds up readers, and its successor, for this long and up to 10 s more.
    "transaction.timeout.ms": 8_000,
}
_CONSUMER = {
    "isolation.level": "read_committed",
    "enable.auto.commit": False,
    # Any other choice would skip expired records without a word.
    "auto.offset.reset": "error",
    "fetch.queue.backoff.ms": 5,
    "fetch.wait.max.ms": 100,
    "session.timeout.ms": 10_000,
    "heartbeat.interval.ms": 500,
}
_DEFAULTS: dict[type, dict[str, Any]] = {Producer: _PRODUCER, Consumer: _CONSUMER, AdminClient: {}}


def new_client(kind: type, settings: Settings, options: dict[str, Any]) -> Any:
    theirs = settings.bus.client
    # The client's own log repeats each failed connection many times a second; we report it once.
    # Its fatal errors reach us as exceptions, so they stay in a queue and off standard error.
    quiet = {} if "debug" in theirs else {"log_level": 0, "log.queue": True}
    try:
        return kind(_COMMON | quiet | {"bootstrap.servers": settings.kafka} | _DEFAULTS[kind] | theirs | options)
    except KafkaException as error:
        cause = error.args[0].str()
        # A value that it quotes may be a secret under the wrong name.
        raise BadSetting(f"Bad setting bus.client: {re.sub(r'value .*(?= for )', 'value', cause)}") from None


def partitioner_of(settings: Settings) -> Callable[[bytes, int], int]:
    name = str((_PRODUCER | settings.bus.client)["partitioner"])
    if not (partitioner := PARTITIONERS.get(name.removesuffix("_random"))):
        raise BadSetting(f"The partitioner {name} does not keep a card on one partition")
    return partitioner


def why_unreachable(settings: Settings) -> str | None:
    """A refused password or certificate is told only to a callback. Any call just times out."""
    errors: list[KafkaError] = []
    probe, deadline = new_client(AdminClient, settings, {"error_cb": errors.append}), time.monotonic() + 2
    while not errors and time.monotonic() < deadline:
        probe.poll(0.05)
    # Without its timing, the same fault has the same words, and is logged once.
    return re.sub(r"^\S+: |after \d+ms ", "", errors[0].str()) if errors else None
