"""The population stability index (PSI) of each input and the score, over quantile bins and a bin for missing."""

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import EntityMeasure, FeatureSet, LabelMeasure, WindowedFeature
from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.training.dataset import in_sample
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.control import MAX_DAILY_WINDOW
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, WEEK_MS, to_datetime
from fraudstream_scorer.model.bundle import Histogram
from fraudstream_scorer.model.model import Model

SCORE = "score"
_BINS = 10
_ROWS_A_DAY = 20_000
# Stands in for an empty bin, which would make the index infinite.
_FLOOR = 1e-4
# Windows are still filling while over this share of rows has partial history.
_MAX_PARTIAL = 0.1
# An entity has few values if two payments have the same one more often than this.
_FEW_VALUES_CHANCE = 0.02


def references(
    history: History, features: FeatureSet, traffic: pa.RecordBatch, values: dict[str, Array]
) -> dict[str, Histogram]:
    """Returns the histogram of each input and of the score, except for those that would drift by themselves."""
    # Windows of labels end a label delay back, so they fill that much later.
    known_ms = times_ms(traffic)[0] - history.label_delay_ms - history.transactions.days()[0]
    skipped = {each.name for each in features.windowed if _drifts_anyway(each, features, traffic, known_ms)}
    if to_numpy(traffic["partial_history"]).mean() > _MAX_PARTIAL:
        skipped = {SCORE, *(each.name for each in features.windowed)}
    elif any(not each.is_daily and known_ms < each.window.ms for each in features.label_features):
        skipped.add(SCORE)
    return {name: reference_histogram(column) for name, column in values.items() if name not in skipped}


def _drifts_anyway(feature: WindowedFeature, features: FeatureSet, traffic: pa.RecordBatch, known_ms: int) -> bool:
    if isinstance(feature.measure, LabelMeasure):
        # Reported frauds, and the days since a genuine payment, follow the label feed and not the customers.
        follows_feed = not feature.is_daily or feature.measure is LabelMeasure.DAYS_SINCE_GENUINE
        if follows_feed or known_ms < MAX_DAILY_WINDOW.ms:
            return True
    if isinstance(feature.measure, EntityMeasure) or (feature.entity not in ("card", "merchant")):
        # All payments of one value have much the same total, so a slight change moves them all to another bin.
        counts = to_numpy(features.entities[feature.entity].values(traffic).drop_null().value_counts().field("counts"))
        return bool(np.sum(counts * (counts - 1)) > _FEW_VALUES_CHANCE * len(traffic) ** 2)
    return False


def not_computed(model: Model, rows: pa.RecordBatch) -> set[str]:
    """Returns the inputs that workers had not begun to compute for these rows, or whose windows they were filling."""
    columns, present = model.bundle.manifest.columns, set(rows.schema.names)
    absent = {name for name in model.features.names if name not in present or rows[name].null_count}
    if "partial_history" in present and rows["partial_history"].true_count > _MAX_PARTIAL * len(rows):
        absent |= {each.name for each in model.features.entity_features}
    inputs = {name for name in model.inputs.features if columns.get(name, name) in absent}
    return inputs and inputs | {SCORE}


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
            if all(name in counts for counts in self._counts.values())
        }
        drifted = sorted((n for n in indices if indices[n] > self._alarm), key=lambda n: -indices[n])
        score_psi = indices.pop(SCORE, None)
        return DriftReport(
            *window, model.version, rows, "watching" if drifted else "stable", score_psi, indices, drifted
        )

    def _count(self, model: Model, day: int) -> dict[str, Array]:
        ids = self._history.day_index(day).ids
        share = min(1.0, _ROWS_A_DAY / len(ids))
        matrix = model.matrix(rows := self._history.rows(day, in_sample(ids, share)))
        values = dict(zip(model.inputs.names, matrix, strict=True)) | {SCORE: model.scores(matrix)}
        histograms, skipped = model.bundle.manifest.reference.items(), not_computed(model, rows)
        return {name: bin_counts(values[name], each.edges) / share for name, each in histograms if name not in skipped}
