"""Ranks groupings cheaply, by how well a value's earlier frauds predict those that a model without them gets wrong."""

from collections.abc import Iterable, Sequence

import numpy as np

from fraudstream_aggregator.features.definitions import MAX_ENTITY_FIELDS
from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.discovery.columns import MISSING, Grouping
from fraudstream_retrainer.training.discovery.trial import class_weights, entropy, log_losses, quick_model
from fraudstream_retrainer.training.xgb import margins_of
from fraudstream_schemas.columns import Array

_TIME_BLOCKS = 10
# Added to both the frauds and the expected frauds of a value.
_PRIOR_FRAUDS = 0.5
_NEWTON_STEPS = 3
# A gain must be this share of the labels' entropy, and too large in log-likelihood to be the best of many by chance.
_MIN_SHARE, _MIN_LOG_LIKELIHOOD = 0.002, 15
_ANCHORS, _PARTNERS, _COMBINATIONS = 4, 24, 3


class Screen:
    def __init__(self, data: Dataset) -> None:
        self._is_fraud, self._weight, self._times = data.is_fraud, class_weights(data), data.times
        self.min_gain = max(_MIN_LOG_LIKELIHOOD, _MIN_SHARE * entropy(data))
        odd = np.arange(len(data)) * _TIME_BLOCKS // len(data) % 2 == 1
        self._margins = np.empty(len(data))
        for half in (odd, ~odd):
            self._margins[half] = margins_of(quick_model(data[~half]), data[half].matrix)

    def ranked(self, groupings: Iterable[Grouping], delay_ms: int) -> dict[Grouping, float]:
        """Returns each grouping's gain in log-likelihood when labels come after this delay, the largest first."""
        gains = {grouping: self._fit(grouping, delay_ms, self._margins)[0] for grouping in groupings}
        return dict(sorted(gains.items(), key=lambda pair: -pair[1]))

    def combinations(self, keys: Sequence[Grouping], delay_ms: int) -> list[Grouping]:
        """Returns the few combinations of the keys, which come best first, that predict more than their parts do."""
        margins, anchors = self._margins, list(keys[:_ANCHORS])
        for key in keys[:_PARTNERS]:
            margins = self._fit(key, delay_ms, margins)[1]
        untried, promising, found = anchors, dict[frozenset[str], Grouping](), list[Grouping]()
        while len(found) < _COMBINATIONS:
            for anchor, key in ((anchor, key) for anchor in untried for key in keys[:_PARTNERS]):
                fields = frozenset(anchor.entity.fields + key.entity.fields)
                if len(anchor.entity.fields) < len(fields) <= MAX_ENTITY_FIELDS and fields not in promising:
                    both = anchor & key
                    if both.distinct > 1.05 * max(anchor.distinct, key.distinct):
                        promising[fields] = both
            gains = {each: self._fit(each, delay_ms, margins)[0] for each in promising.values() if each not in found}
            promising = {fields: each for fields, each in promising.items() if gains.get(each, 0) >= self.min_gain}
            if not promising:
                break
            found.append(best := max(promising.values(), key=gains.__getitem__))
            margins, untried = self._fit(best, delay_ms, margins)[1], [best]
        return found

    def _fit(self, grouping: Grouping, delay_ms: int, margins: Array) -> tuple[float, Array]:
        """Adds to the margins the best multiple of each value's past excess of fraud. Returns the gain, and them."""
        rows = np.flatnonzero(grouping.codes != MISSING)
        rows = rows[np.argsort(grouping.codes[rows], kind="stable")]
        # One sorted number for a row's value and position, so that a search finds where the value's past ends.
        starts = grouping.codes[rows].astype(np.int64) * len(margins)
        reported = np.searchsorted(self._times, self._times - delay_ms)[rows]
        first, last = np.searchsorted(starts, starts), np.searchsorted(starts + rows, starts + reported)
        is_fraud, weight, before = self._is_fraud[rows], self._weight[rows], margins[rows]
        frauds, expected = (np.r_[0, np.cumsum(each * weight)] for each in (is_fraud, _logistic(before)))
        excess = np.log(
            (frauds[last] - frauds[first] + _PRIOR_FRAUDS) / (expected[last] - expected[first] + _PRIOR_FRAUDS)
        )
        slope = 0.5
        for _ in range(_NEWTON_STEPS):
            chance = _logistic(before + slope * excess)
            curvature = (weight * chance * (1 - chance)) @ excess**2 + 1
            slope = float(np.clip(slope + (weight * (is_fraud - chance)) @ excess / curvature, 0, 2))
        after = margins.copy()
        after[rows] += slope * excess
        gain = float(weight @ (log_losses(before, is_fraud) - log_losses(after[rows], is_fraud)))
        return (gain, after) if gain > 0 else (0.0, margins)


def _logistic(margins: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(margins / 2)
