"""Computes each merchant's daily fraud statistics from the labels, and publishes those that changed."""

from collections.abc import Iterable

import numpy as np

from fraudstream_aggregator.features import merchants
from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW, ControlRecord, MerchantChanges, to_chunks
from fraudstream_schemas.time import SIX_HOURS_MS, day_start, to_datetime, to_ms

# A payment is unusual for its card if it, or one in the week before, is far above the card's habit.
_UNUSUAL_ABOVE = {
    "card_amount_ratio_30d": OUTSIZED_TIMES,
    "card_amount_zscore_30d": 3,
    "card_peak_ratio_7d": OUTSIZED_TIMES,
}
STATS_COLUMNS = ["transaction_id", "event_time", "card_id", "merchant_id", *_UNUSUAL_ABOVE]
_FIELDS = len(merchants.STATS_FIELDS)


class MerchantReporter:
    def __init__(self, history: History) -> None:
        self._history = history
        # By day: the outcomes at the last report, and the statistics computed from them.
        self._reported: dict[int, tuple[Array, Array]] = {}
        # The records on which the next report of changes builds, oldest first.
        self._chain: list[MerchantChanges] = []

    def resync_with(self, published: Iterable[MerchantChanges], now_ms: int) -> None:
        """Makes the next report a full one, unless `published` holds exactly the reports made so far."""
        start_ms = to_ms(self._chain[0].effective_from) if self._chain else now_ms
        if {each for each in published if start_ms <= to_ms(each.effective_from) < now_ms} != set(self._chain):
            self._reported, self._chain = {}, []

    def start_ms(self, now_ms: int) -> int:
        """Returns the first day that a merchant's feature windows reach."""
        return day_start(now_ms - self._history.label_delay_ms) - MAX_MERCHANT_WINDOW.ms

    def has_new_labels(self, now_ms: int) -> bool:
        """Returns whether any label was reported in the six hours before `now_ms`."""
        start_ms, labels = now_ms - SIX_HOURS_MS, self._history.labels
        if day_start(start_ms) not in labels.days():
            return False
        reported = times_ms(labels.read(day_start(start_ms)), "reported_at")
        return bool(((reported >= start_ms) & (reported < now_ms)).any())

    def report(self, now_ms: int) -> list[ControlRecord]:
        """Returns control records with the statistics that changed. The first report holds them all."""
        earlier, reported = self._reported, {}
        changed = [np.empty((0, _FIELDS), np.int64)]
        for day, outcomes in self._history.outcomes(self.start_ms(now_ms), now_ms).items():
            earlier_outcomes, before = earlier.get(day, (outcomes[:0], changed[0]))
            after = before
            if not np.array_equal(outcomes, earlier_outcomes):
                index = self._history.day_index(day)
                after = _daily_stats(day, index.merchants, index.times, outcomes, self._unusual_for_card(day))
                changed.append(_difference(before, after))
            reported[day] = outcomes, after
        if not any(len(stats) for _, stats in (earlier | reported).values()):
            self._reported, self._chain = {}, []
            return []
        now, matured_until = to_datetime(now_ms), to_datetime(day_start(now_ms - self._history.label_delay_ms))
        record = MerchantChanges(f"{now:%Y-%m-%dT%H}", now, matured_until, whole=not earlier)
        blob = to_arrow(merchants.stats_to_batch(np.concatenate(changed)), compression="lz4")
        self._reported = reported
        self._chain = [*(each for each in self._chain if not each.expired(record)), record]
        return [*to_chunks(record.blob, blob), record]

    def _unusual_for_card(self, day: int) -> Array:
        rows, positions = self._history.transactions.read(day), self._history.day_index(day).rows
        unusual = np.zeros(len(rows), bool)
        for name in _UNUSUAL_ABOVE.keys() & rows.column_names:
            unusual |= to_numpy(rows[name]).astype(np.float32) > _UNUSUAL_ABOVE[name]
        return unusual[positions]


def _difference(before: Array, after: Array) -> Array:
    """Returns the rows of statistics that are new or changed, and a row of zeros for each merchant that has gone."""
    _, old, new = np.intersect1d(before[:, merchants.MERCHANT], after[:, merchants.MERCHANT], True, True)
    same = new[(before[old] == after[new]).all(axis=1)]
    gone = np.delete(before, old, axis=0)
    gone[:, merchants.GENUINE :] = 0
    return np.concatenate([np.delete(after, same, axis=0), gone])


@kernel
def _daily_stats(day: int, merchant_of: Array, times: Array, outcomes: Array, unusual_for_card: Array) -> Array:
    size = 2
    while size < 2 * len(times):
        size *= 2
    table, entries, count = np.zeros(size, np.int64), np.zeros(size, np.int64), 0
    stats = np.zeros((len(times), _FIELDS), np.int64)
    for row, merchant in enumerate(merchant_of):
        if merchant == ABSENT or (outcomes[row] != GENUINE and outcomes[row] != FRAUD):
            continue
        slot = index_in(table, merchant)
        if table[slot] == ABSENT:
            table[slot], entries[slot] = merchant, count
            stats[count, merchants.MERCHANT], stats[count, merchants.DAY] = merchant, day
            count += 1
        merchant_stats = stats[entries[slot]]
        if outcomes[row] == FRAUD:
            merchant_stats[merchants.FRAUDS] += 1
            merchant_stats[merchants.LAST_FRAUD] = times[row]
            # Unusual spending points at a stolen card, not at the merchant, so it adds nothing to a run.
            if not unusual_for_card[row]:
                merchant_stats[merchants.RUN] += 1
                merchant_stats[merchants.RUN_START] = merchant_stats[merchants.RUN_START] or times[row]
        else:
            merchant_stats[merchants.GENUINE] += 1
            merchant_stats[merchants.RUN] = merchant_stats[merchants.RUN_START] = 0
            merchant_stats[merchants.LAST_GENUINE] = times[row]
    return stats[:count].copy()
