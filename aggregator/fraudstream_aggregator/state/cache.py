"""The histories of one partition's cards, held in memory."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features import windows
from fraudstream_aggregator.state import histories, layout, watermark
from fraudstream_aggregator.state.events import Events
from fraudstream_aggregator.state.index import CardIndex
from fraudstream_aggregator.state.layout import END, LIMIT, OFFSET, SEEN_AT, START
from fraudstream_core.hashing import read_only
from fraudstream_schemas.columns import Array

Loader = Callable[[list[str]], Sequence[bytes | None]]

_ROW_BYTES = 8 * layout.CARD_FIELDS


@dataclass(frozen=True)
class Checkpoint:
    """A copy of the cards that changed, as they stood before the record at `offset`."""

    offset: int
    clock: Array
    retention_ms: int
    card_ids: pa.Array
    words: Array
    bounds: Array
    figures: Array

    @property
    def forgotten_before(self) -> int:
        return int(self.clock[watermark.NOW]) - self.retention_ms

    def states(self, start: int, stop: int) -> list[bytes]:
        bounds = self.bounds[start : stop + 1]
        data = self.words[bounds[0] : bounds[-1]].tobytes()
        return [data[low:high] for low, high in pairwise((8 * (bounds - bounds[0])).tolist())]


class CardCache:
    """`load` gives the stored states of cards that are not in memory. Without it, all of them are."""

    def __init__(self, plan: windows.Plan, load: Loader | None = None, clock: Array | None = None) -> None:
        self._plan, self._load = plan, load
        self.clock = watermark.new_clock() if clock is None else clock
        self._index = CardIndex()
        self._cards = np.empty((0, layout.CARD_FIELDS), np.int64)
        self._wide, self._narrow = _event_arrays(0)
        self._top = 0
        # A card that changed from this offset on keeps its events for the next checkpoint, even if it is idle.
        self._unstored_from = layout.NEVER if load else -layout.NEVER

    def __len__(self) -> int:
        return len(self._index)

    @property
    def bytes_used(self) -> int:
        return self._top * layout.EVENT_BYTES + len(self) * _ROW_BYTES + self._index.bytes_used

    def slots(self, card_ids: pa.Array) -> Array:
        """Each card's place in memory, after loading those that had none."""
        known, slots = len(self), self._index.numbers(card_ids)
        if len(self) > known:
            self._admit(known, len(self))
        return slots

    def apply(
        self, events: Events, slots: Array, offsets: Array, rows: range, features: Array, outcomes: Array
    ) -> None:
        row, batch = rows.start, (slots, offsets, events.wide, events.narrow)
        while True:
            row, self._top = windows.apply(
                self._plan, *self._history, *batch, self._top, row, rows.stop, features, outcomes
            )
            if row == rows.stop:
                return
            self._compact(extra=0)

    def checkpoint(self, since: int, offset: int) -> Checkpoint:
        """The cards that records from offset `since` have changed."""
        slots, self._unstored_from = np.flatnonzero(self._live[:, OFFSET] >= since), offset
        words, counts = self._packed(slots)
        bounds = np.concatenate([[0], np.cumsum(layout.STORED_FIELDS + counts * layout.EVENT_WORDS)])
        card_ids = self._index.ids(slots)
        figures = windows.latest_figures(self._cards, slots, self._wide)
        return Checkpoint(offset, self.clock.copy(), self._plan.retention_ms, card_ids, words, bounds, figures)

    def last_offsets(self, slots: Array) -> Array:
        return self._cards[slots, OFFSET]

    def lacking(self, slots: Array, keys: Array, others: Array) -> Array:
        """The rows of a table of histories that are new to these cards, each of which has its key there."""
        table, new = self._merged(slots, keys, others)
        return table[new]

    def merge(self, slots: Array, keys: Array, others: Array) -> None:
        """Adds the rows to these cards. The keys ascend, and each has a row."""
        table, _ = self._merged(slots, keys, others)
        words, counts = histories.to_words(table, self.last_offsets(slots))
        self._unpack(read_only(words), counts, slots)

    def evict(self, stored_until: int, keep_bytes: int) -> None:
        """Drops the cards unused for longest, but none that changed from offset `stored_until` on."""
        cards = self._live
        newest_first = np.argsort(-cards[:, OFFSET])
        overhead = _ROW_BYTES + self._index.bytes_used // max(1, len(self))
        sizes = layout.room(cards[:, END] - cards[:, START]) * layout.EVENT_BYTES + overhead
        keep = cards[:, OFFSET] >= stored_until
        keep[newest_first[np.cumsum(sizes[newest_first]) <= keep_bytes]] = True
        self._keep(keep)

    def drop_idle(self, stored_until: int) -> None:
        """Once they are many. They would start afresh anyway, so nothing need ever load them again."""
        idle = (self._live[:, SEEN_AT] < self._forgotten_before) & (self._live[:, OFFSET] < stored_until)
        if 4 * np.count_nonzero(idle) > len(self):
            self._keep(~idle)

    def _merged(self, slots: Array, keys: Array, others: Array) -> tuple[Array, Array]:
        wanted = np.isin(keys, others[:, histories.KEY]) & (self._cards[slots, SEEN_AT] >= self._forgotten_before)
        return histories.merged(histories.of_words(keys[wanted], *self._packed(slots[wanted])), others, self._plan)

    def _packed(self, slots: Array) -> tuple[Array, Array]:
        counts = self._cards[slots, END] - self._cards[slots, START]
        words = _mapped(len(slots) * layout.STORED_FIELDS + int(counts.sum()) * layout.EVENT_WORDS, np.int64)
        layout.pack(self._cards, slots, self._wide, self._narrow, words)
        return words, counts

    def _keep(self, keep: Array) -> None:
        self._cards, card_ids = self._live[keep], self._index.ids(np.flatnonzero(keep))
        self._index = CardIndex()
        self._index.numbers(card_ids)
        self._compact(extra=0)

    @property
    def _history(self) -> tuple[Array, Array, Array, Array]:
        return self.clock, self._cards, self._wide, self._narrow

    @property
    def _live(self) -> Array:
        return self._cards[: len(self)]

    @property
    def _forgotten_before(self) -> int:
        return int(self.clock[watermark.NOW]) - self._plan.retention_ms

    def _admit(self, first: int, last: int) -> None:
        states = self._load(self._index.ids(np.arange(first, last)).to_pylist()) if self._load else ()
        if last > len(self._cards):
            self._cards = np.resize(self._cards, (2 * last, layout.CARD_FIELDS))
        self._cards[first:last] = (layout.NEVER, layout.NEVER, layout.NEVER, 0, 0, 0)
        if stored := list(filter(None, states)):
            slots = np.fromiter(compress(range(first, last), states), np.int64)
            words = np.frombuffer(b"".join(stored), np.int64)
            counts = (np.fromiter(map(len, stored), np.int64) - 8 * layout.STORED_FIELDS) // layout.EVENT_BYTES
            self._unpack(words, counts, slots)

    def _unpack(self, words: Array, counts: Array, slots: Array) -> None:
        needed = _room(counts)
        if self._top + needed > self._wide.shape[1]:
            self._compact(extra=needed)
        self._top = layout.unpack(words, counts, slots, self._cards, self._wide, self._narrow, self._top)

    def _compact(self, extra: int) -> None:
        cards = self._live
        idle = (cards[:, SEEN_AT] < self._forgotten_before) & (cards[:, OFFSET] < self._unstored_from)
        cards[idle, START] = cards[idle, END]
        counts = cards[:, END] - cards[:, START]
        rooms = np.where(counts > 0, layout.room(counts), 0)
        starts, largest_move = rooms.cumsum() - rooms, _room(counts.max(initial=0, keepdims=True))
        wide, narrow = _event_arrays((_room(counts) + extra) * 3 // 2 + largest_move + 4096)
        # One array after the other, so that only one is in memory twice.
        layout.move_stretches(self._narrow, cards[:, START].copy(), counts, narrow, starts)
        self._narrow = narrow
        layout.move_stretches(self._wide, cards[:, START].copy(), counts, wide, starts)
        self._wide, self._top = wide, int(rooms.sum())
        cards[:, START], cards[:, END], cards[:, LIMIT] = starts, starts + counts, starts + rooms


def _room(counts: Array) -> int:
    return int(layout.room(counts).sum())


def _event_arrays(length: int) -> tuple[Array, Array]:
    wide, narrow = _mapped(layout.WIDE_FIELDS * length, np.int64), _mapped(layout.NARROW_FIELDS * length, np.int32)
    return wide.reshape(layout.WIDE_FIELDS, length), narrow.reshape(layout.NARROW_FIELDS, length)


def _mapped(count: int, kind: type[np.integer]) -> Array:
    """Straight from the system, which gets it back at once. The allocator would keep hold of such sizes."""
    return np.frombuffer(mmap.mmap(-1, 1 + count * kind().itemsize, flags=mmap.MAP_PRIVATE), kind, count)
