"""A consumer's membership of its group."""

from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, TopicPartition

from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.errors import BadSetting

OnRebalance = Callable[[list[TopicPartition]], None]

_REFUSALS = {
    KafkaError.INVALID_SESSION_TIMEOUT: "session.timeout.ms is outside the range that the brokers allow",
    KafkaError.INCONSISTENT_GROUP_PROTOCOL: "partition.assignment.strategy differs from that of the running workers",
}


class Membership:
    """Raises from `poll` and `consume` what the client would hide or garble.

    That is a lost cluster, which it takes for a quiet one, and any error inside a callback.
    """

    def __init__(self, kafka: Kafka, role: str, **options: Any) -> None:
        self._kafka, self._brokers_down, self._closing = kafka, False, False
        self._failure: Exception | None = None
        self.consumer = kafka.consumer(role, error_cb=self._note, **options)

    def join(self, topic: str, assigned: OnRebalance, revoked: OnRebalance, lost: OnRebalance) -> None:
        self.consumer.subscribe([topic], self._guarded(assigned), self._guarded(revoked), self._guarded(lost))

    def poll(self, seconds: float) -> Message | None:
        message = self.consumer.poll(seconds)
        self._check()
        if message is not None and (error := message.error()) and (refusal := _REFUSALS.get(error.code())):
            raise BadSetting(f"Bad setting bus.client: {refusal}")
        return message

    def consume(self, count: int) -> list[Message]:
        """Whatever has arrived."""
        messages = self.consumer.consume(count, 0)
        self._check()
        return messages

    def close(self) -> None:
        # A rebalance can still arrive in here, when the consumer no longer answers.
        self._closing = True
        self.consumer.close()

    def _guarded(self, callback: OnRebalance) -> Callable[[Consumer, list[TopicPartition]], None]:
        def guarded(_consumer: Consumer, places: list[TopicPartition]) -> None:
            try:
                if not (self._closing or self._failure):
                    callback(places)
            except Exception as error:
                self._failure = error

        return guarded

    def _note(self, error: KafkaError) -> None:
        self._brokers_down |= error.code() == KafkaError._ALL_BROKERS_DOWN

    def _check(self) -> None:
        if self._failure:
            raise self._failure
        if self._brokers_down:
            self._brokers_down = False
            # This raises only if they still are.
            self._kafka.partitions(self._kafka.topics.control)
