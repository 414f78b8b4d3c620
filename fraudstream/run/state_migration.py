"""Replaces the card numbers in the stored card state with tokens, before a worker starts."""

import time
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import takewhile

import pyarrow as pa

from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_aggregator.state.tokenise import tokenise_state
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_core.redis_client import connect_redis
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch

# Decisions wait for the migration, so the features topic is read backwards for no longer than this.
_READING_SECONDS, _OFFSETS_AT_ONCE = 30, 2_000


def migrate_redis(kafka: Transport[AggregatorSettings]) -> None:
    settings, tokens, partitions = kafka.settings, checked_tokens(kafka), kafka.partitions(kafka.topics.transactions)
    with closing(connect_redis(settings)) as redis:
        limit = settings.features.max_card_events
        tokenise_state(redis, settings.bus.namespace, partitions, limit, tokens, _latest_batches(kafka))


def _latest_batches(kafka: Transport) -> Iterator[pa.RecordBatch]:
    """Yields batches of the features topic, starting near its end, for as long as there is time."""
    topic, deadline = kafka.topics.features, time.monotonic() + _READING_SECONDS
    firsts, ends = kafka.offsets(topic, end=False), kafka.offsets(topic)
    while unread := {partition: end for partition, end in ends.items() if end > firsts[partition]}:
        for partition, end in unread.items():
            ends[partition] = max(firsts[partition], end - _OFFSETS_AT_ONCE)
            with closing(kafka.read_all(topic, {partition: ends[partition]})) as messages:
                for message in takewhile(lambda each: each.offset < end, messages):  # noqa: B023
                    if time.monotonic() > deadline:
                        return
                    with suppress(InvalidBatch):
                        yield read_batch(message.value)
