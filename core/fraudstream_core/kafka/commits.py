"""Outputs and input offsets, committed together in one Kafka transaction."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from threading import Thread
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka
from fraudstream_core.kafka.producer import Records
from fraudstream_schemas.errors import BadSetting, Unreachable


@dataclass
class OutputBatch:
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


class Committer:
    """Commits in the background, so that the next batch is computed meanwhile."""

    def __init__(self, kafka: Kafka, transactional_id: str) -> None:
        # Were it to forget its brokers when all are down, it would lose its group's coordinator for good.
        options = {"transactional.id": transactional_id, "metadata.recovery.strategy": "none"}
        self._kafka, self._producer = kafka, kafka.producer(**options)
        # This also settles whatever the last holder of the id left open, and fences a commit left behind.
        try:
            self._producer.init_transactions(TIMEOUT_SECONDS)
        except KafkaException as error:
            if error.args[0].code() == KafkaError.INVALID_TRANSACTION_TIMEOUT:
                raise BadSetting("Bad setting bus.client: transaction.timeout.ms is more than Kafka allows") from None
            raise
        self._producer.list_topics(timeout=TIMEOUT_SECONDS)
        # Waits for the latest commit so far, however many follow it.
        self.wait: Callable[[], None] = lambda: None

    def commit(self, output: OutputBatch, group: Any = None) -> None:
        """`group` is the consumer's metadata from when it was given these partitions, which fences it."""
        self.wait()
        producer = self._producer
        # 1. Offsets first: this call retries at once if the last transaction is still closing.
        producer.begin_transaction()
        if output.offsets:
            try:
                _begun(producer.send_offsets_to_transaction, output.offsets, group).result(TIMEOUT_SECONDS)
            except TimeoutError:
                # librdkafka ignores this call's timeout, and waits for ever for a coordinator that has left.
                raise Unreachable("Kafka's group coordinator does not take the offsets") from None
        # 2. The outputs.
        with self._sizes_explained(output):
            output.produce(producer)
        # 3. The commit. Redis hears of the batch only after this has succeeded.
        committing = _begun(producer.commit_transaction)

        def wait() -> None:
            with self._sizes_explained(output):
                committing.result()

        self.wait = wait

    @contextmanager
    def _sizes_explained(self, output: OutputBatch) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            # Once a transaction has failed, `produce` says only that its state is wrong.
            cause = _failure(self._producer) if error.args[0].code() == KafkaError._STATE else error.args[0]
            if cause.code() != KafkaError.MSG_SIZE_TOO_LARGE:
                raise
            limits = self._kafka.size_limits
            limits.refused()
            sizes = ((each.topic, max(map(len, filter(None, each.values)), default=0)) for each in output.records)
            topic = next((topic for topic, size in sizes if size > limits.value_bytes(topic)), "its topic")
            raise Unreachable(
                f"Kafka refused a batch as too large for {topic}. If this lasts, raise its max.message.bytes, and "
                "let this user read that with DescribeConfigs."
            ) from error

    def close(self) -> None:
        with suppress(KafkaException, Unreachable):
            self.wait()
        with suppress(KafkaException):
            self._producer.abort_transaction(2)
        self._producer.purge()


@contextmanager
def transaction(kafka: Kafka, name: str) -> Iterator[OutputBatch]:
    """Sends all that is put in the output, or none of it. An earlier transaction of this name can no longer commit."""
    with closing(Committer(kafka, kafka.group(name))) as committer:
        yield (output := OutputBatch())
        committer.commit(output)
        committer.wait()


def _failure(producer: Producer) -> KafkaError:
    """Why a transaction has failed. Only the refusal of its commit tells that."""
    try:
        producer.commit_transaction(TIMEOUT_SECONDS)
    except KafkaException as error:
        return error.args[0]
    return KafkaError(KafkaError._STATE)


def _begun(call: Callable[..., None], *arguments: Any) -> Future[None]:
    """Makes the call, twice if Kafka asks for that, in a thread that can be left behind."""
    outcome = Future[None]()

    def run() -> None:
        try:
            _retrying(call, *arguments)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="commit", daemon=True).start()
    return outcome


def _retrying(call: Callable[..., None], *arguments: Any) -> None:
    try:
        call(*arguments, TIMEOUT_SECONDS)
    except KafkaException as error:
        if not error.args[0].retriable():
            raise
        call(*arguments, TIMEOUT_SECONDS)
