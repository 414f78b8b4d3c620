"""Cards' histories follow them to other partitions, after partitions have been added to the transactions topic.

1. A card that may have moved is looked for in the checkpoints of all other partitions. That is any card until every
   producer must know the new count, where a fence is set. Past the fence it is each card once.
2. Until all checkpoints have passed the fence, a record waits while another partition has an earlier one of its card
   that is in no checkpoint. So a card takes all of its payments with it, and none that still needs a decision.
3. What it takes is committed with the batch, so a rebuild needs no other partition.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream.bus.changelog import Changelog
from fraudstream.bus.clock_check import present_ms
from fraudstream.bus.commits import Outbox
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.log_tail import LogTail
from fraudstream.bus.recovery import Fence, InheritedStart, PartitionCount, RecoveryLog
from fraudstream_aggregator import histories
from fraudstream_aggregator.cards import Cards
from fraudstream_aggregator.histories import KEY
from fraudstream_aggregator.index import NO_CARD
from fraudstream_aggregator.layout import NEVER
from fraudstream_aggregator.store import Marker, PartitionStore
from fraudstream_aggregator.watermark import NOW, STARTED_AT, complete_from
from fraudstream_schemas.columns import Array
from fraudstream_schemas.hashing import fingerprints
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import MINUTE_MS

# Kafka's clients look for new partitions every five minutes by default.
GRACE_MS = 6 * MINUTE_MS
_NO_FENCE = 2**62


class Span(NamedTuple):
    """One partition's rows of a batch. Records before `committed` have had their outputs."""

    partition: int
    cards: Cards
    committed: int
    rows: range


class Columns(NamedTuple):
    """Of a batch's rows. `sent_ms` is the Kafka timestamp."""

    card_ids: pa.Array
    offsets: Array
    sent_ms: Array


class _Sought(NamedTuple):
    """The rows of a span whose cards may have moved, and each such card's first row and slot, in order."""

    span: Span
    rows: Array
    firsts: Array
    slots: Array


class CardMoves:
    """`stores` has every partition, and `claim` registers cards as living on one."""

    def __init__(
        self,
        kafka: Kafka,
        recovery: RecoveryLog,
        growth: PartitionCount,
        stores: list[PartitionStore],
        claim: Callable[[list[str], int], None],
    ) -> None:
        self._kafka, self._recovery, self._growth, self._stores, self._claim = kafka, recovery, growth, stores, claim
        self._fence = recovery.fence(growth)
        # What each checkpoint must reach. That is less than its fence where only commit markers lie between.
        self._needed = self._fence
        self._changelogs: dict[int, Changelog] = {}
        self._tail: LogTail | None = None
        # The cards of this batch whose record could not wait for an earlier one.
        self.out_of_order: set[str] = set()

    @property
    def settling(self) -> bool:
        """Whether records may be waiting for checkpoints."""
        return self._fence is None or self._tail is not None

    def over(self, cards: Cards) -> bool:
        """Whether any payment that a card could have left behind would be forgotten by now."""
        forgotten_before = cards.clock[NOW] - self._kafka.settings.features.retention_ms
        return not self.settling and forgotten_before > self._growth.found_ms + GRACE_MS + MAX_AHEAD_MS

    def take(self, partition: int, cards: Cards, replayed: range) -> None:
        self._changelogs[partition] = Changelog(self._kafka, self._recovery.topic_id, partition, replayed)
        for start in self._recovery.facts(InheritedStart):
            if start.partition == partition and replayed.start == 0 and cards.clock[STARTED_AT] == NEVER:
                cards.clock[STARTED_AT] = start.started_at_ms

    def close(self) -> None:
        for each in filter(None, (self._tail, *self._changelogs.values())):
            each.close()

    def prepare(self, spans: list[Span], columns: Columns, split: Collection[str], outbox: Outbox) -> dict[int, int]:
        """Fetches what the cards have left elsewhere. Returns, by partition, the first offset that must wait."""
        self.out_of_order, waiting, sought = set(), {}, []
        for span in spans:
            if not len((found := self._may_have_moved(span, columns)).rows):
                continue
            if columns.offsets[span.rows.start] >= span.committed:
                sought.append(found)
            elif columns.offsets[span.rows.stop - 1] >= span.committed:
                # Only when the rebuild has ended is it known what these cards lack.
                waiting[span.partition] = span.committed
        if not sought:
            return waiting
        if not (checkpoints := self._look_up(sought, columns)):
            return waiting | {each.span.partition: int(columns.offsets[each.rows[0]]) for each in sought}
        markers, elsewhere = checkpoints
        self._follow([marker.offset or 0 for marker in markers])
        for each in sought:
            span, stop = each.span, self._first_to_wait(each, columns, split)
            if stop < span.rows.stop:
                waiting[span.partition] = int(columns.offsets[stop])
            if stop > span.rows.start:
                self._inherit_start(span, markers, outbox)
            others = elsewhere[(elsewhere[:, KEY] >= span.rows.start) & (elsewhere[:, KEY] < stop)]
            if len(others) and len(table := span.cards.lacking(each.slots, each.firsts, others)):
                table[:, KEY] = columns.offsets[table[:, KEY]]
                self._changelogs[span.partition].add(table, outbox)
        return waiting

    def merging(self, spans: list[Span], columns: Columns) -> Iterator[tuple[Cards, range]]:
        """The spans for the aggregator, whose cards are given what they have brought just before it is needed."""
        for span in spans:
            for rows in self._changelogs[span.partition].merge(
                span.cards, span.rows, columns.offsets, columns.card_ids
            ):
                yield span.cards, rows

    def _may_have_moved(self, span: Span, columns: Columns) -> _Sought:
        fence = self._fence[span.partition] if self._fence else _NO_FENCE
        slots = span.cards.slots(columns.card_ids[span.rows.start : span.rows.stop])
        rows = np.flatnonzero(slots != NO_CARD)
        rows = rows[span.cards.last_offsets(slots[rows]) < fence]
        firsts = np.sort(rows[np.unique(slots[rows], return_index=True)[1]])
        found = _Sought(span, rows + span.rows.start, firsts + span.rows.start, slots[firsts])
        if len(settled := found.rows[columns.offsets[found.rows] >= fence]):
            self._claim(columns.card_ids.take(settled).unique().to_pylist(), span.partition)
        return found

    def _look_up(self, sought: list[_Sought], columns: Columns) -> tuple[list[Marker], Array] | None:
        """Every marker, and the cards' histories elsewhere, keyed by first row. None if a checkpoint is missing."""
        markers, tables = [], []
        for partition, store in enumerate(self._stores):
            rows = np.concatenate([each.firsts[: 0 if each.span.partition == partition else None] for each in sought])
            found = store.peek(columns.card_ids.take(rows).to_pylist())
            if not found or found[0].offset is None or found[0].offset < 0:
                return None
            markers.append(found[0])
            tables.append(histories.of_states(rows, found[1]))
        return markers, np.concatenate(tables)

    def _follow(self, stored: list[int]) -> None:
        """Reads what the checkpoints lack, for as long as a record before the fence may be among that."""
        if self._needed is None or np.less(stored, self._needed).any():
            tail = self._tail = self._tail or LogTail(self._kafka)
            tail.follow(dict(enumerate(stored)))
            if self._fence is None and present_ms() > self._growth.found_ms + GRACE_MS:
                self._fence = [tail.ends[partition] for partition in range(len(stored))]
                self._recovery.send(Fence(self._growth.count, self._fence, topic_id=self._recovery.topic_id))
            if self._fence is None or any(tail.has_records_before(*fence) for fence in enumerate(self._fence)):
                return
            self._needed = np.minimum(stored, self._fence).tolist()
        if self._tail:
            self._tail.close()
            self._tail = None

    def _first_to_wait(self, sought: _Sought, columns: Columns, split: Collection[str]) -> int:
        span, rows = sought.span, sought.rows
        if self._tail:
            card_ids = columns.card_ids.take(rows)
            awaited = self._tail.awaited(span.partition, fingerprints(card_ids), columns.sent_ms[rows])
            for index in np.flatnonzero(awaited >= 0).tolist():
                if (card := card_ids[index].as_py()) in split:
                    continue
                if not self._tail.must_go_first(span.partition, columns.offsets[rows[index]]):
                    return int(rows[index])
                self.out_of_order.add(card)
        return span.rows.stop

    def _inherit_start(self, span: Span, markers: list[Marker], outbox: Outbox) -> None:
        """Or else every new card of an added partition would be flagged, as on a new installation."""
        if span.committed == 0 and span.cards.clock[STARTED_AT] == NEVER:
            starts = (complete_from(each.clock, each.retention_ms) for each in markers if each.clock is not None)
            span.cards.clock[STARTED_AT] = started_at = max(starts)
            self._recovery.add(InheritedStart(span.partition, started_at, topic_id=self._recovery.topic_id), outbox)
