"""Detects a broken field: one that has gone missing, is stuck, was recoded, or is in other units."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fraudstream_core.hashing import ABSENT, field_fingerprints
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TEXT_FIELDS, Array, to_numpy, unpack_attributes
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.model.inputs import SHARES

# A day is judged in blocks, so that a break late in the evening is seen that night.
_BLOCK_ROWS, _MAX_BLOCKS = 100, 48
# A week at least, so that the usual range takes in nights and weekends.
_MIN_DAYS, _MAX_DAYS = 7, 14
# A change that has lasted until no clean week is left in this period is taken as the new normal.
_LOOKBACK_MS = 35 * DAY_MS
# A statistic must be this many times beyond the most extreme clean block, which customers never are overnight.
_FAULT_FACTOR = 4
_NUMBERS = ("amount", "lat", "lon")


@dataclass(frozen=True)
class _BlockStats:
    """For each block of rows: the share with the field, the 90th percentile of its size, and whether it varies.

    The last two are NaN where too few rows have the field. `values` is kept for categorical fields.
    """

    present: Array
    scale: Array
    varies: Array
    values: Array | None

    @classmethod
    def of(cls, name: str, values: Array) -> "_BlockStats":
        counts = np.count_nonzero(~np.isnan(values), axis=1)
        enough, blocks = np.where(counts >= _BLOCK_ROWS / 2, 1, np.nan), np.arange(len(values))
        scale = np.sort(np.abs(values))[blocks, counts * 9 // 10]
        varies = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
        codes = values if name in SHARES.values() else None
        return cls(counts / _BLOCK_ROWS, scale * enough, varies * enough, codes)


class DataQualityMonitor:
    def __init__(self, history: History) -> None:
        self._history = history
        self._profiles: dict[tuple[int, int, tuple[str, ...]], dict[str, _BlockStats]] = {}

    def broken(self, day: int, inputs: list[str], known_broken: Collection[int]) -> dict[str, str]:
        """Returns the fields that were broken at some time of the day, each with what was wrong."""
        attributes = tuple(name for name in inputs if name.startswith(ATTRIBUTE_PREFIX))
        clean = [each for each in self._history.days(day - _LOOKBACK_MS, day) if each not in known_broken][-_MAX_DAYS:]
        keys = [(each, self._history.transactions.revision(each), attributes) for each in (*clean, day)]
        self._profiles = {key: self._profiles.get(key) or self._profile(key[0], attributes) for key in keys}
        *earlier, today = self._profiles.values()
        if len(earlier := list(filter(None, earlier))) < _MIN_DAYS:
            return {}
        faults = {name: _fault(name, blocks, [each[name] for each in earlier]) for name, blocks in today.items()}
        return {name: fault for name, fault in faults.items() if fault}

    def _profile(self, day: int, attributes: tuple[str, ...]) -> dict[str, _BlockStats]:
        length = len(self._history.day_index(day).ids)
        if not (blocks := min(_MAX_BLOCKS, length // _BLOCK_ROWS)):
            return {}
        rows = self._history.rows(day, np.linspace(0, length - 1, blocks * _BLOCK_ROWS).astype(int))
        columns = {name: to_numpy(rows[name]) for name in _NUMBERS}
        for name in TEXT_FIELDS:
            columns[name] = np.where((hashes := field_fingerprints(rows, name)) == ABSENT, np.nan, hashes)
        names = [name.removeprefix(ATTRIBUTE_PREFIX) for name in attributes]
        columns |= dict(zip(attributes, unpack_attributes(rows["attributes"], names), strict=True))
        return {name: _BlockStats.of(name, values.reshape(blocks, -1)) for name, values in columns.items()}


def _fault(name: str, now: _BlockStats, earlier: list[_BlockStats]) -> str | None:
    present, scale, varies = np.concatenate([(each.present, each.scale, each.varies) for each in earlier], axis=1)
    if present.min() >= 0.05 and now.present.min() < present.min() / _FAULT_FACTOR:
        return f"is missing from {1 - now.present.min():.0%} of payments, against {1 - present.mean():.0%} before"
    if np.isnan(scale).all():
        return None
    if (now.varies == 0).any() and np.nanmin(varies) == 1 and name not in SHARES.values():
        return "is stuck at one value"
    if name == "amount" or name.startswith(ATTRIBUTE_PREFIX):
        far = (now.scale > np.nanmax(scale) * _FAULT_FACTOR) | (now.scale < np.nanmin(scale) / _FAULT_FACTOR)
        if far.any() and np.nanmin(scale) > 0:
            ratio = np.median(now.scale[far]) / np.nanmedian(scale)
            return f"is about {float(f'{ratio:.1g}'):g} times its usual size"
    if now.values is not None:
        known = np.unique(np.concatenate([each.values for each in earlier if each.values is not None]))
        unseen = (~np.isin(now.values, known) & ~np.isnan(now.values)).mean(axis=1)
        if len(known) <= _BLOCK_ROWS * _FAULT_FACTOR and unseen.max() > 0.8:
            return "has values that it never had before"
    return None
