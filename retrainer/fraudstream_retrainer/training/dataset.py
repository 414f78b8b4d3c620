"""Rows drawn from the history to learn from: all the frauds, and a sample of the rest."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.history import FRAUD, GENUINE, PRESUMED_FRAUD, History
from fraudstream_schemas.columns import Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.errors import FraudstreamError


class CannotTrain(FraudstreamError):
    pass


@dataclass(frozen=True)
class Examples:
    """In time order. A row's `weight` is the number of transactions that it stands for."""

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


def in_sample(ids: Array, share: float) -> Array:
    """Picks by fingerprint, so the same rows are drawn in every run."""
    return (ids & 0xFFFFFF) < share * 0x1000000


def sample_examples(history: History, start_ms: int, as_of_ms: int, max_genuine: int) -> Examples:
    outcomes = history.outcomes(start_ms, as_of_ms)
    genuine = sum(int(np.count_nonzero(known == GENUINE)) for known in outcomes.values())
    share = min(1.0, max_genuine / max(1, genuine))
    tables, kinds = [], []
    for day, known in outcomes.items():
        ledger = history.day_index(day)
        chosen = (known >= FRAUD) | ((known == GENUINE) & in_sample(ledger.ids, share))
        if (chosen := chosen & (ledger.times >= start_ms)).any():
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
    """An even sample of all transactions, labelled or not."""
    ledgers = {day: history.day_index(day) for day in history.days(start_ms, end_ms)}
    share = min(1.0, max_rows / max(1, sum(len(ledger.ids) for ledger in ledgers.values())))
    tables = [
        pa.table(history.rows(day, chosen))
        for day, ledger in ledgers.items()
        if (chosen := in_sample(ledger.ids, share) & (ledger.times >= start_ms) & (ledger.times < end_ms)).any()
    ]
    return one_batch(concatenated(tables)) if tables else None


@dataclass(frozen=True)
class LabelledMatrix:
    """Examples as arrays, in time order, with a column of `matrix` for each."""

    names: list[str]
    matrix: Array
    is_fraud: Array
    weight: Array
    times: Array

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Array) -> "LabelledMatrix":
        matrix = self.matrix.compress(chosen, axis=1)
        return LabelledMatrix(self.names, matrix, self.is_fraud[chosen], self.weight[chosen], self.times[chosen])
