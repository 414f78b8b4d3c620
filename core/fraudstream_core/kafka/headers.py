"""The record headers that fraudstream sets."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from typing import Any

from confluent_kafka import Message

# On a transaction or a batch of features: read the control topic to this offset first.
CONTROL = "fraudstream-control"
# On a batch: its partition of the transactions topic, and how far that has been handled.
SOURCE, SOURCE_OFFSET = "fraudstream-source", "fraudstream-source-offset"
# On a batch of features: it has its decisions, so it is for the retrainer and not for a scorer.
SCORED = "fraudstream-scored"
# On the events that moved cards have brought: the first offset that needed them, and the format of card state.
MOVED, FORMAT = "fraudstream-moved", "fraudstream-format"

_OURS = {CONTROL, SOURCE, SOURCE_OFFSET, SCORED, MOVED, FORMAT}


def partitions_for(source: int, count: int) -> list[int]:
    """Where a topic of ours may hold a source's batches. They go to `source % count`, and the count can have grown."""
    return list(dict.fromkeys(source % earlier for earlier in range(1, count + 1)))


def number(message: Message, name: str) -> int | None:
    """For a reader that needs just one header of a message."""
    return highest([message]).get(name)


def highest(messages: Iterable[Message]) -> dict[str, int]:
    """The highest number in each of our headers.

    Ask once for each message: the client fails on a header whose name is not UTF-8, and crashes if asked again.
    """
    found: list[Any] = []
    unread = filter(None, map(Message.headers, messages))
    while True:
        with suppress(SystemError, UnicodeDecodeError):
            found.extend(unread)
            break
    ours = ((name, value) for name, value in set(chain.from_iterable(found)) if name in _OURS and value)
    return dict(sorted((name, int(value)) for name, value in ours if value.isdigit() and len(value) < 19))
