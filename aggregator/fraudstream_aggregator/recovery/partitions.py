"""A worker's card state: restored from Redis, and written back after each commit has succeeded."""

import gc
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from fraudstream_aggregator.features.windows import Plan
from fraudstream_aggregator.recovery.backfill import history_before
from fraudstream_aggregator.recovery.card_moves import CardMoves
from fraudstream_aggregator.recovery.clock_check import ClockCheck
from fraudstream_aggregator.recovery.log import PartitionCount, RecoveryLog
from fraudstream_aggregator.stage import Aggregator
from fraudstream_aggregator.state import watermark
from fraudstream_aggregator.state.cache import CardCache, Checkpoint
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_aggregator.state.partition_map import CardPartitionMap
from fraudstream_aggregator.state.redis_store import CheckpointMarker, Keys, PartitionStore
from fraudstream_core.kafka.transport import Rebalanced, Transport
from fraudstream_core.redis_client import connect_redis
from fraudstream_core.worker.processor import PartitionAssignment
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.time import DAY_MS, wall_clock_ms
from fraudstream_schemas.validation import ValidatedBatch

log = logging.getLogger(__name__)

# A crash costs the work of this long again. Under a backlog, fewer checkpoints write each card less often.
_CHECKPOINT_SECONDS, _BUSY_CHECKPOINT_SECONDS = 1.0, 5.0
# While cards move between partitions, a record may be waiting for a checkpoint.
_FAST_CHECKPOINT_SECONDS = 0.2
# Shares of the cache: how far it may overflow before the worker waits for Redis, and what an eviction leaves.
_OVERFLOW, _AFTER_EVICTION = 1.1, 0.8
# Rows of history are numbered from here, so that they come before every offset of the log.
_HISTORY_START = -(2**50)


class StateAhead(FraudstreamError):
    pass


class Partition:
    """The state of one assigned partition. Records before `committed` are applied again without output."""

    def __init__(
        self,
        assignment: PartitionAssignment,
        store: PartitionStore,
        marker: CheckpointMarker,
        plan: Plan,
        on_new: Callable[[list[str], int], None],
    ) -> None:
        self.number, self.committed, self.store = assignment.partition, assignment.committed, store
        self.position = self.stored = _HISTORY_START if marker.offset is None else marker.offset
        # While every stored card is in memory too, an unknown card needs no read.
        self.all_in_memory = marker.cards == 0
        # How far its cards had been forgotten when the topic's partitions were last counted.
        self.counted_at_ms = NEVER
        event_clock = marker.event_clock
        if event_clock is not None:
            event_clock = watermark.resumed(event_clock, marker.retention_ms, plan.retention_ms, wall_clock_ms())
        self.cards, self._on_new = CardCache(plan, self._load, event_clock), on_new

    def changes(self) -> Checkpoint | None:
        return self.cards.checkpoint(self.stored, self.position) if self.position > self.stored else None

    def _load(self, card_ids: list[str]) -> list[bytes | None]:
        states = self.store.read([] if self.all_in_memory else card_ids)
        new = [card for card, state in zip(card_ids, states, strict=True) if not state] if states else card_ids
        self._on_new(new, self.number)
        return states


class Partitions:
    """The state of all partitions that a worker is assigned."""

    def __init__(self, kafka: Transport, aggregator: Aggregator) -> None:
        self._kafka, self._settings, self._aggregator = kafka, kafka.settings, aggregator
        self._redis, self._topic_id = connect_redis(kafka.settings), kafka.topic_id(kafka.topics.transactions)
        self.partition_map = CardPartitionMap(self._redis, kafka.settings.bus.namespace)
        self.owned: dict[int, Partition] = {}
        # Only while cards may have history on a partition that they have left.
        self.moves: CardMoves | None = None
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[tuple[int, int]] | None = None
        self._turn, self._turn_at = 0, time.monotonic()
        self._count, self._all_stored_at = 0, 0.0
        self._limit = kafka.settings.worker.cache_megabytes * 2**20

    def restore(self, numbers: list[int], assignments: Callable[[], list[PartitionAssignment]]) -> dict[int, int]:
        """Claims the partitions' state in Redis, and returns the offset from which each must be read."""
        stores = {number: self._store(number) for number in numbers}
        self._record_count(max([self._partition_count(), *(number + 1 for number in numbers)]))
        # Claim first: from then on, nobody else can store state newer than the offsets read next.
        markers = {number: store.claim() for number, store in stores.items()}
        assigned = assignments()
        self._load_recovery(RecoveryLog(self._kafka, self._topic_id))
        for assignment in assigned:
            self._restore_one(assignment, stores[assignment.partition], markers[assignment.partition])
        self.partition_map.refresh()
        return {number: partition.position for number, partition in self.owned.items()}

    def _restore_one(self, assignment: PartitionAssignment, store: PartitionStore, marker: CheckpointMarker) -> None:
        number, first_offset, committed = assignment.partition, assignment.first_offset, assignment.committed
        self._refuse_if_ahead(assignment, marker)
        if marker.offset is not None and marker.offset < first_offset:
            log.warning("The state of partition %d in Redis does not join its log, so it goes", number)
            marker = store.claim(discard=True)
        elif marker.event_clock is not None and watermark.in_the_future(marker.event_clock, wall_clock_ms()):
            log.warning("The state of partition %d in Redis is dated in the future, so it goes", number)
            marker = store.claim(discard=True)
        partition = self.owned[number] = Partition(assignment, store, marker, self._aggregator.plan, self._on_new)
        if marker.offset is None:
            self._load_history(partition, first_offset)
        if self.moves:
            self.moves.restore(number, partition.cards, range(partition.position, committed))
        if partition.position < committed:
            log.info("Rebuilding partition %d from offset %d to %d", number, partition.position, committed)

    def _partition_count(self) -> int:
        return len(self._kafka.partitions(self._kafka.topics.transactions))

    def _store(self, number: int) -> PartitionStore:
        return PartitionStore(self._redis, self._settings.bus.namespace, number, self._topic_id)

    def _record_count(self, count: int) -> None:
        """Records the topic's partition count, before any claim: only the markers tell what version 0.1.0 had."""
        if count <= self._count:
            return
        markers = sum(self._store(number).peek([]) is not None for number in range(count))
        recovery = RecoveryLog(self._kafka, self._topic_id)
        known = recovery.partition_count()
        for found in sorted({known or markers, count}):
            if found > known:
                recovery.send(PartitionCount(found, wall_clock_ms(), topic_id=self._topic_id))

    def _load_recovery(self, recovery: RecoveryLog) -> None:
        """Loads the recovery topic, which must be read after the group's offsets to have all that they imply."""
        self.clock_check, self._count, self._epoch = ClockCheck(recovery), recovery.partition_count(), 0
        if growth := recovery.growth():
            stores, self._epoch = list(map(self._store, range(growth.count))), growth.count
            self.moves = CardMoves(self._kafka, recovery, growth, stores, self.partition_map, self._claim)

    def _on_new(self, card_ids: list[str], number: int) -> None:
        if not self.moves:
            self._claim(card_ids, number)

    def _claim(self, card_ids: list[str], number: int) -> None:
        if not (split := self.partition_map.claim(card_ids, number, self._epoch)):
            return
        if self._partition_count() > self._count:
            raise Rebalanced(f"{self._kafka.topics.transactions} has been given more partitions")
        self.partition_map.mark_split(split)
        log.warning(
            "%d card(s) arrived on partition %d but live on another, so their decisions are flagged "
            "partial_history. Key each transaction by its card, with one partitioner.",
            len(split),
            number,
        )

    def _load_history(self, partition: Partition, first_offset: int) -> None:
        """Fills a partition that has no state with what `fraudstream warm` has sent."""
        for batch in history_before(self._kafka, partition.number, first_offset, await_open=bool(self.moves)):
            offsets = partition.position + np.arange(len(batch))
            spans = [(partition.cards, range(len(batch)))]
            self._aggregator.aggregate(ValidatedBatch.whole(batch), offsets, spans, np.ones(len(batch), bool))
            partition.position += len(batch)
            self.checkpoint(lambda: None, busy=True)
        partition.position = first_offset
        if first_offset and not len(partition.cards):
            log.warning(
                "Partition %d has no state, and its log begins at offset %d. Until its windows have filled, or "
                "`fraudstream warm` fills them, decisions are flagged partial_history.",
                partition.number,
                first_offset,
            )

    @property
    def bytes_used(self) -> int:
        return sum(partition.cards.bytes_used for partition in self.owned.values())

    def checkpoint(self, await_commit: Callable[[], None], busy: bool) -> None:
        """Stores one partition if that is due. They take turns, so that no batch is held up for long."""
        if self._writing and self._writing.done():
            self._finish_writing()
        if self.moves and all(self.moves.expired(partition.cards) for partition in self.owned.values()):
            self._end_moves()
        if self.moves and self.moves.in_progress and time.monotonic() - self._all_stored_at > _FAST_CHECKPOINT_SECONDS:
            self._store_all(await_commit)
        interval = (_BUSY_CHECKPOINT_SECONDS if busy else _CHECKPOINT_SECONDS) / max(1, len(self.owned))
        for _ in self.owned:
            if not self._writing and (self.bytes_used > self._limit or time.monotonic() - self._turn_at > interval):
                self._start_writing(await_commit)
            if self.bytes_used <= _OVERFLOW * self._limit:
                return
            self._finish_writing()

    def release(self, cleanly: bool) -> None:
        try:
            if cleanly:
                self._store_all(lambda: None)
        finally:
            self._end_moves()
            if self._writing:
                self._writing.exception()
            self.owned, self._writing = {}, None
            # A partition and its cards refer to each other, and the collector runs seldom.
            gc.collect()

    def _end_moves(self) -> None:
        if self.moves:
            self.moves.close()
        self.moves = None

    def _store_all(self, await_commit: Callable[[], None]) -> None:
        self._finish_writing()
        for partition in self.owned.values():
            if checkpoint := partition.changes():
                _, partition.stored = self._write(await_commit, partition, checkpoint)
        self._all_stored_at = time.monotonic()

    def _start_writing(self, await_commit: Callable[[], None]) -> None:
        self._turn, self._turn_at = self._turn + 1, time.monotonic()
        partition = list(self.owned.values())[self._turn % len(self.owned)]
        self._writing = self._thread.submit(self._write, await_commit, partition, partition.changes())

    def _write(
        self, await_commit: Callable[[], None], partition: Partition, checkpoint: Checkpoint | None
    ) -> tuple[int, int]:
        """Returns the partition's number, and the offset up to which Redis now has it."""
        await_commit()
        if checkpoint:
            moves, sweep = self.moves, self._may_sweep(partition, checkpoint)
            self.partition_map.forget(partition.store.write(checkpoint, bool(moves), sweep), partition.number)
        else:
            partition.store.check()
        self.partition_map.refresh()
        return partition.number, checkpoint.offset if checkpoint else partition.stored

    def _may_sweep(self, partition: Partition, checkpoint: Checkpoint) -> bool:
        """Whether idle cards may be deleted. A partition that is behind, or newly added, may still need them."""
        if checkpoint.forgotten_before > partition.counted_at_ms + DAY_MS:
            if self._partition_count() > self._count:
                return False
            partition.counted_at_ms = checkpoint.forgotten_before
        return not ((moves := self.moves) and moves.in_progress)

    def _finish_writing(self) -> None:
        if not self._writing:
            return
        (number, stored), self._writing = self._writing.result(), None
        partition = self.owned[number]
        partition.stored = stored
        partition.cards.drop_idle(stored)
        if self.bytes_used > self._limit:
            before = len(partition.cards)
            partition.cards.evict(stored, int(_AFTER_EVICTION * self._limit / len(self.owned)))
            partition.all_in_memory &= len(partition.cards) == before

    def _refuse_if_ahead(self, assignment: PartitionAssignment, marker: CheckpointMarker) -> None:
        if marker.topic_id not in (None, self._topic_id):
            cause = "comes from an earlier topic of the same name"
        elif marker.reach > assignment.committed:
            cause = f"reflects offset {marker.reach}, but the group has committed only {assignment.committed}"
        else:
            return
        patterns = " and ".join(Keys(self._settings.bus.namespace).state_patterns)
        raise StateAhead(
            f"The Redis state of partition {assignment.partition} {cause}. Going on would count payments twice. If the "
            f"topic or its offsets were reset on purpose, delete the Redis keys {patterns}"
        )
