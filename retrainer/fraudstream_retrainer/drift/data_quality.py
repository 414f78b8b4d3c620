"""Detects a broken field: one that has gone missing, is stuck, was recoded, or is in other units."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fraudstream_aggregator.features.entities import field_values
from fraudstream_core.hashing import ABSENT, field_fingerprints, fingerprints
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import (
    ATTRIBUTE_PREFIX,
    KEYWORD_FIELDS,
    TEXT_FIELDS,
    Array,
    to_numpy,
    unpack_attributes,
)
from fraudstream_schemas.time import DAY_MS

# A day is judged in blocks, so that a break late in the evening is seen that night.
_BLOCK_ROWS, _MAX_BLOCKS = 100, 48
# A week at least, so that the usual range takes in nights and weekends.
_MIN_DAYS, _MAX_DAYS = 7, 14
# A change that has lasted until no clean week is left in this period is taken as the new normal.
_LOOKBACK_MS = 35 * DAY_MS
# A statistic must be this many times beyond the most extreme clean block, which customers never are overnight.
_FAULT_FACTOR = 4
_NUMBERS = ("amount", "lat", "lon")
_CATEGORIES = (*KEYWORD_FIELDS, "kind", "outcome")
# A key can be judged stuck only if its commonest value never had over this share of a block.
_MAX_COMMONEST_SHARE = 0.75


@dataclass(frozen=True)
class _BlockStats:
    """For each block of rows: the share with the field, the 90th percentile of its size, and whether it varies.

    The last two are NaN where too few rows have the field. `values` is kept for categories and entities' keys.
    """

    present: Array
    scale: Array
    varies: Array
    values: Array | None

    @classmethod
    def of(cls, name: str, values: Array, is_key: bool) -> "_BlockStats":
        counts = np.count_nonzero(~np.isnan(values), axis=1)
        enough, blocks = np.where(counts >= _BLOCK_ROWS / 2, 1, np.nan), np.arange(len(values))
        scale = np.sort(np.abs(values))[blocks, counts * 9 // 10]
        varies = 1.0 * (np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1))
        if is_key:
            # A value that has most of a block is its median. Such a block counts as neither varying nor stuck.
            commonest = np.count_nonzero(values == np.sort(values)[blocks, counts // 2, None], axis=1)
            varies[commonest > _MAX_COMMONEST_SHARE * counts] /= 2
        codes = values if is_key or name in _CATEGORIES else None
        return cls(counts / _BLOCK_ROWS, scale * enough, varies * enough, codes)


class DataQualityMonitor:
    def __init__(self, history: History) -> None:
        self._history = history
        self._profiles: dict[tuple[int, int, tuple[str, ...], tuple[str, ...]], dict[str, _BlockStats]] = {}

    def broken(
        self, day: int, inputs: list[str], known_broken: Collection[int], key_fields: Collection[str] = ()
    ) -> dict[str, str]:
        """Returns the fields that were broken at some time of the day, each with what was wrong.

        `key_fields` are those of the model's entities. One that is an attribute is named with its prefix.
        """
        attributes = tuple(name for name in inputs if name.startswith(ATTRIBUTE_PREFIX))
        others = tuple(name for name in key_fields if name not in (*TEXT_FIELDS, *_CATEGORIES, *attributes))
        clean = [each for each in self._history.days(day - _LOOKBACK_MS, day) if each not in known_broken][-_MAX_DAYS:]
        keys = [(each, self._history.transactions.revision(each), attributes, others) for each in (*clean, day)]
        self._profiles = {key: self._profiles.get(key) or self._profile(key[0], attributes, others) for key in keys}
        *earlier, today = self._profiles.values()
        if len(earlier := list(filter(None, earlier))) < _MIN_DAYS:
            return {}
        faults = {name: _fault(name, blocks, [each[name] for each in earlier]) for name, blocks in today.items()}
        return {name: fault for name, fault in faults.items() if fault}

    def _profile(self, day: int, attributes: tuple[str, ...], key_fields: tuple[str, ...]) -> dict[str, _BlockStats]:
        length = len(self._history.day_index(day).ids)
        if not (blocks := min(_MAX_BLOCKS, length // _BLOCK_ROWS)):
            return {}
        rows = self._history.rows(day, np.linspace(0, length - 1, blocks * _BLOCK_ROWS).astype(int))
        columns = {name: to_numpy(rows[name]) for name in _NUMBERS}
        hashes = {name: field_fingerprints(rows, name) for name in (*TEXT_FIELDS, "kind", "outcome")}
        hashes |= {name: fingerprints(field_values(rows, name.removeprefix(ATTRIBUTE_PREFIX))) for name in key_fields}
        columns |= {name: np.where(each == ABSENT, np.nan, each) for name, each in hashes.items()}
        names = [name.removeprefix(ATTRIBUTE_PREFIX) for name in attributes]
        columns |= dict(zip(attributes, unpack_attributes(rows["attributes"], names), strict=True))
        return {
            name: _BlockStats.of(name, values.reshape(blocks, -1), name in key_fields)
            for name, values in columns.items()
        }


def _fault(name: str, now: _BlockStats, earlier: list[_BlockStats]) -> str | None:
    present, scale, varies = np.concatenate([(each.present, each.scale, each.varies) for each in earlier], axis=1)
    if present.min() >= 0.05 and now.present.min() < present.min() / _FAULT_FACTOR:
        return f"is missing from {1 - now.present.min():.0%} of payments, against {1 - present.mean():.0%} before"
    if np.isnan(scale).all():
        return None
    if (now.varies == 0).any() and np.nanmin(varies) == 1 and name not in _CATEGORIES:
        return "is stuck at one value"
    if name == "amount" or (name.startswith(ATTRIBUTE_PREFIX) and now.values is None):
        far = (now.scale > np.nanmax(scale) * _FAULT_FACTOR) | (now.scale < np.nanmin(scale) / _FAULT_FACTOR)
        if far.any() and np.nanmin(scale) > 0:
            ratio = np.median(now.scale[far]) / np.nanmedian(scale)
            return f"is about {float(f'{ratio:.1g}'):g} times its usual size"
    if now.values is not None:
        *before, last = [each.values for each in earlier if each.values is not None]
        # A key such as a session has new values every day.
        if _unseen_share(now.values, [*before, last]) > 0.8 and _unseen_share(last, before) < 0.5:
            return "has values that it never had before"
    return None


def _unseen_share(blocks: Array, earlier: list[Array]) -> float:
    """Returns the highest share of a block whose values are new, or 0 for a field with too many values to tell."""
    known = np.unique(np.concatenate(earlier))
    if len(known) > _BLOCK_ROWS * _FAULT_FACTOR:
        return 0
    return float((~np.isin(blocks, known) & ~np.isnan(blocks)).mean(axis=1).max())
