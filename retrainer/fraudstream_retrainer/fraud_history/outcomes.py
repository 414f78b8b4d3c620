"""Counts the known outcomes of each value's payments by day, and publishes the counts that changed."""

from collections.abc import Iterable

import numpy as np

from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES
from fraudstream_aggregator.features.entities import CARD, Entity, EntityKeys
from fraudstream_aggregator.fraud_history import outcomes as layout
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.columns import Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.control import DEFAULT_ENTITIES, MAX_DAILY_WINDOW, ControlRecord, OutcomeChanges, to_chunks
from fraudstream_schemas.time import SIX_HOURS_MS, day_start, to_datetime, to_ms

# A payment is unusual for its card if it, or one in the week before, is far above the card's habit.
_UNUSUAL_ABOVE = {
    "card_amount_ratio_30d": OUTSIZED_TIMES,
    "card_amount_zscore_30d": 3,
    "card_peak_ratio_7d": OUTSIZED_TIMES,
}
_FIELDS = len(layout.STATS_FIELDS)


def needed_columns(entities: Iterable[Entity]) -> list[str]:
    """Returns the columns that the archive must hold for these entities' daily statistics."""
    of_entities = (column for entity in entities for column in entity.columns)
    return list({"transaction_id", "event_time", "kind", "card_id", "merchant_id", *_UNUSUAL_ABOVE, *of_entities})


class OutcomeReporter:
    def __init__(self, history: History, keys: EntityKeys) -> None:
        self._history, self._keys = history, keys
        self._entities = tuple(map(Entity, DEFAULT_ENTITIES))
        # By day: the outcomes at the last report, and each entity's statistics computed from them.
        self._reported: dict[int, tuple[Array, list[Array]]] = {}
        # The records on which the next report of changes builds, oldest first.
        self._chain: list[OutcomeChanges] = []

    def resync_with(self, published: Iterable[OutcomeChanges], now_ms: int) -> None:
        """Makes the next report a full one, unless `published` holds exactly the reports made so far."""
        start_ms = to_ms(self._chain[0].effective_from) if self._chain else now_ms
        if {each for each in published if start_ms <= to_ms(each.effective_from) < now_ms} != set(self._chain):
            self._reported, self._chain = {}, []

    def start_ms(self, now_ms: int) -> int:
        """Returns the first day that the windows reach."""
        return day_start(now_ms - self._history.label_delay_ms) - MAX_DAILY_WINDOW.ms

    def has_new_labels(self, now_ms: int) -> bool:
        """Returns whether any label was reported in the six hours before `now_ms`."""
        start_ms, labels = now_ms - SIX_HOURS_MS, self._history.labels
        if day_start(start_ms) not in labels.days():
            return False
        reported = times_ms(labels.read(day_start(start_ms)), "reported_at")
        return bool(((reported >= start_ms) & (reported < now_ms)).any())

    def report_new_entities(self, entities: tuple[Entity, ...], now_ms: int) -> list[ControlRecord]:
        """Returns the version in force again, or else a first one, if it lacks any of these entities."""
        if set(entities).issubset(self._entities):
            return []
        return self.report(entities, to_ms(self._chain[-1].effective_from) if self._chain else now_ms)

    def report(self, entities: tuple[Entity, ...], now_ms: int) -> list[ControlRecord]:
        """Returns control records with the statistics that changed. The first for these entities holds them all."""
        if entities != self._entities:
            self._entities, self._reported, self._chain = entities, {}, []
        if not entities:
            return []
        earlier, reported = self._reported, {}
        changed = [nothing := [np.empty((0, _FIELDS), np.int64)] * len(entities)]
        for day, outcomes in self._history.outcomes(self.start_ms(now_ms), now_ms).items():
            earlier_outcomes, before = earlier.get(day, (outcomes[:0], nothing))
            after = before
            if not np.array_equal(outcomes, earlier_outcomes):
                after = self._stats(day, outcomes)
                changed.append(list(map(_difference, before, after)))
            reported[day] = outcomes, after
        fields = tuple(entity.fields for entity in entities)
        if fields == DEFAULT_ENTITIES and not any(len(stats[0]) for _, stats in (earlier | reported).values()):
            self._reported, self._chain = reported, []
            return []
        now, matured_until = to_datetime(now_ms), to_datetime(day_start(now_ms - self._history.label_delay_ms))
        record = OutcomeChanges(f"{now:%Y-%m-%dT%H}", now, matured_until, not self._chain, fields)
        stats = layout.stats_to_batch(*map(np.concatenate, zip(*changed, strict=True)))
        self._reported = reported
        self._chain = [*(each for each in self._chain if not each.expired(record)), record]
        return [*to_chunks(record.blob, to_arrow(stats, compression="lz4")), record]

    def _stats(self, day: int, outcomes: Array) -> list[Array]:
        rows, index = self._history.transactions.read(day), self._history.day_index(day)
        unusual, stats = np.zeros(len(rows), bool), []
        for name in _UNUSUAL_ABOVE.keys() & rows.column_names:
            unusual |= to_numpy(rows[name]).astype(np.float32) > _UNUSUAL_ABOVE[name]
        for entity in self._entities:
            keys = self._keys.keys(entity, one_batch(rows.select(entity.columns)))[index.rows]
            # Unusual spending points at a stolen card, so it adds nothing to the run of any other entity.
            outside_runs = unusual[index.rows] & (CARD.fields[0] not in entity.fields)
            stats.append(_daily_stats(day, keys, index.times, outcomes, outside_runs))
        return stats


def _difference(before: Array, after: Array) -> Array:
    """Returns the rows of statistics that are new or changed, and a row of zeros for each key that has gone."""
    _, old, new = np.intersect1d(before[:, layout.KEY], after[:, layout.KEY], True, True)
    same = new[(before[old] == after[new]).all(axis=1)]
    gone = np.delete(before, old, axis=0)
    gone[:, layout.GENUINE :] = 0
    return np.concatenate([np.delete(after, same, axis=0), gone])


@kernel
def _daily_stats(day: int, keys: Array, times: Array, outcomes: Array, outside_runs: Array) -> Array:
    size = 2
    while size < 2 * len(times):
        size *= 2
    table, entries, count = np.zeros(size, np.int64), np.zeros(size, np.int64), 0
    stats = np.zeros((len(times), _FIELDS), np.int64)
    for row, key in enumerate(keys):
        if key == ABSENT or (outcomes[row] != GENUINE and outcomes[row] != FRAUD):
            continue
        slot = index_in(table, key)
        if table[slot] == ABSENT:
            table[slot], entries[slot] = key, count
            stats[count, layout.KEY], stats[count, layout.DAY] = key, day
            count += 1
        of_key = stats[entries[slot]]
        if outcomes[row] == FRAUD:
            of_key[layout.FRAUDS] += 1
            of_key[layout.LAST_FRAUD] = times[row]
            if not outside_runs[row]:
                of_key[layout.RUN] += 1
                of_key[layout.RUN_START] = of_key[layout.RUN_START] or times[row]
        else:
            of_key[layout.GENUINE] += 1
            of_key[layout.RUN] = of_key[layout.RUN_START] = 0
            of_key[layout.LAST_GENUINE] = times[row]
    return stats[:count].copy()
