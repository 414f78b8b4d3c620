"""How every Kafka client is configured: our defaults, then the bank's settings, then the caller's options."""

import re
import time
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, consistent, fnv1a, murmur2
from confluent_kafka.admin import AdminClient

from fraudstream_core.kafka.client_settings import canonical
from fraudstream_core.kafka.size_limits import SMALLEST_LIMIT
from fraudstream_core.settings import CoreSettings
from fraudstream_schemas.errors import BadSetting

PARTITIONERS: dict[str, Callable[[bytes, int], int]] = {"murmur2": murmur2, "consistent": consistent, "fnv1a": fnv1a}

_COMMON = {
    # Otherwise a broker that allows it creates any topic that a producer names.
    "allow.auto.create.topics": False,
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 1_000,
    # By default this follows the refresh interval, and a short outage would empty the client's cache.
    "metadata.max.age.ms": 900_000,
}
_PRODUCER = {
    # Java's partitioner, so that a card has one partition whoever sends it.
    "partitioner": "murmur2_random",
    "enable.idempotence": True,
    "linger.ms": 5,
    # It halves the features topic for little CPU, and every Kafka client reads it.
    "compression.type": "lz4",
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
# A longer wait for new partitions would hold up their payments, and a longer fetch would pass for an outage.
_METADATA_REFRESH_MS, _LONGEST_FETCH_WAIT_MS = 3_000, 2_000


def new_client(kind: type, settings: CoreSettings, options: dict[str, Any]) -> Any:
    theirs = _theirs(settings)
    # The client's own log repeats each failed connection many times a second; we report it once.
    # Its fatal errors reach us as exceptions, so they stay in a queue and off standard error.
    quiet = {} if "debug" in theirs else {"log_level": 0, "log.queue": True}
    config = _COMMON | quiet | {"bootstrap.servers": settings.kafka} | _DEFAULTS[kind] | theirs | options
    refresh = "topic.metadata.refresh.interval.ms"
    ceilings = {refresh: _METADATA_REFRESH_MS, "fetch.wait.max.ms": _LONGEST_FETCH_WAIT_MS}
    if kind is not AdminClient:
        config.setdefault(refresh, _METADATA_REFRESH_MS)
    if "transactional.id" in config:
        # Nothing in a transaction can take longer than the transaction.
        longest = _number(config, "transaction.timeout.ms")
        ceilings |= {"message.timeout.ms": longest, "socket.timeout.ms": longest}
    for name in ceilings.keys() & config:
        # Zero means no limit, except for a fetch's wait.
        least = 0 if name == "fetch.wait.max.ms" else 1
        if not least <= _number(config, name) <= ceilings[name]:
            config[name] = ceilings[name]
    try:
        return kind(config)
    except KafkaException as error:
        cause = error.args[0].str()
        # A value that it quotes may be a secret under the wrong name.
        raise BadSetting(f"Bad setting bus.client: {re.sub(r'value .*(?= for )', 'value', cause)}") from None


def check_clients(settings: CoreSettings) -> None:
    """Validates `bus.client` at startup, by building each kind of client and checking for conflicting values."""
    if not settings.bus.client:
        return
    unconnected = settings.model_copy(update={"kafka": ""})
    new_client(Producer, unconnected, {})
    new_client(Producer, unconnected, {"transactional.id": "unused"})
    new_client(Consumer, unconnected, {"group.id": "unused"}).close()
    config = _CONSUMER | settings.bus.client
    if _number(config, "heartbeat.interval.ms") >= (session := _number(config, "session.timeout.ms")):
        raise BadSetting(f"Bad setting bus.client: heartbeat.interval.ms must be below session.timeout.ms ({session})")
    # A record that is larger than the producer's whole queue would wait for room for ever.
    for name, least in (("message.max.bytes", SMALLEST_LIMIT), ("queue.buffering.max.kbytes", 1_024)):
        if name in config and _number(config, name) < least:
            raise BadSetting(f"Bad setting bus.client: {name} must be at least {least}")


def _theirs(settings: CoreSettings) -> dict[str, Any]:
    return {canonical(name): value for name, value in settings.bus.client.items()}


def _number(config: dict[str, Any], name: str) -> int:
    try:
        return int(config[name])
    except ValueError:
        raise BadSetting(f"Bad setting bus.client: {name} must be a whole number") from None


def partitioner_of(settings: CoreSettings) -> Callable[[bytes, int], int]:
    return PARTITIONERS[str((_PRODUCER | _theirs(settings))["partitioner"]).lower().removesuffix("_random")]


def why_unreachable(settings: CoreSettings) -> str | None:
    """Probes the cluster and returns its first error, since SASL and TLS failures reach only `error_cb`."""
    errors: list[KafkaError] = []
    probe, deadline = new_client(AdminClient, settings, {"error_cb": errors.append}), time.monotonic() + 2
    while not errors and time.monotonic() < deadline:
        probe.poll(0.05)
    # Without its timing, the same fault has the same words, and is logged once.
    return re.sub(r"^\S+: |after \d+ms ", "", errors[0].str()) if errors else None
