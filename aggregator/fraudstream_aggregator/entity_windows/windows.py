"""Computes the features of every `EntityMeasure`, over the payments of all cards.

`ledger` tells what each record changes, `measures` computes an entity's features, and `series` stores both.
"""

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.entity_windows import ledger, measures
from fraudstream_aggregator.entity_windows.series import TIME, Series
from fraudstream_aggregator.features.definitions import EntityMeasure, FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.state import layout, watermark
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_schemas.columns import Array, times_ms
from fraudstream_schemas.limits import MAX_AHEAD_MS

__all__ = ["TIME", "EntityWindows"]

# Events expire, and memory is checked, only after each block of so many records, so batch sizes change no result.
BLOCK_RECORDS = 1024
# The share of `max_bytes` that may stay in use. The rest is for the copy of an array that grows or is compacted.
_USABLE_SHARE = 0.75


class _OneEntity:
    """The plan and the state of one entity. `columns` gives the column of an event that holds each entity's key."""

    def __init__(self, name: str, features: FeatureSet, columns: dict[str, int]) -> None:
        rows = [
            [output, each.measure, each.window.ms, columns[features.entities_of(each)[-1]], measures.SUM]
            for output, each in enumerate(features.entity_features)
            if each.entity == name
        ]
        plan = np.array(rows, np.int64)
        distinct = plan[:, measures.MEASURE] == EntityMeasure.DISTINCT
        self._plan = plan[np.lexsort((plan[:, measures.WINDOW_MS], plan[:, measures.VALUE_COLUMN], ~distinct))]
        self._distinct_counts = int(distinct.sum())
        self._plan[: self._distinct_counts, measures.SESSION_COLUMN] = measures.SESSIONS + np.arange(distinct.sum())
        self.key_column, self.horizon_ms = columns[name], int(plan[:, measures.WINDOW_MS].max())
        self.expired_until = NEVER
        self.keys, self.pairs = Series(measures.SESSIONS + self._distinct_counts), Series(measures.PAIR_WIDTH)

    def apply(self, originals: Array, events: Array, changes: Array, values: Array) -> None:
        row, keys, pairs, batch = 0, self.keys, self.pairs, (originals, events, changes, values)
        while True:
            state = self.expired_until, keys.table, keys.pool, pairs.table, pairs.pool
            if (row := measures.apply(self._plan, self.key_column, *state, *batch, row)) == len(events):
                return
            keys.reserve(1)
            pairs.reserve(self._distinct_counts)


class EntityWindows:
    """The recent payments of each key. Past `max_bytes` it drops the oldest, and flags the rows that need them."""

    def __init__(self, features: FeatureSet, lateness_ms: int, max_bytes: int | None = None) -> None:
        self.features = features.entity_features
        # No payment after this time is missing. By default it follows from the first payment.
        self.complete_from_ms = NEVER
        # The payments up to this time were dropped to stay within `max_bytes`.
        self._dropped_until = NEVER
        self._lateness_ms, self._max_bytes = lateness_ms, max_bytes

        keyed = dict.fromkeys(name for each in self.features for name in features.entities_of(each))
        columns = {name: column for column, name in enumerate(keyed, ledger.KEYS)}
        self._keyed = [features.entities[name] for name in keyed]
        names = dict.fromkeys(each.entity for each in self.features)
        self._entities = [_OneEntity(name, features, columns) for name in names]
        self._ledger, self._expired_until = Series(ledger.KEYS + len(keyed)), NEVER
        self._clock, self._left_in_block = watermark.new_event_clock(), BLOCK_RECORDS

    @property
    def bytes_used(self) -> int:
        return sum(series.bytes_used for series, _ in self._all_series())

    @property
    def out_of_memory(self) -> bool:
        """Whether `max_bytes` has dropped payments that even one which comes on time would need."""
        horizon_ms = max((each.horizon_ms for each in self._entities), default=0)
        return self._dropped_until > max(NEVER, int(self._clock[watermark.NOW]) + MAX_AHEAD_MS - horizon_ms)

    def events(self, batch: pa.RecordBatch, keys: EntityKeys) -> Array:
        """Returns an int64 matrix with a row for each payment. It reads no state."""
        cards, ids, named = (fingerprints(batch[name]) for name in ("card_id", "transaction_id", "original_id"))
        # An id names a transaction of one card. The factor keeps a card and an id from standing in for each other.
        identities = [ids + 3 * cards, np.where(named == ABSENT, ABSENT, named + 3 * cards)]
        roles, amounts = layout.roles(batch, layout.thousandths(batch).astype(np.int64))
        keys_of = keys.of_entities(self._keyed, batch)
        columns = [times_ms(batch), roles, np.abs(amounts), *(keys_of[each] for each in self._keyed)]
        return np.stack(columns + identities, axis=1, dtype=np.int64)

    def apply(self, events: Array) -> tuple[Array, Array]:
        """Returns `values[feature, row]` and which rows have partial history, and adds each event in turn."""
        if not self._entities:
            return np.empty((0, len(events))), np.zeros(len(events), bool)
        values, partial = np.empty((len(self.features), len(events))), np.empty(len(events), bool)
        start = 0
        while start < len(events):
            rows = slice(start, min(start + self._left_in_block, len(events)))
            values[:, rows], partial[rows] = self._apply_in_block(np.ascontiguousarray(events[rows]))
            start, self._left_in_block = rows.stop, self._left_in_block - (rows.stop - start)
            if self._left_in_block == 0:
                self._left_in_block = BLOCK_RECORDS
                self._free_memory()
        return values, partial

    def _apply_in_block(self, events: Array) -> tuple[Array, Array]:
        if not len(self._ledger.rows):
            # Loads the kernel of compactions with the others, and not in the middle of the stream.
            Series(measures.PAIR_WIDTH).compact(0)
        changes, row, entries = np.zeros((len(events), ledger.CHANGE_FIELDS), np.int64), 0, self._ledger
        batch = self._clock, self._expired_until, events, changes
        while (row := ledger.record(entries.table, entries.pool, *batch, row)) < len(events):
            entries.reserve(ledger.INSERTIONS_PER_EVENT)

        values, partial = np.full((len(self.features), len(events)), np.nan), np.zeros(len(events), bool)
        for entity in self._entities:
            entity.apply(entries.pool, events, changes, values)
            early = events[:, TIME] < max(self._complete_from, entity.expired_until) + entity.horizon_ms
            partial |= early & (events[:, entity.key_column] != ABSENT)
        return values, partial

    @property
    def _complete_from(self) -> int:
        return int(self._clock[watermark.STARTED_AT]) if self.complete_from_ms == NEVER else self.complete_from_ms

    @property
    def _present(self) -> int:
        """The median time of the latest records."""
        return int(np.median(self._clock[watermark.BLOCK :]))

    def _free_memory(self) -> None:
        if self._expired_until == NEVER:
            # The watermark moves in steps from the first record, whose date may be years too early.
            self._clock[watermark.NOW] = max(self._clock[watermark.NOW], self._present - MAX_AHEAD_MS)
        self._expire()
        for series, expired_until in self._all_series():
            # Until the first day has expired there is nothing to gain.
            if series.has_doubled and expired_until > self._clock[watermark.STARTED_AT]:
                series.compact(expired_until)
        if self._max_bytes is None or self.bytes_used <= (limit := _USABLE_SHARE * self._max_bytes):
            return
        self._compact()
        # Well below the limit, so that the next compaction is many records away.
        while self.bytes_used > 0.8 * limit and len(times := self._ledger.rows[:, TIME]):
            cut, present = int(np.quantile(times, 1 / 3)), self._present
            self._dropped_until = max(self._dropped_until, min(cut, present))
            if cut >= present:
                # Most payments are dated ahead. Expiring those would keep out all that come until then.
                self.complete_from_ms = max(self._complete_from, int(times.max()))
                for series, _ in self._all_series():
                    series.clear()
            self._expire()
            self._compact()

    def _expire(self) -> None:
        late_until = int(self._clock[watermark.NOW]) - self._lateness_ms
        for entity in self._entities:
            entity.expired_until = max(late_until - entity.horizon_ms, self._dropped_until)
        self._expired_until = min(entity.expired_until for entity in self._entities)

    def _compact(self) -> None:
        for series, expired_until in self._all_series():
            series.compact(expired_until)

    def _all_series(self) -> list[tuple[Series, int]]:
        """Returns each series, with the time up to which its entries have expired."""
        of_entities = [(series, each.expired_until) for each in self._entities for series in (each.keys, each.pairs)]
        return [(self._ledger, self._expired_until), *of_entities]
