"""Migrates card histories between partitions, after partitions have been added to the transactions topic.

1. A card that may have moved is looked for in the checkpoints of all other partitions. That is any card until every
   producer must know the new count. The end offsets of that moment are the cutover, past which it is each card once.
2. Until all checkpoints have passed the cutover, a record waits while another partition has an earlier one of its
   card that is in no checkpoint. So a card takes all of its payments with it, and none that still needs a decision.
   A record is flagged if a later one has been decided first, and is in no checkpoint either.
3. What it takes is committed with the batch, so a rebuild needs no other partition.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.recovery.changelog import Changelog
from fraudstream_aggregator.recovery.log import Cutover, InheritedStart, PartitionCount, RecoveryLog
from fraudstream_aggregator.recovery.pending_records import PendingRecords
from fraudstream_aggregator.state import histories
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_aggregator.state.histories import KEY
from fraudstream_aggregator.state.index import NO_CARD
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_aggregator.state.partition_map import CardPartitionMap
from fraudstream_aggregator.state.redis_store import CheckpointMarker, PartitionStore
from fraudstream_aggregator.state.watermark import NOW, STARTED_AT, complete_from
from fraudstream_core.hashing import fingerprints
from fraudstream_core.kafka.records import InputBatch, OutputBatch
from fraudstream_core.kafka.transport import Transport
from fraudstream_schemas.columns import Array
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import MINUTE_MS, wall_clock_ms
from fraudstream_schemas.validation import ValidatedBatch

# Kafka's clients look for new partitions every five minutes by default.
GRACE_MS = 6 * MINUTE_MS
_NO_CUTOVER = 2**62


class PartitionSlice(NamedTuple):
    """One partition's `records` of an input batch, and its decoded `rows`. Those before `committed` had outputs."""

    partition: int
    cards: CardCache
    committed: int
    records: slice
    rows: range


class _Columns(NamedTuple):
    """The card, the offset and the Kafka timestamp of each decoded row."""

    card_ids: pa.Array
    offsets: Array
    timestamps_ms: Array


class _Candidates(NamedTuple):
    """The rows of a span whose cards may have moved, and each such card's first row and slot, in order."""

    span: PartitionSlice
    rows: Array
    firsts: Array
    slots: Array


class CardMoves:
    """Migrates card histories. `stores` has every partition's store; `claim` assigns cards to a partition."""

    def __init__(
        self,
        kafka: Transport,
        recovery: RecoveryLog,
        growth: PartitionCount,
        stores: list[PartitionStore],
        partition_map: CardPartitionMap,
        claim: Callable[[list[str], int], None],
    ) -> None:
        self._kafka, self._recovery, self._growth, self._stores = kafka, recovery, growth, stores
        self._partition_map, self._claim = partition_map, claim
        self._cutover = recovery.cutover(growth)
        # What each checkpoint must reach. That is less than its cutover where only commit markers lie between.
        self._needed = self._cutover
        self._changelogs: dict[int, Changelog] = {}
        self._pending: PendingRecords | None = None
        # The cards of this batch that are decided without a record on another partition.
        self.out_of_order: set[str] = set()

    @property
    def in_progress(self) -> bool:
        """Whether records may be waiting for checkpoints."""
        return self._cutover is None or self._pending is not None

    def expired(self, cards: CardCache) -> bool:
        """Whether the migration is over, and every payment on a card's former partition is past retention."""
        forgotten_before = cards.event_clock[NOW] - self._kafka.settings.state_retention_ms
        return not self.in_progress and forgotten_before > self._growth.found_ms + GRACE_MS + MAX_AHEAD_MS

    def restore(self, partition: int, cards: CardCache, replayed: range) -> None:
        self._changelogs[partition] = Changelog(self._kafka, self._recovery.topic_id, partition, replayed)
        for start in self._recovery.records(InheritedStart):
            if start.partition == partition and replayed.start == 0 and cards.event_clock[STARTED_AT] == NEVER:
                cards.event_clock[STARTED_AT] = start.started_at_ms

    def close(self) -> None:
        for each in filter(None, (self._pending, *self._changelogs.values())):
            each.close()

    def prepare(
        self, spans: list[PartitionSlice], decoded: ValidatedBatch, batch: InputBatch, output: OutputBatch
    ) -> dict[int, int]:
        """Fetches moved cards' histories from other partitions. Returns each partition's first offset to retry."""
        kept = decoded.positions
        columns = _Columns(decoded.batch["card_id"], batch.offsets[kept], batch.timestamps_ms[kept])
        self.out_of_order, waiting, candidates = set(), {}, []
        for span in spans:
            if not len((found := self._may_have_moved(span, columns)).rows):
                continue
            if columns.offsets[span.rows.start] >= span.committed:
                candidates.append(found)
            elif columns.offsets[span.rows.stop - 1] >= span.committed:
                # Only when the rebuild has ended is it known what these cards lack.
                waiting[span.partition] = span.committed
        if not candidates:
            return waiting
        if not (checkpoints := self._look_up(candidates, columns)):
            return waiting | {each.span.partition: int(columns.offsets[each.rows[0]]) for each in candidates}
        markers, elsewhere = checkpoints
        self._follow(stored := [marker.offset or 0 for marker in markers])
        for each in candidates:
            span, stop = each.span, self._first_to_wait(each, columns)
            if stop < span.rows.stop:
                waiting[span.partition] = int(columns.offsets[stop])
            if stop > span.rows.start:
                self._inherit_start(span, markers, output)
            if self._pending:
                rows = each.rows[each.rows < stop]
                latest = dict(zip(columns.card_ids.take(rows).to_pylist(), columns.offsets[rows].tolist(), strict=True))
                self.out_of_order.update(self._partition_map.note_decided(latest, span.partition, stored))
            others = elsewhere[(elsewhere[:, KEY] >= span.rows.start) & (elsewhere[:, KEY] < stop)]
            if len(others) and len(table := span.cards.lacking(each.slots, each.firsts, others)):
                table[:, KEY] = columns.offsets[table[:, KEY]]
                self._changelogs[span.partition].add(table, output)
        return waiting

    def merging(
        self, spans: list[PartitionSlice], card_ids: pa.Array, offsets: Array
    ) -> Iterator[tuple[CardCache, range]]:
        """Yields the spans for the aggregator, and merges each moved card's history just before it is needed."""
        for span in spans:
            for rows in self._changelogs[span.partition].merge(span.cards, span.rows, offsets, card_ids):
                yield span.cards, rows

    def _may_have_moved(self, span: PartitionSlice, columns: _Columns) -> _Candidates:
        cutover = self._cutover[span.partition] if self._cutover else _NO_CUTOVER
        slots = span.cards.slots(columns.card_ids[span.rows.start : span.rows.stop])
        rows = np.flatnonzero(slots != NO_CARD)
        rows = rows[span.cards.last_offsets(slots[rows]) < cutover]
        firsts = np.sort(rows[np.unique(slots[rows], return_index=True)[1]])
        found = _Candidates(span, rows + span.rows.start, firsts + span.rows.start, slots[firsts])
        if len(settled := found.rows[columns.offsets[found.rows] >= cutover]):
            self._claim(columns.card_ids.take(settled).unique().to_pylist(), span.partition)
        return found

    def _look_up(self, candidates: list[_Candidates], columns: _Columns) -> tuple[list[CheckpointMarker], Array] | None:
        """Every marker, and the cards' histories elsewhere, keyed by first row. None if a checkpoint is missing."""
        markers, tables = [], []
        for partition, store in enumerate(self._stores):
            others = (each.firsts for each in candidates if each.span.partition != partition)
            rows = np.concatenate([np.empty(0, np.int64), *others])
            found = store.peek(columns.card_ids.take(rows).to_pylist())
            if not found or found[0].offset is None or found[0].offset < 0:
                return None
            markers.append(found[0])
            tables.append(histories.of_states(rows, found[1]))
        return markers, np.concatenate(tables)

    def _follow(self, stored: list[int]) -> None:
        """Reads what the checkpoints lack, for as long as a record before the cutover may be among that."""
        if self._needed is None or np.less(stored, self._needed).any():
            pending = self._pending = self._pending or PendingRecords(self._kafka)
            pending.follow(dict(enumerate(stored)))
            if self._cutover is None and wall_clock_ms() > self._growth.found_ms + GRACE_MS:
                self._cutover = [pending.ends[partition] for partition in range(len(stored))]
                self._recovery.send(Cutover(self._growth.count, self._cutover, topic_id=self._recovery.topic_id))
            if self._cutover is None or any(pending.has_records_before(*each) for each in enumerate(self._cutover)):
                return
            self._needed = np.minimum(stored, self._cutover).tolist()
        if self._pending:
            self._pending.close()
            self._pending = None

    def _first_to_wait(self, found: _Candidates, columns: _Columns) -> int:
        span, rows = found.span, found.rows
        if self._pending:
            card_ids = columns.card_ids.take(rows)
            awaited = self._pending.awaited(span.partition, fingerprints(card_ids), columns.timestamps_ms[rows])
            for index in np.flatnonzero(awaited >= 0).tolist():
                if (card := card_ids[index].as_py()) in self._partition_map.split:
                    continue
                if not self._pending.breaks_deadlock(span.partition, columns.offsets[rows[index]]):
                    return int(rows[index])
                self.out_of_order.add(card)
        return span.rows.stop

    def _inherit_start(self, span: PartitionSlice, markers: list[CheckpointMarker], output: OutputBatch) -> None:
        """Starts an added partition's event clock with the others', or its new cards would be flagged as partial."""
        if span.committed == 0 and span.cards.event_clock[STARTED_AT] == NEVER:
            clocks = ((each.event_clock, each.retention_ms) for each in markers)
            starts = (complete_from(clock, retention_ms) for clock, retention_ms in clocks if clock is not None)
            span.cards.event_clock[STARTED_AT] = started_at = max(starts)
            self._recovery.add(InheritedStart(span.partition, started_at, topic_id=self._recovery.topic_id), output)
