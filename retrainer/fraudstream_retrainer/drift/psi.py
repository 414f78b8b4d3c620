"""The population stability index (PSI) of each input and the score, over quantile bins and a bin for missing."""

import numpy as np

from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.training.dataset import in_sample
from fraudstream_schemas.columns import Array
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, WEEK_MS, to_datetime
from fraudstream_scorer.model.bundle import Histogram
from fraudstream_scorer.model.model import Model

SCORE = "score"
_BINS = 10
_ROWS_A_DAY = 20_000
# Stands in for an empty bin, which would make the index infinite.
_FLOOR = 1e-4


def reference_histogram(values: Array) -> Histogram:
    present = np.sort(values[~np.isnan(values)])
    edges = np.empty(0)
    if len(present):
        quantiles = present[np.arange(1, _BINS) * (len(present) - 1) // _BINS]
        # An edge just under the lowest quantile as well, so that a constant's fall is seen like its rise.
        edges = np.unique(np.r_[quantiles, np.nextafter(quantiles[0], quantiles.dtype.type(-np.inf))])
    return Histogram(edges.tolist(), (bin_counts(values, edges.tolist()) / len(values)).tolist())


def bin_counts(values: Array, edges: list[float]) -> Array:
    """Counts the values in each bin, with one on an edge in the bin below. Sorting beats a search for each value."""
    ends = np.searchsorted(np.sort(values), [*edges, np.inf], side="right")
    return np.diff(np.concatenate([[0], ends, [len(values)]]))


def psi(reference: Histogram, counts: Array) -> float:
    expected, actual = np.maximum(reference.shares, _FLOOR), np.maximum(counts / counts.sum(), _FLOOR)
    return float(np.sum((actual - expected) * np.log(actual / expected)))


class PsiMonitor:
    def __init__(self, history: History, alarm: float, min_rows: int) -> None:
        self._history, self._alarm, self._min_rows = history, alarm, min_rows
        self._counts: dict[tuple[str, int, int], dict[str, Array]] = {}

    def report(self, model: Model, now_ms: int) -> DriftReport:
        """Compares the last week with the model's reference week. Whole weeks keep weekends from looking like drift."""
        days = self._history.days(now_ms - WEEK_MS, now_ms)
        keys = [(model.version, day, self._history.transactions.revision(day)) for day in days]
        self._counts = {key: self._counts.get(key) or self._count(model, key[1]) for key in keys}
        rows = sum(len(self._history.day_index(day).ids) for day in days)
        window = to_datetime(now_ms - WEEK_MS), to_datetime(now_ms)
        started_this_week = not self._history.days(0, now_ms - WEEK_MS + DAY_MS)
        if rows < self._min_rows or started_this_week:
            return DriftReport(*window, model.version, rows, "too little data", None, {}, [])

        indices = {
            name: round(psi(reference, np.sum([counts[name] for counts in self._counts.values()], axis=0)), 4)
            for name, reference in model.bundle.manifest.reference.items()
        }
        drifted = sorted((n for n in indices if indices[n] > self._alarm), key=lambda n: -indices[n])
        score_psi = indices.pop(SCORE, None)
        return DriftReport(
            *window, model.version, rows, "watching" if drifted else "stable", score_psi, indices, drifted
        )

    def _count(self, model: Model, day: int) -> dict[str, Array]:
        ids = self._history.day_index(day).ids
        share = min(1.0, _ROWS_A_DAY / len(ids))
        matrix = model.matrix(self._history.rows(day, in_sample(ids, share)))
        values = dict(zip(model.inputs.names, matrix, strict=True)) | {SCORE: model.scores(matrix)}
        references = model.bundle.manifest.reference
        return {name: bin_counts(values[name], reference.edges) / share for name, reference in references.items()}
