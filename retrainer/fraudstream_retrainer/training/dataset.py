"""Training sets sampled from the history."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.history import FRAUD, GENUINE, PRESUMED_FRAUD, History, card_hashes
from fraudstream_schemas.columns import REVERSAL, Array, kind_codes, one_batch, times_ms, to_numpy
from fraudstream_schemas.errors import FraudstreamError

_HOLDOUT_CARD_SHARE = 0.3


class CannotTrain(FraudstreamError):
    pass


@dataclass(frozen=True)
class Examples:
    """Labelled rows in time order. A row's `weight` is the number of transactions that it stands for."""

    rows: pa.RecordBatch
    is_fraud: Array
    weight: Array
    # Declines that nobody labelled: trained on as fraud, but counted in no measure.
    presumed: Array

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: Array) -> "Examples":
        return Examples(self.rows.filter(chosen), self.is_fraud[chosen], self.weight[chosen], self.presumed[chosen])

    @property
    def times(self) -> Array:
        return times_ms(self.rows)

    @property
    def frauds(self) -> int:
        return int(np.count_nonzero(self.is_fraud & ~self.presumed))

    def sampled(self, max_genuine: int) -> "Examples":
        """Returns every fraud, and about this many genuine rows at most."""
        if (share := max_genuine / max(1, int((~self.is_fraud).sum()))) >= 1:
            return self
        weighted = replace(self, weight=self.weight / np.where(self.is_fraud, 1, share))
        return weighted[self.is_fraud | (np.random.default_rng(0).random(len(self)) < share)]


@dataclass(frozen=True)
class Dataset:
    """Examples as arrays, in time order, with a column of `matrix` for each."""

    names: list[str]
    matrix: Array
    is_fraud: Array
    weight: Array
    times: Array

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Array) -> "Dataset":
        matrix = self.matrix.compress(chosen, axis=1)
        return Dataset(self.names, matrix, self.is_fraud[chosen], self.weight[chosen], self.times[chosen])


def is_holdout(rows: pa.RecordBatch, since_ms: int = 0) -> Array:
    """Returns which rows belong to the holdout cards. Holding out whole days would hide new fraud from training."""
    return (times_ms(rows) >= since_ms) & (((card_hashes(rows) >> 32) & 0xFFFF) < _HOLDOUT_CARD_SHARE * 0x10000)


def was_computed(rows: pa.RecordBatch, features: Iterable[str]) -> Array:
    """Returns which archived rows have all these features. One that workers did not yet compute is null, not NaN."""
    computed, stored = np.ones(len(rows), bool), set(rows.schema.names)
    for name in features:
        computed &= to_numpy(rows[name].is_valid()) if name in stored else False
    return computed


def in_sample(ids: Array, share: float) -> Array:
    """Returns which rows are in a sample of this share. It goes by their hashes, so every run picks the same rows."""
    return (ids & 0xFFFFFF) < share * 0x1000000


def sample_examples(history: History, start_ms: int, as_of_ms: int, max_genuine: int) -> Examples:
    """Returns every fraud known at `as_of_ms`, and a sample of about `max_genuine` genuine rows."""
    outcomes = history.outcomes(start_ms, as_of_ms)
    genuine = sum(int(np.count_nonzero(known == GENUINE)) for known in outcomes.values())
    share = min(1.0, max_genuine / max(1, genuine))
    tables, kinds = [], []
    for day, known in outcomes.items():
        index = history.day_index(day)
        chosen = (known >= FRAUD) | ((known == GENUINE) & in_sample(index.ids, share))
        if (chosen := chosen & (index.times >= start_ms)).any():
            tables.append(pa.table(history.rows(day, chosen)))
            kinds.append(known[chosen])
    if not tables:
        raise CannotTrain("No transaction has a known outcome yet: there are no fraud labels to learn from")
    rows, kind = one_batch(concatenated(tables)), np.concatenate(kinds)
    weight, presumed = np.where(kind == GENUINE, 1 / share, 1.0), kind == PRESUMED_FRAUD
    if presumed.any():
        weight[presumed] = to_numpy(rows["score"])[presumed]
    return Examples(rows, kind >= FRAUD, weight, presumed)


def sample_traffic(history: History, start_ms: int, end_ms: int, max_rows: int) -> pa.RecordBatch | None:
    """Returns a uniform sample of all transactions, labelled or not, or None if there are none."""
    indexes = {day: history.day_index(day) for day in history.days(start_ms, end_ms)}
    share = min(1.0, max_rows / max(1, sum(len(index.ids) for index in indexes.values())))
    tables = [
        pa.table(history.rows(day, chosen))
        for day, index in indexes.items()
        if (chosen := in_sample(index.ids, share) & (index.times >= start_ms) & (index.times < end_ms)).any()
    ]
    rows = one_batch(concatenated(tables)) if tables else None
    if rows and (reversals := kind_codes(rows) == REVERSAL).any():
        rows = rows.filter(~reversals)
    return rows or None
