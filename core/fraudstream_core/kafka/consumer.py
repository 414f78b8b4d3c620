"""The transport's consumers, on the Kafka client."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import confluent_kafka as client
from confluent_kafka import KafkaError, KafkaException

from fraudstream_core.kafka.errors import translated
from fraudstream_core.kafka.librdkafka import FetchQueue
from fraudstream_core.kafka.records import Commit, InputBatch, TopicPartition
from fraudstream_core.kafka.transport import (
    TIMEOUT_SECONDS,
    GroupMember,
    KafkaFailure,
    Reader,
    RebalanceListener,
    Transport,
)
from fraudstream_schemas.errors import BadSetting, Unreachable

# While it waits for records, a consumer looks this often for a rebalance, an error or a signal.
_EVENT_SECONDS = 0.1
_BAD_SETTINGS = {
    KafkaError.INVALID_SESSION_TIMEOUT: "session.timeout.ms is outside the range that the brokers allow",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "partition.assignment.strategy differs from that of the running workers",
}


class _Fetcher:
    """Reads a consumer's records as columns, and between batches runs its callbacks, each time followed by `check`."""

    def __init__(self, consumer: client.Consumer, check: Callable[[], None] = lambda: None) -> None:
        self._client, self._queue, self._check = consumer, FetchQueue(consumer), check

    def assign(self, starts: Mapping[TopicPartition, int], incremental: bool = True) -> None:
        # Before, so that no record reaches the client's own queue; after, since an earlier unassign may end only now.
        self._queue.forward(starts)
        assign = self._client.incremental_assign if incremental else self._client.assign
        assign([client.TopicPartition(*tp, offset) for tp, offset in starts.items()])
        self._queue.forward(starts)

    def unassign(self, tp: TopicPartition) -> None:
        self._queue.forward([tp], here=False)
        self._client.incremental_unassign([client.TopicPartition(*tp)])

    def fetch(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        deadline = time.monotonic() + seconds
        while True:
            self._serve_events()
            left = max(0, deadline - time.monotonic())
            if any(fetched := self._queue.take(min(left, _EVENT_SECONDS), limit)) or left <= _EVENT_SECONDS:
                return fetched

    def close(self) -> None:
        self._queue.close()
        self._client.close()

    def _serve_events(self) -> None:
        event = self._client.poll(0)
        self._check()
        if event is None:
            return
        if not (error := event.error()):
            raise KafkaFailure(f"A record of {event.topic()} has bypassed the queue of its partition")
        if cause := _BAD_SETTINGS.get(error.code()):
            raise BadSetting(f"Bad setting bus.client: {cause}")
        raise KafkaException(error)


class KafkaReader(Reader):
    def __init__(self, transport: Transport, consumer: client.Consumer) -> None:
        super().__init__(transport)
        self._fetcher = _Fetcher(consumer)

    def close(self) -> None:
        self._fetcher.close()

    @translated()
    def _assign(self, starts: Mapping[TopicPartition, int]) -> None:
        self._fetcher.assign(starts)

    @translated()
    def _unassign(self, tp: TopicPartition) -> None:
        self._fetcher.unassign(tp)

    @translated()
    def _fetch(self, seconds: float, limit: int) -> tuple[dict[str, InputBatch], dict[TopicPartition, int]]:
        return self._fetcher.fetch(seconds, limit)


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
        self._brokers_down = self._closing = False
        self._listener_error: Exception | None = None
        self._assigned: list[client.TopicPartition] = []
        self._client = new_client(error_cb=self._on_error)
        self._fetcher = _Fetcher(self._client, self._check)
        callbacks = self._on_assign, lambda _: listener.on_revoke(), lambda _: listener.on_lost()
        with translated():
            self._client.subscribe([topic], *map(self._guarded, callbacks))

    @translated()
    def poll(self, seconds: float, limit: int = 1) -> InputBatch:
        batches, _ = self._fetcher.fetch(seconds, limit)
        return batches.get(self._topic) or InputBatch.of(self._topic)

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
        self._fetcher.close()

    def _named(self, partitions: Iterable[int]) -> list[client.TopicPartition]:
        return [client.TopicPartition(self._topic, partition) for partition in partitions]

    def _on_assign(self, partitions: list[int]) -> None:
        starts = self._listener.on_assign(partitions)
        offsets = {TopicPartition(self._topic, each): starts.get(each, client.OFFSET_END) for each in partitions}
        self._fetcher.assign(offsets, self._cooperative)
        self._assigned = self._named(starts)
        self.resume(starts)
        self.pause([each for each in partitions if each not in starts])

    def _guarded(self, callback: Callable[[list[int]], None]) -> Callable[[Any, list[client.TopicPartition]], None]:
        def guarded(_consumer: Any, tps: list[client.TopicPartition]) -> None:
            self._assigned = []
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
