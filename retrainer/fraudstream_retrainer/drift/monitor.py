"""Compares the latest week of traffic with the live model's reference."""

import numpy as np
from pydantic import Field

from fraudstream_retrainer.drift.psi import SCORE, bin_counts, psi
from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.training.dataset import in_sample
from fraudstream_schemas.columns import Array
from fraudstream_schemas.config import Policy
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, to_datetime
from fraudstream_scorer.model.model import Model

# A whole week on both sides, so that a weekend is never compared with a working day.
WEEK_MS = 7 * DAY_MS
_ROWS_A_DAY = 20_000


class DriftPolicy(Policy):
    psi_alarm: float = Field(default=0.25, gt=0)
    min_rows: int = Field(default=1_000, ge=1)
    persistence_days: int = Field(default=3, ge=1)
    # The excess of missed frauds, in standard deviations summed over days, that means that fraud has changed.
    misses_alarm: float = Field(default=3.5, gt=0)


class PsiMonitor:
    def __init__(self, policy: DriftPolicy, history: History) -> None:
        self._policy, self._history = policy, history
        self._counts: dict[tuple[str, int, int], dict[str, Array]] = {}

    def report(self, model: Model, now_ms: int) -> DriftReport:
        """Its status goes no further than `watching`. Whether that makes an alarm is for the diagnosis."""
        days = self._history.days(now_ms - WEEK_MS, now_ms)
        keys = [(model.version, day, self._history.transactions.changes(day)) for day in days]
        self._counts = {key: self._counts.get(key) or self._count(model, key[1]) for key in keys}
        rows = sum(len(self._history.day_index(day).ids) for day in days)
        window = to_datetime(now_ms - WEEK_MS), to_datetime(now_ms)
        started_this_week = not self._history.days(0, now_ms - WEEK_MS + DAY_MS)
        if rows < self._policy.min_rows or started_this_week:
            return DriftReport(*window, model.version, rows, "too little data", None, {}, [])

        indices = {
            name: round(psi(reference, np.sum([counts[name] for counts in self._counts.values()], axis=0)), 4)
            for name, reference in model.bundle.manifest.reference.items()
        }
        drifted = sorted((n for n in indices if indices[n] > self._policy.psi_alarm), key=lambda n: -indices[n])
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
