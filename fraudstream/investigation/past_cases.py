"""Finds the archived payments with a known outcome that most resemble a given one, whatever model decided it."""

from dataclasses import dataclass
from datetime import datetime
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri

from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import declared_entities
from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.history import FRAUD, GENUINE, History
from fraudstream_schemas.columns import LABELS, Array, times_ms
from fraudstream_schemas.events import ANALYST_SOURCE
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.inference.knn import NO_CASE, CaseBase
from fraudstream_scorer.model.inputs import InputReader, Inputs

DAYS, NEIGHBOURS = 30, 5
MAX_ROWS, _SEARCHED_ROWS_PER_DAY = 400_000, 500_000
# Labels that came this long after the last payment are not read.
_LABEL_REACH_MS = 60 * DAY_MS
_SHOWN_COLUMNS = ["transaction_id", "event_time", "card_id", "merchant_id", "amount"]
_COMPARED_INPUTS, _QUANTILES, _BINS = 16, 2_000, 10
# The normal score that stands for a missing value: that of the lowest rank.
_MISSING = float(ndtri(1 / _QUANTILES))


@dataclass(frozen=True)
class PastCase:
    transaction_id: str
    event_time: datetime
    card_id: str | None
    merchant_id: str | None
    amount: float
    is_fraud: bool
    # In standard deviations, as a weighted mean over the inputs.
    distance: float
    # The entities of which it has the same value as the payment.
    shared: list[str]


class _Embedding:
    """Maps inputs to the normal scores of their ranks, so that units do not matter, weighted by their separation."""

    def __init__(self, matrix: Array, is_fraud: Array) -> None:
        self._sample = np.sort(matrix[:, :: max(1, matrix.shape[1] // _QUANTILES)], axis=1)
        weights = np.ones(len(matrix))
        if is_fraud.any() and not is_fraud.all():
            # Never 0, so that all inputs weigh the same if none separates fraud.
            weights = 1e-6 + np.array([self._separation(row, values, is_fraud) for row, values in enumerate(matrix)])
        self._chosen = np.argsort(-weights, kind="stable")[:_COMPARED_INPUTS]
        self._weights = weights[self._chosen] / np.linalg.norm(weights[self._chosen])

    def points(self, matrix: Array) -> Array:
        scores = np.array([ndtri(self._ranks(row, matrix[row])) for row in self._chosen])
        return np.nan_to_num(scores.T, nan=_MISSING) * self._weights

    def _ranks(self, row: int, values: Array) -> Array:
        known = self._sample[row][~np.isnan(self._sample[row])]
        middle = (np.searchsorted(known, values) + np.searchsorted(known, values, "right") + 1) / 2
        return np.where(np.isnan(values), np.nan, middle / (len(known) + 1))

    def _separation(self, row: int, values: Array, is_fraud: Array) -> float:
        """Returns the total variation distance between the frauds' histogram and that of a sample of the rest."""
        shares = []
        for some in (values[is_fraud], values[~is_fraud][:: max(1, len(values) // (10 * _QUANTILES))]):
            bins = np.nan_to_num(self._ranks(row, some) * _BINS, nan=_BINS).astype(np.int64)
            shares.append(np.bincount(bins, minlength=_BINS + 1) / len(some))
        return float(np.abs(shares[0] - shares[1]).sum() / 2)


class PastCases:
    """A nearest-neighbour index of payments in time order, each known to be fraud or genuine."""

    def __init__(self, inputs: Inputs, days: list[tuple[pa.RecordBatch, Array]]) -> None:
        self._reader = InputReader(inputs)
        self._shown = pa.concat_batches([rows.select(_SHOWN_COLUMNS) for rows, _ in days])
        matrix = np.hstack([self._reader.matrix(rows) for rows, _ in days])
        for row, name in enumerate(inputs.names):
            # A feature that came with a new model would only tell the days before it from those after.
            if name in inputs.features and sum(_unrecorded(rows, name) for rows, _ in days) > len(self._shown) / 10:
                matrix[row] = np.nan
        self._entities = declared_entities(inputs.entities)
        self._keys = np.hstack([self._fingerprints(rows) for rows, _ in days])
        is_fraud = np.concatenate([outcomes for _, outcomes in days])
        self._embedding = _Embedding(matrix, is_fraud)
        self._base = CaseBase(self._embedding.points(matrix), is_fraud)

    def nearest(self, row: pa.RecordBatch) -> list[PastCase]:
        """Returns the cases nearest to one row of features, among earlier payments, and so never the row itself."""
        earlier = int(np.searchsorted(times_ms(self._shown), times_ms(row)[0]))
        point = self._embedding.points(self._reader.matrix(row))
        (cases,), (distances,) = self._base.nearest(point, NEIGHBOURS, earlier)
        cases = cases[cases != NO_CASE]
        own = self._fingerprints(row)
        shared = (list(compress(self._entities, same)) for same in ((self._keys[:, cases] == own) & (own != ABSENT)).T)
        found = zip(self._shown.take(cases).to_pylist(), self._base.is_fraud[cases], distances, shared, strict=False)
        return [
            PastCase(**each, is_fraud=bool(fraud), distance=round(float(gap), 3), shared=names)
            for each, fraud, gap, names in found
        ]

    def _fingerprints(self, rows: pa.RecordBatch) -> Array:
        return np.array([fingerprints(entity.values(rows)) for entity in self._entities.values()])


def _unrecorded(rows: pa.RecordBatch, name: str) -> int:
    return rows[name].null_count if name in rows.schema.names else len(rows)


def past_cases(settings: Settings, inputs: Inputs, until_ms: int | None = None) -> PastCases | None:
    """Indexes the archive's last days, or those up to `until_ms`. Returns None if no outcome is known."""
    history = _history(settings)
    days = [day for day in history.transactions.days() if until_ms is None or day <= until_ms][-DAYS:]
    if not days:
        return None
    history.transactions.restrict(days, MAX_ROWS // len(days))
    label_days = [day for day in history.labels.days() if days[0] <= day <= days[-1] + _LABEL_REACH_MS]
    _add_analyst_verdicts(settings, history, days, label_days)
    reported = [times_ms(history.labels.read(day), "reported_at").max() for day in label_days[-1:]]
    latest_ms, decided = int(max([history.day_index(days[-1]).times[-1], *reported])), []
    for day, known in history.outcomes(days[0], latest_ms + 1).items():
        if (chosen := (known == FRAUD) | (known == GENUINE)).any():
            decided.append((history.rows(day, chosen), known[chosen] == FRAUD))
    return PastCases(inputs, decided) if decided else None


def _history(settings: Settings) -> History:
    return DataDir(settings.home).history(settings.label_delay.ms)


def _add_analyst_verdicts(settings: Settings, history: History, days: list[int], label_days: list[int]) -> None:
    """Adds the payments that analysts judged, which are the best cases, from days that were read only in part."""
    labels = concatenated([LABELS.empty_table(), *map(history.labels.read, label_days)])
    judged = labels.filter(pc.equal(labels["source"], ANALYST_SOURCE))["transaction_id"]
    for day in days if len(judged) else ():
        if len(history.transactions.read(day)) >= MAX_ROWS // len(days):
            # Opened anew, so that one such day at most is in memory.
            archive = _history(settings).transactions
            archive.restrict([day], _SEARCHED_ROWS_PER_DAY)
            rows = archive.read(day)
            history.transactions.add(rows.filter(pc.is_in(rows["transaction_id"], judged.combine_chunks())))
