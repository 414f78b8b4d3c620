"""Finds label leakage: attributes that were filled in once the outcome was known, and so are absent in production.

`LeakageScan` finds a marker of fraud while a file is read, block by block. `label_leakage` judges a whole training set.
`layouts` leaves out columns whose names show it.
"""

import numpy as np

from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_schemas.columns import Array

_SCAN_MIN_FRAUDS, _SCAN_MIN_GENUINE = 5, 100
_MIN_FRAUDS, _MIN_GENUINE = 30, 200
# The share of each class that may lack an attribute which still marks that class.
_FRAUDS_MISSING, _GENUINE_MISSING = 0.1, 0.01


class LeakageScan:
    """Finds whether a column has one value on every genuine row, and another on nearly every fraud."""

    def __init__(self) -> None:
        self._genuine_rows = 0
        self._genuine_values = np.empty(0)
        self._fraud_values: list[Array] = []

    @property
    def is_open(self) -> bool:
        """Whether the column may still turn out to leak."""
        return len(self._genuine_values) <= 1

    def add(self, values: Array, is_fraud: Array) -> None:
        if self.is_open:
            values = np.where(np.isfinite(values), values, np.inf)
            self._genuine_rows += int((~is_fraud).sum())
            self._genuine_values = np.union1d(self._genuine_values, values[~is_fraud])[:2].copy()
            self._fraud_values.append(values[is_fraud])

    def leaks(self) -> bool:
        if self._genuine_rows < _SCAN_MIN_GENUINE or not self.is_open:
            return False
        marked = np.concatenate(self._fraud_values) != self._genuine_values[0]
        return len(marked) >= _SCAN_MIN_FRAUDS and bool(marked.mean() >= 1 - _FRAUDS_MISSING)


def label_leakage(values: Array, is_fraud: Array) -> str | None:
    """Returns why to leave an attribute out if one threshold on it separates the classes, as no true signal does."""
    frauds, genuine = values[is_fraud], values[~is_fraud]
    if not _enough_rows(frauds, genuine):
        return None
    # A missing value takes one side of a split, so an attribute that only one class has leaks the label too.
    covers_a_class = np.isnan(frauds).mean() <= _FRAUDS_MISSING or np.isnan(genuine).mean() <= _GENUINE_MISSING
    frauds, genuine = frauds[~np.isnan(frauds)], genuine[~np.isnan(genuine)]
    overlap = len(frauds) and len(genuine) and frauds.min() <= genuine.max() and frauds.max() >= genuine.min()
    if not overlap and (covers_a_class or _enough_rows(frauds, genuine)):
        return f"{LABEL_LEAKAGE}: one threshold on it parts all frauds from all genuine rows"
    return None


def _enough_rows(frauds: Array, genuine: Array) -> bool:
    return len(frauds) >= _MIN_FRAUDS and len(genuine) >= _MIN_GENUINE
