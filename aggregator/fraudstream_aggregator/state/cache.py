"""Holds the histories of one partition's cards in memory, and copies them out for checkpoints."""

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features import windows
from fraudstream_aggregator.state import histories, layout, links, watermark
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
    event_clock: Array
    retention_ms: int
    card_ids: pa.Array
    words: Array
    bounds: Array
    figures: Array

    @property
    def forgotten_before(self) -> int:
        return int(self.event_clock[watermark.NOW]) - self.retention_ms

    def states(self, start: int, stop: int) -> list[bytes]:
        """Returns the bytes to store for a range of the cards."""
        bounds = self.bounds[start : stop + 1]
        data = self.words[bounds[0] : bounds[-1]].tobytes()
        return [data[low:high] for low, high in pairwise((8 * (bounds - bounds[0])).tolist())]


class CardCache:
    """One partition's cards. `load` returns the stored states of cards that are not in memory, if there is a store."""

    def __init__(self, plan: windows.Plan, load: Loader | None = None, event_clock: Array | None = None) -> None:
        self._plan, self._load = plan, load
        self.event_clock = watermark.new_event_clock() if event_clock is None else event_clock
        self._index = CardIndex()
        self._cards = np.empty((0, layout.CARD_FIELDS), np.int64)
        self._wide, self._narrow = _event_arrays(0)
        self._used = 0
        # A card that changed from this offset on keeps its events for the next checkpoint, even if it is idle.
        self._unstored_from = layout.NEVER if load else -layout.NEVER

    def __len__(self) -> int:
        return len(self._index)

    @property
    def bytes_used(self) -> int:
        return self._used * layout.EVENT_BYTES + len(self) * _ROW_BYTES + self._index.bytes_used

    def slots(self, card_ids: pa.Array) -> Array:
        """Returns each card's row in memory, after loading the cards that had none."""
        known, slots = len(self), self._index.slots(card_ids)
        if len(self) > known:
            self._add_cards(known, len(self))
        return slots

    def apply(
        self,
        plan: windows.Plan,
        events: layout.Events,
        slots: Array,
        offsets: Array,
        rows: range,
        features: Array,
        outcomes: Array,
    ) -> None:
        """Runs the window kernel over these rows, and enlarges the event arrays whenever it runs out of space."""
        batch = slots, offsets, events.wide, events.narrow, events.roles, events.named_ids
        row, out = rows.start, (features, outcomes)
        while True:
            state = self.event_clock, self._cards, self._wide, self._narrow
            row, self._used = windows.apply(plan, *state, *batch, self._used, row, rows.stop, *out)
            if row == rows.stop:
                return
            self._compact(extra=0)

    def checkpoint(self, since: int, offset: int) -> Checkpoint:
        """Returns a copy of the cards that records from offset `since` on have changed."""
        slots, self._unstored_from = np.flatnonzero(self._card_rows[:, OFFSET] >= since), offset
        words, counts = self._packed(slots)
        bounds = np.concatenate([[0], np.cumsum(layout.STORED_FIELDS + counts * layout.EVENT_WORDS)])
        card_ids = self._index.ids(slots)
        figures = windows.latest_figures(self._cards, slots, self._wide)
        return Checkpoint(offset, self.event_clock.copy(), self._plan.retention_ms, card_ids, words, bounds, figures)

    def last_offsets(self, slots: Array) -> Array:
        return self._cards[slots, OFFSET]

    def lacking(self, slots: Array, keys: Array, others: Array) -> Array:
        """Returns the rows of the event table `others` that these cards do not have. `keys` are their keys in it."""
        table, new = self._merged(slots, keys, others)
        return table[new]

    def merge(self, slots: Array, keys: Array, others: Array) -> None:
        """Adds the rows of the event table `others` to these cards. The keys ascend, and each has a row."""
        table, _ = self._merged(slots, keys, others)
        words, counts = histories.to_words(table, self.last_offsets(slots))
        self._unpack(read_only(words), counts, slots)
        links.apply_all(self._cards, slots, self._wide, self._narrow)

    def evict(self, stored_until: int, keep_bytes: int) -> None:
        """Drops the least recently used cards, but none that changed from offset `stored_until` on."""
        cards = self._card_rows
        newest_first = np.argsort(-cards[:, OFFSET])
        overhead = _ROW_BYTES + self._index.bytes_used // max(1, len(self))
        sizes = layout.capacity(cards[:, END] - cards[:, START]) * layout.EVENT_BYTES + overhead
        keep = cards[:, OFFSET] >= stored_until
        keep[newest_first[np.cumsum(sizes[newest_first]) <= keep_bytes]] = True
        self._keep(keep)

    def drop_idle(self, stored_until: int) -> None:
        """Drops the idle cards that are stored, once they are over a quarter of all. They would start afresh anyway."""
        idle = (self._card_rows[:, SEEN_AT] < self._forgotten_before) & (self._card_rows[:, OFFSET] < stored_until)
        if 4 * np.count_nonzero(idle) > len(self):
            self._keep(~idle)

    def _merged(self, slots: Array, keys: Array, others: Array) -> tuple[Array, Array]:
        wanted = np.isin(keys, others[:, histories.KEY]) & (self._cards[slots, SEEN_AT] >= self._forgotten_before)
        return histories.merged(histories.of_words(keys[wanted], *self._packed(slots[wanted])), others, self._plan)

    def _packed(self, slots: Array) -> tuple[Array, Array]:
        counts = self._cards[slots, END] - self._cards[slots, START]
        words = _mmap_array(len(slots) * layout.STORED_FIELDS + int(counts.sum()) * layout.EVENT_WORDS, np.int64)
        layout.pack(self._cards, slots, self._wide, self._narrow, words)
        return words, counts

    def _keep(self, keep: Array) -> None:
        self._cards, card_ids = self._card_rows[keep], self._index.ids(np.flatnonzero(keep))
        self._index = CardIndex()
        self._index.slots(card_ids)
        self._compact(extra=0)

    @property
    def _card_rows(self) -> Array:
        return self._cards[: len(self)]

    @property
    def _forgotten_before(self) -> int:
        return int(self.event_clock[watermark.NOW]) - self._plan.retention_ms

    def _add_cards(self, first: int, last: int) -> None:
        states = self._load(self._index.ids(np.arange(first, last)).to_pylist()) if self._load else ()
        if last > len(self._cards):
            self._cards = np.resize(self._cards, (2 * last, layout.CARD_FIELDS))
        self._cards[first:last] = (layout.NEVER, layout.NEVER, layout.NEVER, 0, 0, 0, 0)
        if any(states):
            found, words, counts = layout.decode_words(states)
            self._unpack(words, counts, first + found)

    def _unpack(self, words: Array, counts: Array, slots: Array) -> None:
        needed = _total_capacity(counts)
        if self._used + needed > self._wide.shape[1]:
            self._compact(extra=needed)
        self._used = layout.unpack(words, counts, slots, self._cards, self._wide, self._narrow, self._used)

    def _compact(self, extra: int) -> None:
        """Moves every segment into new arrays without gaps, leaving space for `extra` more events."""
        cards = self._card_rows
        idle = (cards[:, SEEN_AT] < self._forgotten_before) & (cards[:, OFFSET] < self._unstored_from)
        cards[idle, START] = cards[idle, END]
        counts = cards[:, END] - cards[:, START]
        capacities = np.where(counts > 0, layout.capacity(counts), 0)
        starts, largest_move = capacities.cumsum() - capacities, _total_capacity(counts.max(initial=0, keepdims=True))
        wide, narrow = _event_arrays((_total_capacity(counts) + extra) * 3 // 2 + largest_move + 4096)
        # One array after the other, so that only one is in memory twice.
        layout.move_segments(self._narrow, cards[:, START].copy(), counts, narrow, starts)
        self._narrow = narrow
        layout.move_segments(self._wide, cards[:, START].copy(), counts, wide, starts)
        self._wide, self._used = wide, int(capacities.sum())
        cards[:, START], cards[:, END], cards[:, LIMIT] = starts, starts + counts, starts + capacities


def _total_capacity(counts: Array) -> int:
    return int(layout.capacity(counts).sum())


def _event_arrays(length: int) -> tuple[Array, Array]:
    wide = _mmap_array(layout.WIDE_FIELDS * length, np.int64).reshape(layout.WIDE_FIELDS, length)
    return wide, _mmap_array(layout.NARROW_FIELDS * length, np.int32).reshape(layout.NARROW_FIELDS, length)


def _mmap_array(count: int, dtype: type[np.integer]) -> Array:
    """Returns an array whose memory goes back to the system when it is freed, where malloc would hold on to it."""
    return np.frombuffer(mmap.mmap(-1, 1 + count * dtype().itemsize, flags=mmap.MAP_PRIVATE), dtype, count)
