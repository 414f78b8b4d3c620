"""The full set of measures, each with an interval from resampling whole cards."""

import math
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

from fraudstream.evaluation.metrics import Outcomes
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS

_RESAMPLES, _CURVE_POINTS = 200, 300
CELLS = ("true_negatives", "false_positives", "false_negatives", "true_positives")


class _Grouped:
    """Rows grouped so that a resample costs a few sums, however many rows there are."""

    def __init__(self, outcomes: Outcomes) -> None:
        self._cells = 2 * outcomes.is_fraud + outcomes.alerted
        self._spent = np.maximum(outcomes.amounts, 0)
        # Only a row's place among the frauds' scores matters to a ranking measure.
        levels = np.unique(outcomes.scores[outcomes.is_fraud])
        ranks = levels.searchsorted(outcomes.scores, "left") + levels.searchsorted(outcomes.scores, "right")
        groups, self._group_of = np.unique(2 * ranks + outcomes.is_fraud, return_inverse=True)
        self._ranks, self._is_fraud = np.divmod(groups, 2)

    def counts(self, weights: Array | None = None) -> Array:
        return np.bincount(self._cells, weights, minlength=4)

    def measures(self, weights: Array) -> dict[str, float]:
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
    """A card's frauds come together, so cards and not rows are resampled. Intervals are of 95%."""
    grouped, rng = _Grouped(outcomes), np.random.default_rng(0)
    cards, card_of = np.unique(outcomes.cards, return_inverse=True)
    values = grouped.measures(np.ones(len(outcomes)))
    draws = (np.bincount(rng.integers(0, len(cards), len(cards)), minlength=len(cards)) for _ in range(_RESAMPLES))
    resamples = [grouped.measures(counts.astype(np.float64)[card_of]) for counts in draws]
    spreads = {name: np.array([resample[name] for resample in resamples]) for name in values}

    daily, name = card_precision_by_day(outcomes, top_cards), f"card_precision_{top_cards}"
    values[name], spreads[name] = float(daily.mean()), rng.choice(daily, (_RESAMPLES, len(daily))).mean(axis=1)
    known = {name: float(value) for name, value in values.items() if not math.isnan(value)}
    return {
        "transactions": len(outcomes),
        "frauds": int(outcomes.is_fraud.sum()),
        "alerts": int(outcomes.alerted.sum()),
        **{name: known.get(name) for name in values},
        "intervals": {name: np.nanquantile(spreads[name], [0.025, 0.975]).tolist() for name in known},
        "confusion_matrix": dict(zip(CELLS, grouped.counts().tolist(), strict=True)),
    }


def precision_recall(outcomes: Outcomes) -> tuple[list[float], list[float]]:
    """Recalls and their precisions, few enough to draw."""
    precision, recall, _ = precision_recall_curve(outcomes.is_fraud, outcomes.scores, drop_intermediate=True)
    kept = np.unique(np.linspace(0, len(recall) - 1, _CURVE_POINTS).astype(int))
    return recall[kept].tolist(), precision[kept].tolist()


def by_day(outcomes: Outcomes) -> dict[int, Outcomes]:
    days, starts = np.unique(outcomes.times // DAY_MS * DAY_MS, return_index=True)
    return {
        day: outcomes[rows]
        for day, rows in zip(days.tolist(), np.split(np.arange(len(outcomes)), starts[1:]), strict=True)
    }


def card_precision_by_day(outcomes: Outcomes, top_cards: int) -> Array:
    """The share of each day's top cards that had a fraud that day. A card once caught is not checked again."""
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
