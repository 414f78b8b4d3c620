"""Commits outputs and input offsets together, in one Kafka transaction."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from threading import Thread
from typing import Any

from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_core.kafka.transport import RecordTooLarge, Transport
from fraudstream_schemas.errors import Unreachable


class Committer:
    """Commits one transaction at a time, in the background, so that the next batch is computed meanwhile."""

    def __init__(self, kafka: Transport, transactional_id: str) -> None:
        self._kafka, self._producer = kafka, kafka.open_producer(transactional_id)
        # Waits for the commit that was the latest when this attribute was read, however many follow it.
        self.wait: Callable[[], None] = lambda: None

    def commit(self, output: OutputBatch, group_metadata: Any = None) -> None:
        """Starts the output's transaction, which `wait` awaits. Stale `group_metadata` fences a zombie."""
        self.wait()
        self.wait = in_background(lambda: self._transact(output, group_metadata)).result

    def close(self) -> None:
        with suppress(Unreachable):
            self.wait()
        self._producer.close(seconds=2)

    def _transact(self, output: OutputBatch, group_metadata: Any) -> None:
        self._producer.begin()
        # 1. Offsets first: this call retries at once if the last transaction is still closing.
        if output.offsets:
            self._producer.send_offsets(output.offsets, group_metadata)
        with self._explaining_size(output):
            # 2. The outputs. Those with headers are large batches, which travel while the small records are queued.
            for records in sorted(output.records, key=lambda records: not records.headers):
                self._producer.send(records)
            # 3. The commit. State goes to Redis only after this has succeeded.
            self._producer.commit()
        for callback in output.on_commit:
            callback()

    @contextmanager
    def _explaining_size(self, output: OutputBatch) -> Iterator[None]:
        try:
            yield
        except RecordTooLarge as error:
            limits = self._kafka.size_limits
            limits.on_refusal()
            sent = map(Records.as_objects, output.records)
            sizes = ((each.topic, max(map(len, filter(None, each.values)), default=0)) for each in sent)
            topic = next((topic for topic, size in sizes if size > limits.value_bytes(topic)), "its topic")
            raise Unreachable(
                f"Kafka refused a batch as too large for {topic}. If this lasts, raise its max.message.bytes, and "
                "let this user read that with DescribeConfigs."
            ) from error


@contextmanager
def transaction(kafka: Transport, name: str) -> Iterator[OutputBatch]:
    """Yields a batch, and commits it atomically on exit. Fences any earlier producer of this name."""
    with closing(Committer(kafka, kafka.group(name))) as committer:
        yield (output := OutputBatch())
        if output:
            committer.commit(output)
            committer.wait()


def in_background(call: Callable[[], None]) -> Future[None]:
    """Makes the call in a daemon thread. An executor would wait at exit for a call that hangs."""
    outcome = Future[None]()

    def run() -> None:
        try:
            call()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    Thread(target=run, name="commit", daemon=True).start()
    return outcome
