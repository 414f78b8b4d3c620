"""The transport's consumers, on the Kafka client."""

from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain
from operator import itemgetter
from typing import Any

import confluent_kafka as client
import numpy as np
from confluent_kafka import KafkaError, KafkaException, Message

from fraudstream_core.kafka import headers
from fraudstream_core.kafka.errors import failure, translated
from fraudstream_core.kafka.records import Commit, InputBatch, TopicPartition, object_column
from fraudstream_core.kafka.transport import (
    TIMEOUT_SECONDS,
    GroupMember,
    Reader,
    Rebalanced,
    RebalanceListener,
    Transport,
)
from fraudstream_schemas.errors import BadSetting, Unreachable

_BAD_SETTINGS = {
    KafkaError.INVALID_SESSION_TIMEOUT: "session.timeout.ms is outside the range that the brokers allow",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "partition.assignment.strategy differs from that of the running workers",
}


class KafkaReader(Reader):
    def __init__(self, transport: Transport, consumer: client.Consumer) -> None:
        super().__init__(transport)
        self._client = consumer

    def close(self) -> None:
        self._client.close()

    @translated()
    def _assign(self, starts: Mapping[TopicPartition, int]) -> None:
        self._client.incremental_assign([client.TopicPartition(*tp, offset) for tp, offset in starts.items()])

    @translated()
    def _unassign(self, tp: TopicPartition) -> None:
        self._client.incremental_unassign([client.TopicPartition(*tp)])

    @translated()
    def _fetch(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        by_topic, ends = dict[str, list[Message]](), {}
        # `consume` alone would wait for a full batch.
        first = self._client.poll(seconds)
        message: Any
        for message in () if first is None else (first, *self._client.consume(limit - 1, 0)):
            if not (error := message.error()):
                by_topic.setdefault(message.topic(), []).append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                ends[TopicPartition(message.topic(), message.partition())] = message.offset()
            else:
                raise failure(error)
        return {topic: _to_columns(topic, messages) for topic, messages in by_topic.items()}, ends


class KafkaGroupMember(GroupMember):
    """`poll` raises what the client would hide: a lost cluster, and any error of the listener."""

    def __init__(
        self,
        transport: Transport,
        new_client: Callable[..., client.Consumer],
        topic: str,
        listener: RebalanceListener,
        cooperative: bool,
    ) -> None:
        self._transport, self._topic, self._listener, self._cooperative = transport, topic, listener, cooperative
        self._brokers_down, self._closing, self._rebalances = False, False, 0
        self._listener_error: Exception | None = None
        self._assigned: list[client.TopicPartition] = []
        self._client = new_client(error_cb=self._on_error)
        callbacks = self._on_assign, lambda _: listener.on_revoke(), lambda _: listener.on_lost()
        with translated():
            self._client.subscribe([topic], *map(self._guarded, callbacks))

    @translated()
    def poll(self, seconds: float, limit: int = 1) -> InputBatch:
        first = self._client.poll(seconds)
        self._check()
        rebalances = self._rebalances
        messages = [] if first is None else [first, *self._client.consume(limit - 1, 0)]
        self._check()
        if error := next(filter(None, map(Message.error, messages)), None):
            cause = _BAD_SETTINGS.get(error.code())
            raise BadSetting(f"Bad setting bus.client: {cause}") if cause else failure(error)
        if self._rebalances != rebalances and self._assigned:
            raise Rebalanced("partitions changed hands in the middle of a poll")
        # Sorting here is cheaper than `by_partition`, which would touch every key and value again.
        messages.sort(key=Message.partition)  # type: ignore[arg-type]
        return _to_columns(self._topic, messages if self._rebalances == rebalances else [])

    @translated()
    def seek(self, partition: int, offset: int) -> None:
        self._client.seek(client.TopicPartition(self._topic, partition, offset))

    @translated()
    def pause(self, partitions: Collection[int]) -> None:
        self._client.pause(self._named(partitions))

    @translated()
    def resume(self, partitions: Collection[int]) -> None:
        self._client.resume(self._named(partitions))

    @translated()
    def positions(self) -> dict[int, int]:
        return {tp.partition: tp.offset for tp in self._client.position(self._assigned) if tp.offset >= 0}

    @translated()
    def lag(self) -> int:
        positions = self.positions()
        ends = (self._client.get_watermark_offsets(tp, cached=True)[1] for tp in self._named(positions))
        return sum(max(0, end - position) for end, position in zip(ends, positions.values(), strict=True))

    @translated()
    def commits(self, partitions: Collection[int]) -> dict[int, Commit]:
        try:
            answers = self._client.committed(self._named(partitions), 3 * TIMEOUT_SECONDS) if partitions else []
        except KafkaException as error:
            raise Unreachable(
                f"Kafka does not give the group's offsets ({error.args[0].str()}). If it is up and this lasts, a "
                "transaction hangs there: see `kafka-transactions.sh find-hanging`."
            ) from error
        return to_commits(answers)

    @translated()
    def group_metadata(self) -> Any:
        return self._client.consumer_group_metadata()

    def close(self) -> None:
        # A rebalance can still arrive in here, when the consumer no longer answers.
        self._closing = True
        self._client.close()

    def _named(self, partitions: Iterable[int]) -> list[client.TopicPartition]:
        return [client.TopicPartition(self._topic, partition) for partition in partitions]

    def _on_assign(self, partitions: list[int]) -> None:
        starts = self._listener.on_assign(partitions)
        assign = self._client.incremental_assign if self._cooperative else self._client.assign
        assign([client.TopicPartition(self._topic, each, starts.get(each, client.OFFSET_END)) for each in partitions])
        self._assigned = self._named(starts)
        self.resume(starts)
        self.pause([each for each in partitions if each not in starts])

    def _guarded(self, callback: Callable[[list[int]], None]) -> Callable[[Any, list[client.TopicPartition]], None]:
        def guarded(_consumer: Any, tps: list[client.TopicPartition]) -> None:
            self._rebalances, self._assigned = self._rebalances + 1, []
            try:
                if not (self._closing or self._listener_error):
                    callback([tp.partition for tp in tps])
            except Exception as error:
                self._listener_error = error

        return guarded

    def _on_error(self, error: KafkaError) -> None:
        self._brokers_down |= error.code() == KafkaError._ALL_BROKERS_DOWN

    def _check(self) -> None:
        if self._listener_error:
            raise self._listener_error
        if self._brokers_down:
            self._brokers_down = False
            # This raises only if they still are.
            self._transport.partitions(self._topic)


def to_commits(answers: list[client.TopicPartition]) -> dict[int, Commit]:
    if error := next(filter(None, (tp.error for tp in answers)), None):
        raise KafkaException(error)
    return {tp.partition: Commit(tp.offset, tp.metadata or "") for tp in answers if tp.offset >= 0}


def _to_columns(topic: str, messages: list[Any]) -> InputBatch:
    timestamps = map(itemgetter(1), map(Message.timestamp, messages))
    numbers = map(Message.partition, messages), map(Message.offset, messages), timestamps
    partitions, offsets, timestamps_ms = (np.fromiter(column, np.int64, len(messages)) for column in numbers)
    keys, values = (np.fromiter(map(field, messages), object, len(messages)) for field in (Message.key, Message.value))
    return InputBatch(topic, partitions, offsets, timestamps_ms, keys, values, _header_columns(messages))


def _header_columns(messages: list[Any]) -> dict[str, Any]:
    rows: list[Any] = []
    unread = map(Message.headers, messages)
    while len(rows) < len(messages):
        try:
            rows.extend(unread)
        except (SystemError, UnicodeDecodeError):
            # The client fails on a header whose name is not UTF-8, and crashes if it is asked for that record again.
            rows.append(None)
    names = headers.READ.intersection(map(itemgetter(0), chain.from_iterable(filter(None, rows))))
    return {name: object_column(row and dict(row).get(name) for row in rows) for name in names}
