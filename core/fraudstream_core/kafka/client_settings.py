"""Which of the Kafka client's settings `bus.client` may hold."""

from typing import Any

_GUARANTEES = "the guarantees depend on it, so remove it"
_EAGER = "workers use the classic group protocol, and give up all their partitions in a rebalance"

_REFUSED = {
    "bootstrap.servers": "use the setting kafka",
    "metadata.broker.list": "use the setting kafka",
    "group.id": "each role has a group, named after bus.namespace",
    "transactional.id": "each worker has one, named after bus.namespace",
    "group.instance.id": "workers with one id would fence each other, so remove it",
    "group.remote.assignor": _EAGER,
    "allow.auto.create.topics": _GUARANTEES,
    "auto.commit.enable": _GUARANTEES,
    "auto.offset.reset": _GUARANTEES,
    "enable.auto.commit": _GUARANTEES,
    "enable.idempotence": _GUARANTEES,
    "isolation.level": _GUARANTEES,
    "test.mock.num.brokers": _GUARANTEES,
    "topic.blacklist": _GUARANTEES,
    "logger": "it takes a Python object; use debug for the client's own log",
}
_ONLY = {
    "acks": (("all", "-1"), "a decision must outlast its broker"),
    "delivery.report.only.error": (("true",), "each client sets it as it needs"),
    "enable.partition.eof": (("false",), "each client sets it as it needs"),
    "group.protocol": (("classic",), _EAGER),
    "group.protocol.type": (("consumer",), _EAGER),
    "partition.assignment.strategy": (("range", "roundrobin"), _EAGER),
    "partitioner": (
        tuple(name + end for name in ("murmur2", "consistent", "fnv1a") for end in ("", "_random")),
        "a card must stay on one partition",
    ),
}
_ALIASES = {
    "request.required.acks": "acks",
    "delivery.timeout.ms": "message.timeout.ms",
    "compression.codec": "compression.type",
}


def canonical(name: str) -> str:
    """Returns a librdkafka setting's canonical name, resolving aliases and the optional `topic.` prefix."""
    if not name.startswith(("topic.metadata.", "topic.blacklist")):
        name = name.removeprefix("topic.")
    return _ALIASES.get(name, name)


def check_client_settings(client: dict[str, Any]) -> None:
    for name, value in client.items():
        if why := _REFUSED.get(canonical(name)):
            raise ValueError(f"{name} cannot be set here: {why}")
        if canonical(name) in _ONLY:
            allowed, why = _ONLY[canonical(name)]
            if not {each.strip() for each in str(value).lower().split(",")} <= set(allowed):
                raise ValueError(f"{name} can only be {' or '.join(allowed)}: {why}")
