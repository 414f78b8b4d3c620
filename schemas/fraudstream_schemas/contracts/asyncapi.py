"""The AsyncAPI document: each topic, what it holds, and which way it goes."""

from importlib.metadata import version
from typing import Any, NamedTuple

from fraudstream_schemas.topics import Topics

_ARROW = "application/vnd.apache.arrow.stream"
_IN, _OUT, _BOTH_WAYS = ("receive",), ("send",), ("send", "receive")


class _Channel(NamedTuple):
    address: str | None
    description: str
    # The name of its JSON Schema. Without one, it holds Arrow batches.
    event: str | None
    actions: tuple[str, ...]
    key: str | None = None


def _channels(topics: Topics) -> dict[str, _Channel]:
    card = "The card, or for data without cards the transaction."
    return {
        "unkeyed": _Channel(
            None, "The bank's payments under any key, if the setting `rekey_from` names a topic.", "transaction", _IN
        ),
        "transactions": _Channel(
            topics.transactions,
            "The payments to decide on: from the bank, or re-keyed, replayed or posted to the HTTP API.",
            "transaction",
            _BOTH_WAYS,
            card,
        ),
        "labels": _Channel(
            topics.labels, "What payments turned out to be, from the bank and from analysts.", "label", _BOTH_WAYS
        ),
        "decisions": _Channel(
            topics.decisions, "One for each transaction. Read it with `read_committed`.", "decision", _OUT, card
        ),
        "alerts": _Channel(
            topics.alerts, "Decisions other than `allow`. Read it with `read_committed`.", "alert", _OUT, card
        ),
        "drift": _Channel(topics.drift, "A report for each day.", "drift-report", _OUT),
        "dead-letters": _Channel(topics.dead_letters, "Records that got no decision.", "dead-letter", _OUT),
        "control": _Channel(
            topics.control, "Internal: models, merchant risk, rules and lists.", "control", _BOTH_WAYS, "The record."
        ),
        "features": _Channel(topics.features, "Internal: transactions with their features.", None, _BOTH_WAYS),
        "history": _Channel(
            f"{topics.features}.history", "Internal: past transactions that warm the windows.", None, _BOTH_WAYS
        ),
    }


def asyncapi() -> dict[str, Any]:
    channels = _channels(Topics())
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "fraudstream",
            "version": version("fraudstream"),
            "description": "The topics under their default names, with JSON payloads. See also avro/ and protobuf/.",
        },
        "defaultContentType": "application/json",
        "servers": {"kafka": {"host": "127.0.0.1:9092", "protocol": "kafka"}},
        "channels": {
            name: {
                "address": channel.address,
                "description": channel.description,
                "messages": {channel.event or "batch": _message(channel)},
            }
            for name, channel in channels.items()
        },
        "operations": {
            f"{action}-{name}": {"action": action, "channel": {"$ref": f"#/channels/{name}"}}
            for name, channel in channels.items()
            for action in channel.actions
        },
    }


def _message(channel: _Channel) -> dict[str, Any]:
    if not channel.event:
        return {"contentType": _ARROW, "payload": {"type": "string", "format": "binary"}}
    key = {"bindings": {"kafka": {"key": {"type": "string", "description": channel.key}}}} if channel.key else {}
    return {"payload": {"$ref": f"json/{channel.event}.schema.json"}} | key
