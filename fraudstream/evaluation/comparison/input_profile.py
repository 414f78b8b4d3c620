"""What the training rows' inputs look like: how each parts fraud from the rest, and how they move together."""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import roc_auc_score

from fraudstream_retrainer.training.baselines.preparation import sample_mask
from fraudstream_retrainer.training.dataset import Examples
from fraudstream_schemas.columns import Array
from fraudstream_scorer.model.inputs import ATTRIBUTE_PREFIX

LABEL = "is_fraud"
_GENUINE_ROWS, _BINS = 20_000, 30
_PLOTTED, _CORRELATED = 8, 40
_SUSPECT_AUC = 0.99


@dataclass(frozen=True)
class Distribution:
    """The share of each outcome's rows in each bin."""

    centres: list[float]
    frauds: list[float]
    genuine: list[float]


@dataclass(frozen=True)
class InputProfile:
    # Each input's AUC by itself, in whichever direction is better, with the best first.
    separation: dict[str, float]
    distributions: dict[str, Distribution]
    correlated: list[str]
    correlations: list[list[float]]

    def suspicions(self) -> list[str]:
        return [
            f"The column {name.removeprefix(ATTRIBUTE_PREFIX)} has an AUC of {auc:.3f} by itself, so it may give the "
            "label away. If it is not known at the time of payment, leave it out with --ignore."
            for name, auc in self.separation.items()
            if name.startswith(ATTRIBUTE_PREFIX) and auc >= _SUSPECT_AUC
        ]


def profile_inputs(names: list[str], matrix: Array, examples: Examples) -> InputProfile:
    kept = sample_mask(examples.is_fraud, _GENUINE_ROWS)
    is_fraud, columns = examples.is_fraud[kept], dict(zip(names, matrix[:, kept].astype(np.float64), strict=True))
    filled = {name: _filled(values) for name, values in columns.items()}
    aucs = {name: 0.5 + abs(float(roc_auc_score(is_fraud, values)) - 0.5) for name, values in filled.items()}
    best = sorted(names, key=lambda name: -aucs[name])
    correlated = [name for name in names if name in best[:_CORRELATED] and filled[name].std() > 0]
    weight = np.where(is_fraud, 1, examples.weight[~examples.is_fraud].sum() / (~is_fraud).sum())
    covariance = np.atleast_2d(np.cov([*(filled[name] for name in correlated), is_fraud], aweights=weight))
    deviations = np.sqrt(covariance.diagonal())
    return InputProfile(
        {name: aucs[name] for name in best},
        {name: _distribution(columns[name], filled[name], is_fraud) for name in best[:_PLOTTED]},
        [*correlated, LABEL],
        (covariance / np.outer(deviations, deviations)).tolist(),
    )


def _filled(values: Array) -> Array:
    present = values[~np.isnan(values)]
    return np.nan_to_num(values, nan=np.median(present) if len(present) else 0)


def _distribution(values: Array, filled: Array, is_fraud: Array) -> Distribution:
    """The outermost bins take in all that lies beyond them. A missing value is in no bin."""
    ends = [np.quantile(filled[kind], [0.02, 0.98]) for kind in (is_fraud, ~is_fraud)]
    edges = np.linspace(np.min(ends), np.max(ends), _BINS + 1)
    frauds, genuine = (
        np.histogram(values[kind].clip(edges[0], edges[-1]), edges)[0] / kind.sum() for kind in (is_fraud, ~is_fraud)
    )
    return Distribution(((edges[:-1] + edges[1:]) / 2).tolist(), frauds.tolist(), genuine.tolist())
