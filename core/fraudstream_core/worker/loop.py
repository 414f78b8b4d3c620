"""The Kafka loop of the fast path: poll, process, commit."""

import gc
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from threading import Event
from typing import Any, Protocol

from confluent_kafka import KafkaException, Message, TopicPartition

from fraudstream.run.lost_offsets import require_offsets
from fraudstream_aggregator.state.redis_store import StateLost
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka
from fraudstream_core.kafka.commits import Committer, OutputBatch
from fraudstream_core.kafka.consumer import Membership
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.redis_client import REDIS_ERRORS
from fraudstream_schemas.errors import FraudstreamError, Unreachable

log = logging.getLogger(__name__)


_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 3.0


class Reassigned(Exception):
    pass


class Gap(FraudstreamError):
    """Kafka has deleted records that were never handled."""


@dataclass(frozen=True)
class PartitionAssignment:
    """A partition as a worker is given it."""

    partition: int
    first_offset: int
    committed: int
    # What the last commit said beside its offset.
    note: str


@dataclass(frozen=True)
class Processed:
    output: OutputBatch
    # By partition, the offset of the first record that has to wait for a model.
    held: dict[int, int]
    # By partition, the offset of the first record that has to be read again.
    retry: dict[int, int] = field(default_factory=dict)


class Processor(Protocol):
    role: str
    topic: str

    def take(self, partitions: list[int], places: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        """Takes over the partitions, and returns the offset from which to read each."""

    def handle(self, messages: list[Message]) -> Processed: ...

    def advance(self, positions: dict[int, int]) -> None:
        """Only commit markers and aborted records lie between what has been handled and these offsets."""

    def tend(self, await_commit: Callable[[], None], idle: bool) -> None:
        """Upkeep between batches. `await_commit` waits for the commit of all that has been handled."""

    def release(self, cleanly: bool) -> None: ...


def keep_running(session: Callable[[], None], stop: Event, health: RoleHealth | None = None) -> None:
    """Runs sessions until told to stop. Each starts from what Kafka and Redis hold, as after a crash."""
    health, seconds = health or RoleHealth(), _FIRST_WAIT_SECONDS
    while not stop.is_set():
        health.excuse()
        try:
            session()
            continue
        except KafkaException as error:
            trouble = f"Kafka: {error.args[0].str()}"
        except REDIS_ERRORS as error:
            trouble = f"Redis: {error}"
        except (Unreachable, StateLost, Reassigned) as error:
            trouble = str(error)
        health.beat()
        if trouble != health.trouble:
            log.warning("Waiting to start again from the last commit. %s", trouble)
        seconds = min(2 * seconds, _LONGEST_WAIT_SECONDS) if health.trouble else _FIRST_WAIT_SECONDS
        health.trouble = trouble
        health.counts["restarts"] += 1
        # The collector runs seldom, and a failed session's models and cards must not pile up.
        gc.collect()
        stop.wait(seconds)
    health.excuse()


class Worker:
    def __init__(
        self, kafka: Kafka, new_job: Callable[[ControlListener], Processor], health: RoleHealth, skip_gap: bool = False
    ) -> None:
        self._kafka, self._new_job, self._health, self._skip_gap = kafka, new_job, health, skip_gap
        self._transactional_id = kafka.group(f"worker-{secrets.token_hex(6)}")

    def run(self, stop: Event) -> None:
        keep_running(lambda: self._session(stop), stop, self._health)

    def _session(self, stop: Event) -> None:
        self._health.beat()
        with ExitStack() as stack:
            self._listener = stack.enter_context(ControlListener(self._kafka))
            with self._health.excused():
                self._job = self._new_job(self._listener)
                require_offsets(self._kafka, self._job.role)
            self._committer = stack.enter_context(closing(Committer(self._kafka, self._transactional_id)))
            self._member = stack.enter_context(closing(Membership(self._kafka, self._job.role)))
            self._consumer = self._member.consumer
            self._group: Any = None
            self._commits: dict[int, TopicPartition] = {}
            self._rewound: set[int] = set()
            self._rebalances, self._paused, self._measured_at = 0, list[TopicPartition](), 0.0
            self._member.join(self._job.topic, self._assigned, self._revoked, self._lost)
            try:
                while not stop.is_set():
                    self._step()
                self._commit(OutputBatch())
                self._revoked([])
            finally:
                self._health.beat()
                self._lost([])

    def _step(self) -> None:
        self._health.beat()
        messages = self._poll()
        if messages:
            handled = self._job.handle(messages)
            self._rewound -= {place.partition for place in handled.output.offsets}
            self._rewound |= handled.held.keys() | handled.retry.keys()
            self._commit(handled.output)
            self._hold(handled.held)
            for partition, offset in handled.retry.items():
                self._consumer.seek(TopicPartition(self._job.topic, partition, offset))
        if len(messages) < self._kafka.settings.worker.batch_records // 4:
            # With no backlog, a batch taken now would only wait, and leave later records a whole commit behind.
            self._committer.wait()
        self._listener.check()
        self._job.tend(self._committer.wait, idle=not messages)
        if self._paused and self._listener.controls.releases.latest():
            self._consumer.resume(self._paused)
            self._paused = []
        if time.monotonic() - self._measured_at > 1:
            self._measure()
            if not messages:
                self._commit(OutputBatch())

    def _commit(self, output: OutputBatch) -> None:
        """Offsets go past commit markers and aborted records too. Once deleted, those would look like lost payments."""
        offsets = {place.partition: place for place in output.offsets}
        self._commits |= offsets
        positions = {
            place.partition: place.offset
            for place in self._consumer.position(list(self._commits.values()))
            if place.offset >= 0 and place.partition not in self._rewound
        }
        for partition, position in positions.items():
            if position > (last := self._commits[partition]).offset:
                offsets[partition] = TopicPartition(last.topic, partition, position, last.metadata or "")
        self._commits |= offsets
        output.offsets = list(offsets.values())
        if output:
            self._committer.commit(output, self._group)
        self._job.advance(positions)

    def _measure(self) -> None:
        lag = 0
        for place in self._consumer.position(self._consumer.assignment()):
            end = self._consumer.get_watermark_offsets(place, cached=True)[1]
            lag += max(0, end - place.offset) if place.offset >= 0 else 0
        self._health.levels |= {"lag_records": lag, "partitions": len(self._consumer.assignment())}
        self._health.levels["waiting_partitions"] = len(self._paused)
        self._measured_at = time.monotonic()

    def _poll(self) -> list[Message]:
        """Whatever has arrived. `consume` alone would wait for a full batch."""
        if (first := self._member.poll(0.1)) is None:
            return []
        rebalances = self._rebalances
        messages = [first, *self._member.consume(self._kafka.settings.worker.batch_records - 1)]
        if error := next(filter(None, map(Message.error, messages)), None):
            raise KafkaException(error)
        if self._rebalances == rebalances:
            return messages
        if self._group is not None:
            raise Reassigned("partitions changed hands in the middle of a poll")
        return []

    def _hold(self, held: dict[int, int]) -> None:
        for partition, offset in held.items():
            place = TopicPartition(self._job.topic, partition, offset)
            self._consumer.pause([place])
            self._consumer.seek(place)
            self._paused.append(place)

    def _assigned(self, places: list[TopicPartition]) -> None:
        self._rebalances += 1
        self._group = self._consumer.consumer_group_metadata()
        with self._health.excused():
            starts = self._job.take([place.partition for place in places], lambda: self._places(places))
        self._consumer.assign([TopicPartition(self._job.topic, *start) for start in starts.items()])
        self._consumer.resume(places)
        self._listener.catch_up()
        self._health.trouble = None
        log.info("The %s works on partitions %s of %s", self._job.role, sorted(starts), self._job.topic)

    def _places(self, assigned: list[TopicPartition]) -> list[PartitionAssignment]:
        try:
            # This waits for any transaction that the last owner left open.
            committed = self._consumer.committed(assigned, 3 * TIMEOUT_SECONDS) if assigned else []
        except KafkaException as error:
            raise Unreachable(
                f"Kafka does not give the group's offsets ({error.args[0].str()}). If it is up and this lasts, a "
                "transaction hangs there: see `kafka-transactions.sh find-hanging`."
            ) from error
        firsts, ends = (self._kafka.offsets(self._job.topic, end) for end in (False, True))
        places = []
        for place in committed:
            if place.error:
                raise KafkaException(place.error)
            if place.partition not in firsts.keys() & ends.keys():
                raise Reassigned(f"not every broker knows of partition {place.partition} of {place.topic} yet")
            first, where = firsts[place.partition], f"partition {place.partition} of {place.topic}"
            if place.offset > ends[place.partition]:
                raise Gap(f"The committed offset {place.offset} lies past the end of {where}: it has lost records")
            if 0 <= place.offset < first and not self._skip_gap:
                raise Gap(
                    f"Offsets {place.offset} to {first - 1} of {where} were deleted before they were handled. "
                    "To go on without them, run with --skip-gap."
                )
            places.append(PartitionAssignment(place.partition, first, max(place.offset, first), place.metadata or ""))
        self._commits = {
            each.partition: TopicPartition(self._job.topic, each.partition, each.committed, each.note)
            for each in places
        }
        return places

    def _revoked(self, _places: list[TopicPartition]) -> None:
        if self._group is not None:
            self._committer.wait()
            self._job.release(cleanly=True)
        self._lost(_places)

    def _lost(self, _places: list[TopicPartition]) -> None:
        self._rebalances += 1
        self._group, self._paused, self._commits, self._rewound = None, [], {}, set()
        self._job.release(cleanly=False)
