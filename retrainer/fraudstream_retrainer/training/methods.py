"""Tunes and refits any kind of model: the production XGBoost, a baseline, or either in a cascade."""

from typing import Any

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines import cascade
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.fitted import FittedModel
from fraudstream_scorer.model.bundle import Calibration


def tune(choice: ModelChoice, train: Dataset, validation: Dataset, alert_share: float, search: bool) -> FittedModel:
    """Chooses the model's parameters, fits it on `train`, and calibrates it on `validation`."""
    if choice.is_default:
        fitted = xgb.tune(train, validation, search)
    else:
        from fraudstream_retrainer.training.baselines import pipelines

        fitted = pipelines.tune(choice, train, validation)
    if choice.cascade:
        return cascade.tune(fitted, train, validation, alert_share, choice.cascade_recall_loss)
    return fitted


def refit(params: dict[str, Any], calibration: Calibration, rows: Dataset) -> FittedModel:
    """Fits a model with the parameters and calibration of an earlier one on other rows."""
    if "cascade" in params:
        second_stage = refit({key: value for key, value in params.items() if key != "cascade"}, calibration, rows)
        return cascade.refit(cascade.CascadeParams(**params["cascade"]), second_stage, rows)
    if "model" not in params:
        return xgb.refit(xgb.Hyperparameters(**params), calibration, rows)
    from fraudstream_retrainer.training.baselines import pipelines

    return pipelines.refit(params, calibration, rows)
