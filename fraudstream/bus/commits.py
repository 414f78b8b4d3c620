"""Outputs and input offsets, committed together in one Kafka transaction."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from threading import Event, Thread
from typing import Any

from confluent_kafka import KafkaException, Producer, TopicPartition

from fraudstream.bus.kafka import TIMEOUT_SECONDS, Kafka
from fraudstream.bus.sending import Records
from fraudstream_schemas.errors import Unreachable


@dataclass
class Outbox:
    """What one Kafka transaction holds."""

    records: list[Records] = field(default_factory=list)
    offsets: list[TopicPartition] = field(default_factory=list)

    def add(
        self,
        topic: str,
        values: Sequence[bytes | None],
        keys: Iterable[str | None] | None = None,
        partitions: Iterable[int] | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        if values:
            self.records.append(Records(topic, values, keys, partitions, headers))

    def produce(self, producer: Producer) -> None:
        # Those with headers are large batches, which can travel while the many small records are handed over.
        for records in sorted(self.records, key=lambda records: not records.headers):
            records.produce(producer)

    def __bool__(self) -> bool:
        return bool(self.records or self.offsets)


class Commit:
    """One Kafka transaction, in a thread that can be left behind."""

    def __init__(self, producer: Producer, outbox: Outbox, group: Any) -> None:
        self._past_offsets, self._outcome = Event(), Future[None]()
        self._deadline = time.monotonic() + TIMEOUT_SECONDS
        Thread(target=self._run, args=(producer, outbox, group), name="commit", daemon=True).start()

    def wait(self) -> None:
        # librdkafka ignores this call's timeout, and waits for ever for a coordinator that has left the cluster.
        if not self._past_offsets.wait(self._deadline - time.monotonic()):
            raise Unreachable("Kafka's group coordinator does not take the offsets")
        self._outcome.result()

    def _run(self, producer: Producer, outbox: Outbox, group: Any) -> None:
        try:
            # 1. Offsets first: this call retries at once if the last transaction is still closing.
            producer.begin_transaction()
            if outbox.offsets:
                _retrying(lambda: producer.send_offsets_to_transaction(outbox.offsets, group, TIMEOUT_SECONDS))
            self._past_offsets.set()
            # 2. The outputs.
            outbox.produce(producer)
            # 3. The commit. Redis hears of the batch only after this has succeeded.
            _retrying(lambda: producer.commit_transaction(TIMEOUT_SECONDS))
            self._outcome.set_result(None)
        except Exception as error:
            self._outcome.set_exception(error)
            self._past_offsets.set()


class Committer:
    """Commits in the background, so that the next batch is computed meanwhile."""

    def __init__(self, kafka: Kafka, transactional_id: str) -> None:
        # Were it to forget its brokers when all are down, it would lose its group's coordinator for good.
        options = {"transactional.id": transactional_id, "metadata.recovery.strategy": "none"}
        self._producer = kafka.producer(**options)
        # This also settles whatever the last holder of the id left open, and fences a commit left behind.
        self._producer.init_transactions(TIMEOUT_SECONDS)
        self._producer.list_topics(timeout=TIMEOUT_SECONDS)
        # Waits for the latest commit so far, however many follow it.
        self.wait: Callable[[], None] = lambda: None

    def commit(self, outbox: Outbox, group: Any = None) -> None:
        """`group` is the consumer's metadata from when it was given these partitions, which fences it."""
        self.wait()
        self.wait = Commit(self._producer, outbox, group).wait

    def close(self) -> None:
        with suppress(KafkaException, Unreachable):
            self.wait()
        with suppress(KafkaException):
            self._producer.abort_transaction(2)
        self._producer.purge()


@contextmanager
def transaction(kafka: Kafka, name: str) -> Iterator[Outbox]:
    """Sends all that is put in the outbox, or none of it. An earlier transaction of this name can no longer commit."""
    with closing(Committer(kafka, kafka.group(name))) as committer:
        yield (outbox := Outbox())
        committer.commit(outbox)
        committer.wait()


def _retrying(call: Callable[[], None]) -> None:
    try:
        call()
    except KafkaException as error:
        if not error.args[0].retriable():
            raise
        call()
