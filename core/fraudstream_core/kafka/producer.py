"""The transport's producer, on the Kafka client."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice, repeat
from typing import Any

import confluent_kafka as client
import pyarrow as pa
from confluent_kafka import KafkaError, KafkaException

from fraudstream_core.kafka import librdkafka
from fraudstream_core.kafka.commits import in_background
from fraudstream_core.kafka.errors import failure, translated
from fraudstream_core.kafka.records import Commit, Records, TopicPartition
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, KafkaFailure, OnDelivery, Options, Producer
from fraudstream_schemas.errors import BadSetting, Unreachable

# How many records were queued, and the error of the next one.
_Queued = tuple[int, KafkaError | None]


class KafkaProducer(Producer):
    def __init__(self, new_client: Callable[..., Any], transactional_id: str | None, options: Options) -> None:
        self._errors: list[KafkaError] = []
        self._in_transaction, new_client = False, partial(new_client, **options)
        # A transaction that is given more time may be large, and slow to end.
        self._seconds = TIMEOUT_SECONDS * (3 if (own_timeout := options.get("transaction.timeout.ms")) else 1)
        if transactional_id is None:
            self._client = new_client(on_delivery=lambda error, _: self._errors.append(error))
            return
        # Were it to forget its brokers when all are down, it would lose its group's coordinator for good.
        self._client = new_client(**{"transactional.id": transactional_id, "metadata.recovery.strategy": "none"})
        try:
            self._client.init_transactions(self._seconds)
            self._client.list_topics(timeout=TIMEOUT_SECONDS)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.INVALID_TRANSACTION_TIMEOUT:
                if own_timeout:
                    raise BadSetting(f"This needs transaction.max.timeout.ms of {own_timeout} on the brokers") from None
                raise BadSetting("Bad setting bus.client: transaction.timeout.ms is more than Kafka allows") from None
            raise failure(error.args[0]) from error

    @property
    def unsent(self) -> int:
        return len(self._client)

    @translated()
    def send(self, records: Records, on_delivery: OnDelivery | None = None) -> None:
        # The batch call takes nothing but keys and values, and only a commit tells whether they were delivered.
        whole = self._in_transaction and records.are_columns and not on_delivery
        records = records if whole else records.as_objects()
        sent, deadline = 0, time.monotonic() + TIMEOUT_SECONDS
        while True:
            queued, error = (
                self._produce_batch(records, sent) if whole else self._produce_each(records, on_delivery, sent)
            )
            if error is None:
                return
            sent, code = sent + queued, error.code()
            if code == KafkaError._QUEUE_FULL:
                if on_delivery:
                    raise KafkaFailure("The producer's queue is full")
                self._client.flush(1)
            elif code == KafkaError._UNKNOWN_PARTITION and not (whole or on_delivery) and time.monotonic() < deadline:
                # The partition is newer than what this producer knows of the topic.
                self._client.list_topics(records.topic, TIMEOUT_SECONDS)
                time.sleep(0.05)
            else:
                if code == KafkaError._STATE and self._in_transaction:
                    # The transaction has failed, and only the refusal of its commit says why.
                    self.commit()
                raise KafkaException(error)

    @translated()
    def flush(self, seconds: float) -> str | None:
        unsent = self._client.flush(seconds)
        return self._errors[0].str() if self._errors else "no answer" if unsent else None

    @translated()
    def begin(self) -> None:
        self._client.begin_transaction()
        self._in_transaction = True

    @translated()
    def send_offsets(self, offsets: Mapping[TopicPartition, Commit], group_metadata: Any) -> None:
        sent = [client.TopicPartition(*tp, *commit) for tp, commit in offsets.items()]
        send = partial(_retrying, self._client.send_offsets_to_transaction, sent, group_metadata, self._seconds)
        try:
            in_background(send).result(TIMEOUT_SECONDS)
        except TimeoutError:
            # librdkafka ignores this call's timeout, and waits for ever for a coordinator that has left.
            raise Unreachable("Kafka's group coordinator does not take the offsets") from None

    @translated()
    def commit(self) -> None:
        _retrying(self._client.commit_transaction, self._seconds)
        self._in_transaction = False

    def close(self, seconds: float = 3 * TIMEOUT_SECONDS) -> None:
        if self._in_transaction:
            with suppress(KafkaException):
                self._client.abort_transaction(seconds)
        self._client.purge()

    def _produce_batch(self, records: Records, start: int) -> _Queued:
        values, keys = (pa.Array.slice(column, start) for column in (records.values, records.keys))
        return librdkafka.produce(self._client, records.topic, values, keys)

    def _produce_each(self, records: Records, on_delivery: OnDelivery | None, start: int) -> _Queued:
        produce: Any = self._client.produce
        if records.headers:
            produce = partial(produce, headers=records.headers)
        if on_delivery:
            produce = partial(
                produce,
                on_delivery=lambda error, sent: on_delivery(error and error.str(), sent.partition(), sent.offset()),
            )
        columns = [records.values, records.keys or repeat(None), *filter(None, [records.partitions])]
        if records.timestamps_ms:
            # The client takes two callbacks between the partition and the timestamp.
            columns += [repeat(None), repeat(None), records.timestamps_ms]
        queued, error = list[None](), None
        try:
            queued.extend(map(produce, repeat(records.topic), *(islice(column, start, None) for column in columns)))
        except BufferError:
            error = KafkaError(KafkaError._QUEUE_FULL)
        except KafkaException as refusal:
            error = refusal.args[0]
        return len(queued), error


def _retrying(call: Callable[..., None], *arguments: Any) -> None:
    """Makes the call, and once more if Kafka says that it may."""
    try:
        call(*arguments)
    except KafkaException as error:
        if not error.args[0].retriable():
            raise
        call(*arguments)
