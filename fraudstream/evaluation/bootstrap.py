"""Computes the full set of detection metrics, each with a bootstrap confidence interval."""

import math
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from fraudstream.evaluation.metrics import Outcomes
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS

_RESAMPLES, _CURVE_POINTS = 200, 300
_CONFUSION_CELLS = ("true_negatives", "false_positives", "false_negatives", "true_positives")


class _GroupedOutcomes:
    """Outcomes grouped by rank and label, so that a resample costs a few sums however many rows there are."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._cells = 2 * outcomes.is_fraud + outcomes.alerted
        self._spent = np.maximum(outcomes.amounts, 0)
        # A ranking metric depends only on where a row's score falls among the frauds' scores.
        levels = np.unique(outcomes.scores[outcomes.is_fraud])
        ranks = levels.searchsorted(outcomes.scores, "left") + levels.searchsorted(outcomes.scores, "right")
        groups, self._group_of = np.unique(2 * ranks + outcomes.is_fraud, return_inverse=True)
        self._ranks, self._is_fraud = np.divmod(groups, 2)

    def counts(self, weights: Array | None = None) -> Array:
        return np.bincount(self._cells, weights, minlength=4)

    def metrics(self, weights: Array) -> dict[str, float]:
        tn, fp, fn, tp = self.counts(weights)
        _, _, missed, caught = self.counts(weights * self._spent)
        ranked, both = np.bincount(self._group_of, weights), bool(tp + fn and tn + fp)
        arguments = (self._is_fraud, self._ranks)
        return {
            "average_precision": average_precision_score(*arguments, sample_weight=ranked) if both else math.nan,
            "auc_roc": roc_auc_score(*arguments, sample_weight=ranked) if both else math.nan,
            "precision": _ratio(tp, tp + fp),
            "recall": _ratio(tp, tp + fn),
            "f1": _ratio(2 * tp, 2 * tp + fp + fn),
            "mcc": _ratio(tp * tn - fp * fn, math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))),
            "accuracy": _ratio(tp + tn, tp + tn + fp + fn),
            "false_positive_rate": _ratio(fp, fp + tn),
            "alert_rate": _ratio(tp + fp, tp + tn + fp + fn),
            "money_caught": caught,
            "money_missed": missed,
        }


def evaluate(outcomes: Outcomes, top_cards: int) -> dict[str, Any]:
    """Returns every metric with its 95% interval. It resamples cards, not rows, since a card's frauds come together."""
    grouped, rng = _GroupedOutcomes(outcomes), np.random.default_rng(0)
    cards, card_of = np.unique(outcomes.cards, return_inverse=True)
    values = grouped.metrics(np.ones(len(outcomes)))
    draws = (np.bincount(rng.integers(0, len(cards), len(cards)), minlength=len(cards)) for _ in range(_RESAMPLES))
    resamples = [grouped.metrics(counts.astype(np.float64)[card_of]) for counts in draws]
    samples = {name: np.array([resample[name] for resample in resamples]) for name in values}

    daily, name = card_precision_by_day(outcomes, top_cards), f"card_precision_{top_cards}"
    values[name], samples[name] = float(daily.mean()), rng.choice(daily, (_RESAMPLES, len(daily))).mean(axis=1)
    known = {name: float(value) for name, value in values.items() if not math.isnan(value)}
    return {
        "transactions": len(outcomes),
        "frauds": int(outcomes.is_fraud.sum()),
        "alerts": int(outcomes.alerted.sum()),
        **{name: known.get(name) for name in values},
        "intervals": {name: np.nanquantile(samples[name], [0.025, 0.975]).tolist() for name in known},
        "confusion_matrix": dict(zip(_CONFUSION_CELLS, grouped.counts().tolist(), strict=True)),
    }


def precision_recall(outcomes: Outcomes) -> tuple[list[float], list[float]]:
    """Returns the recalls and precisions of the precision-recall curve, thinned for drawing."""
    precision, recall, _ = precision_recall_curve(outcomes.is_fraud, outcomes.scores, drop_intermediate=True)
    kept = np.unique(np.linspace(0, len(recall) - 1, _CURVE_POINTS).astype(int))
    return recall[kept].tolist(), precision[kept].tolist()


def by_day(outcomes: Outcomes) -> dict[int, Outcomes]:
    days, starts = np.unique(outcomes.times // DAY_MS * DAY_MS, return_index=True)
    rows = np.split(np.arange(len(outcomes)), starts[1:])
    return {day: outcomes[its_rows] for day, its_rows in zip(days.tolist(), rows, strict=True)}


def card_precision_by_day(outcomes: Outcomes, top_cards: int) -> Array:
    """Returns the share of each day's top cards that had a fraud that day, leaving out cards already caught."""
    caught, shares = np.empty(0, np.int64), []
    for day in by_day(outcomes).values():
        day = day[~np.isin(day.cards, caught)]
        ranked = day.cards[np.argsort(-day.scores, kind="stable")]
        checked = ranked[np.sort(np.unique(ranked, return_index=True)[1])[:top_cards]]
        hits = np.intersect1d(checked, day.cards[day.is_fraud])
        caught = np.concatenate([caught, hits])
        shares.append(len(hits) / top_cards)
    return np.array(shares)


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.nan
