"""The worker loop: poll a batch, process it, and commit its outputs with its offsets."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from threading import Event
from typing import Any

from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import Commit, OutputBatch, TopicPartition
from fraudstream_core.kafka.transport import Rebalanced, Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.worker.processor import PartitionAssignment, Processor
from fraudstream_core.worker.restarts import keep_running
from fraudstream_schemas.errors import FraudstreamError

log = logging.getLogger(__name__)

OpenProcessor = Callable[[], AbstractContextManager[Processor]]


class OffsetGap(FraudstreamError):
    """The committed offset is out of range: Kafka has deleted or lost records."""


class Worker:
    """Runs a processor in its consumer group. After an outage it opens a new one, which starts from the last commit."""

    def __init__(
        self, kafka: Transport, open_processor: OpenProcessor, health: RoleHealth, skip_gap: bool = False
    ) -> None:
        self._kafka, self._open_processor, self._health, self._skip_gap = kafka, open_processor, health, skip_gap
        self._transactional_id = kafka.group(f"worker-{secrets.token_hex(6)}")

    def run(self, stop: Event, check_group: Callable[[str], None] = lambda role: None) -> None:
        """Runs until `stop` is set, restarting after outages. `check_group` may raise before each group join."""
        keep_running(lambda: self._session(stop, check_group), stop, self._health)

    def _session(self, stop: Event, check_group: Callable[[str], None]) -> None:
        self._health.heartbeat()
        with ExitStack() as stack:
            self._processor = processor = stack.enter_context(self._open_processor())
            with self._health.suspend_watchdog():
                processor.start()
                check_group(processor.role)
            self._committer = stack.enter_context(closing(Committer(self._kafka, self._transactional_id)))
            # By this name the group's description tells a fused worker from an aggregator, before either has committed.
            name = {"client.id": self._kafka.settings.bus.client.get("client.id", f"fraudstream-{self._health.role}")}
            member = self._kafka.join_group(processor.role, processor.topic, self, name)
            self._member = stack.enter_context(closing(member))
            self._forget_assignment()
            self._measured_at = 0.0
            try:
                while not stop.is_set():
                    self._step()
                self._commit(OutputBatch())
                self.on_revoke()
            finally:
                self._health.heartbeat()
                self.on_lost()

    def _forget_assignment(self) -> None:
        self._group_metadata: Any = None
        self._commits: dict[TopicPartition, Commit] = {}
        self._paused: list[int] = []
        # The partitions whose position lay past records that are to be read again.
        self._rewound: set[int] = set()

    def _step(self) -> None:
        self._health.heartbeat()
        limit = self._kafka.settings.worker.batch_records
        if batch := self._member.poll(0.1, limit):
            processed = self._processor.process(batch)
            rewinds = processed.paused | processed.retry
            self._rewound = self._rewound - {tp.partition for tp in processed.output.offsets} | rewinds.keys()
            self._commit(processed.output)
            if processed.paused:
                self._member.pause(processed.paused)
                self._paused += processed.paused
            for partition, offset in rewinds.items():
                self._member.seek(partition, offset)
        if len(batch) < limit // 4:
            # With no backlog, a batch taken now would only wait, and leave later records a whole commit behind.
            self._committer.wait()
        self._processor.checkpoint(self._committer.wait, idle=not batch)
        if self._paused and self._processor.ready:
            self._member.resume(self._paused)
            self._paused = []
        if time.monotonic() - self._measured_at > 1:
            lag, self._measured_at = self._member.lag(), time.monotonic()
            self._health.set_gauges(
                lag_records=lag, partitions=len(self._commits), waiting_partitions=len(self._paused)
            )
            if not batch:
                self._commit(OutputBatch())

    def _commit(self, output: OutputBatch) -> None:
        """Commits past commit markers and aborted records too. Once deleted, those would look like lost payments."""
        self._commits |= output.offsets
        positions = self._member.positions() if self._commits else {}
        positions = {partition: offset for partition, offset in positions.items() if partition not in self._rewound}
        for tp, last in self._commits.items():
            if (position := positions.get(tp.partition, 0)) > last.offset:
                output.offsets[tp] = self._commits[tp] = Commit(position, last.metadata)
        if output:
            self._committer.commit(output, self._group_metadata)
        self._processor.advance(positions)

    def on_assign(self, partitions: list[int]) -> dict[int, int]:
        self._group_metadata = self._member.group_metadata()
        with self._health.suspend_watchdog():
            starts = self._processor.on_assign(partitions, lambda: self._assignments(partitions))
        self._health.error = None
        log.info("The %s works on partitions %s of %s", self._processor.role, sorted(starts), self._processor.topic)
        return starts

    def on_revoke(self) -> None:
        if self._group_metadata is not None:
            self._committer.wait()
            self._processor.on_revoke(cleanly=True)
        self.on_lost()

    def on_lost(self) -> None:
        self._forget_assignment()
        self._processor.on_revoke(cleanly=False)

    def _assignments(self, partitions: list[int]) -> list[PartitionAssignment]:
        topic, commits, assignments = self._processor.topic, self._member.commits(partitions), []
        firsts, ends = self._kafka.offsets(topic, end=False), self._kafka.offsets(topic)
        for partition in partitions:
            name = f"partition {partition} of {topic}"
            if partition not in firsts.keys() & ends.keys():
                raise Rebalanced(f"not every broker knows of {name} yet")
            first = firsts[partition]
            offset, metadata = commits.get(partition, Commit(first))
            if offset > ends[partition]:
                raise OffsetGap(f"The committed offset {offset} lies past the end of {name}: it has lost records")
            if offset < first and not self._skip_gap:
                raise OffsetGap(
                    f"Offsets {offset} to {first - 1} of {name} were deleted before they were handled. "
                    "To go on without them, run with --skip-gap."
                )
            self._commits[TopicPartition(topic, partition)] = commit = Commit(max(offset, first), metadata)
            assignments.append(PartitionAssignment(partition, first, *commit))
        return assignments
