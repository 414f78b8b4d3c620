"""What Kafka says of a poll's messages, as columns."""

from operator import itemgetter
from typing import Any

import numpy as np
from confluent_kafka import Message

from fraudstream_schemas.columns import Array


def positions(messages: list[Any]) -> tuple[Array, Array]:
    """Their partitions and their offsets."""
    count = len(messages)
    partitions = np.fromiter(map(Message.partition, messages), np.int64, count)
    return partitions, np.fromiter(map(Message.offset, messages), np.int64, count)


def sent_ms(messages: list[Any]) -> Array:
    return np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, len(messages))
