"""Works out merchants' daily tallies from the labels, and reports those that changed."""

from collections.abc import Iterable

import numpy as np

from fraudstream_aggregator.features import merchants
from fraudstream_aggregator.features.definitions import OUTSIZED_TIMES
from fraudstream_core.hashing import ABSENT, index_in
from fraudstream_core.kernels import kernel
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW, ControlRecord, MerchantChanges, in_chunks
from fraudstream_schemas.time import SIX_HOURS_MS, day_start, to_datetime, to_ms

# A payment is odd for its card if it, or one in the week before, is far above the card's habit.
_ODD_ABOVE = {
    "card_amount_ratio_30d": OUTSIZED_TIMES,
    "card_amount_zscore_30d": 3,
    "card_peak_ratio_7d": OUTSIZED_TIMES,
}
STATS_COLUMNS = ["transaction_id", "event_time", "card_id", "merchant_id", *_ODD_ABOVE]
_FIELDS = len(merchants.STATS_FIELDS)


class MerchantReporter:
    def __init__(self, history: History) -> None:
        self._history = history
        # By day: the outcomes that were last tallied, and their tallies.
        self._reported: dict[int, tuple[Array, Array]] = {}
        # The records on which the next report of changes builds, oldest first.
        self._chain: list[MerchantChanges] = []

    def check_against(self, published: Iterable[MerchantChanges], now_ms: int) -> None:
        """Makes the next report a whole one, unless the workers have just what was reported so far."""
        start_ms = to_ms(self._chain[0].effective_from) if self._chain else now_ms
        if {each for each in published if start_ms <= to_ms(each.effective_from) < now_ms} != set(self._chain):
            self._reported, self._chain = {}, []

    def start_ms(self, now_ms: int) -> int:
        """The first day that a merchant's windows reach."""
        return day_start(now_ms - self._history.label_delay_ms) - MAX_MERCHANT_WINDOW.ms

    def has_news(self, now_ms: int) -> bool:
        """Whether a label was reported in the quarter day that has just ended."""
        start_ms, labels = now_ms - SIX_HOURS_MS, self._history.labels
        if day_start(start_ms) not in labels.days():
            return False
        reported = times_ms(labels.read(day_start(start_ms)), "reported_at")
        return bool(((reported >= start_ms) & (reported < now_ms)).any())

    def report(self, now_ms: int) -> list[ControlRecord]:
        """The first report holds every tally, and each later one the changes."""
        earlier, reported = self._reported, {}
        changed = [np.empty((0, _FIELDS), np.int64)]
        for day, known in self._history.outcomes(self.start_ms(now_ms), now_ms).items():
            was_known, before = earlier.get(day, (known[:0], changed[0]))
            after = before
            if not np.array_equal(known, was_known):
                ledger = self._history.day_index(day)
                after = _tally(day, ledger.merchants, ledger.times, known, self._odd_for_card(day))
                changed.append(_difference(before, after))
            reported[day] = known, after
        if not any(len(tallies) for _, tallies in (earlier | reported).values()):
            self._reported, self._chain = {}, []
            return []
        now, matured_until = to_datetime(now_ms), to_datetime(day_start(now_ms - self._history.label_delay_ms))
        record = MerchantChanges(f"{now:%Y-%m-%dT%H}", now, matured_until, whole=not earlier)
        blob = to_arrow(merchants.stats_to_batch(np.concatenate(changed)), compression="lz4")
        self._reported = reported
        self._chain = [*(each for each in self._chain if not each.expired(record)), record]
        return [*in_chunks(record.blob, blob), record]

    def _odd_for_card(self, day: int) -> Array:
        rows, places = self._history.transactions.read(day), self._history.day_index(day).rows
        odd = np.zeros(len(rows), bool)
        for name in _ODD_ABOVE.keys() & rows.column_names:
            odd |= to_numpy(rows[name]).astype(np.float32) > _ODD_ABOVE[name]
        return odd[places]


def _difference(before: Array, after: Array) -> Array:
    """The tallies that are new or changed, and an empty one for each that has gone."""
    _, old, new = np.intersect1d(before[:, merchants.MERCHANT], after[:, merchants.MERCHANT], True, True)
    same = new[(before[old] == after[new]).all(axis=1)]
    gone = np.delete(before, old, axis=0)
    gone[:, merchants.GENUINE :] = 0
    return np.concatenate([np.delete(after, same, axis=0), gone])


@kernel
def _tally(day: int, merchant_of: Array, times: Array, known: Array, odd_for_card: Array) -> Array:
    size = 2
    while size < 2 * len(times):
        size *= 2
    index, entries, taken = np.zeros(size, np.int64), np.zeros(size, np.int64), 0
    tallies = np.zeros((len(times), _FIELDS), np.int64)
    for row, merchant in enumerate(merchant_of):
        if merchant == ABSENT or (known[row] != GENUINE and known[row] != FRAUD):
            continue
        place = index_in(index, merchant)
        if index[place] == ABSENT:
            index[place], entries[place] = merchant, taken
            tallies[taken, merchants.MERCHANT], tallies[taken, merchants.DAY] = merchant, day
            taken += 1
        tally = tallies[entries[place]]
        if known[row] == FRAUD:
            tally[merchants.FRAUDS] += 1
            tally[merchants.LAST_FRAUD] = times[row]
            # Odd spending points at a stolen card, not at the merchant, so it adds nothing to a run.
            if not odd_for_card[row]:
                tally[merchants.RUN] += 1
                tally[merchants.RUN_START] = tally[merchants.RUN_START] or times[row]
        else:
            tally[merchants.GENUINE] += 1
            tally[merchants.RUN] = tally[merchants.RUN_START] = 0
            tally[merchants.LAST_GENUINE] = times[row]
    return tallies[:taken].copy()
