"""Profiles the inputs on the training rows: how well each separates fraud, and how they are correlated."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from fraudstream_retrainer.training.baselines.preparation import sample_mask
from fraudstream_retrainer.training.dataset import Examples
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, Array

LABEL = "is_fraud"
_GENUINE_ROWS, _BINS = 20_000, 30
_PLOTTED, _CORRELATED = 8, 40
_SUSPECT_AUC = 0.99


@dataclass(frozen=True)
class Distribution:
    """An input's histogram, as the share of the frauds and of the genuine rows in each bin."""

    centres: list[float]
    frauds: list[float]
    genuine: list[float]


@dataclass(frozen=True)
class InputProfile:
    # Each input's AUC by itself, in whichever direction is better, with the best first.
    aucs: dict[str, float]
    distributions: dict[str, Distribution]
    correlated: list[str]
    correlations: list[list[float]]

    def leakage_warnings(self) -> list[str]:
        return [
            f"The column {name.removeprefix(ATTRIBUTE_PREFIX)} has an AUC of {auc:.3f} by itself, so it may give the "
            "label away. If it is not known at the time of payment, leave it out with --ignore."
            for name, auc in self.aucs.items()
            if name.startswith(ATTRIBUTE_PREFIX) and auc >= _SUSPECT_AUC
        ]


def profile_inputs(names: list[str], matrix: Array, examples: Examples) -> InputProfile:
    kept = sample_mask(examples.is_fraud, _GENUINE_ROWS)
    is_fraud, columns = examples.is_fraud[kept], dict(zip(names, matrix[:, kept].astype(np.float64), strict=True))
    imputed = {name: _impute_median(values) for name, values in columns.items()}
    aucs = {name: 0.5 + abs(float(roc_auc_score(is_fraud, values)) - 0.5) for name, values in imputed.items()}
    best = sorted(names, key=lambda name: -aucs[name])
    correlated = [name for name in names if name in best[:_CORRELATED] and imputed[name].std() > 0]
    weight = np.where(is_fraud, 1, examples.weight[~examples.is_fraud].sum() / (~is_fraud).sum())
    covariance = np.atleast_2d(np.cov([*(imputed[name] for name in correlated), is_fraud], aweights=weight))
    deviations = np.sqrt(covariance.diagonal())
    return InputProfile(
        {name: aucs[name] for name in best},
        {name: _distribution(columns[name], imputed[name], is_fraud) for name in best[:_PLOTTED]},
        [*correlated, LABEL],
        (covariance / np.outer(deviations, deviations)).tolist(),
    )


def _impute_median(values: Array) -> Array:
    present = values[~np.isnan(values)]
    return np.nan_to_num(values, nan=np.median(present) if len(present) else 0)


def _distribution(values: Array, imputed: Array, is_fraud: Array) -> Distribution:
    """Bins an input. The outermost bins include all values beyond them, and a missing value is in no bin."""
    ends = [np.quantile(imputed[rows], [0.02, 0.98]) for rows in (is_fraud, ~is_fraud)]
    edges = np.linspace(np.min(ends), np.max(ends), _BINS + 1)
    frauds, genuine = (
        np.histogram(values[rows].clip(edges[0], edges[-1]), edges)[0] / rows.sum() for rows in (is_fraud, ~is_fraud)
    )
    return Distribution(((edges[:-1] + edges[1:]) / 2).tolist(), frauds.tolist(), genuine.tolist())
