"""The two things that training asks of any model: to settle a recipe, and to follow one."""

from dataclasses import asdict, replace
from typing import Any

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines.cascade import CascadeParams
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.dataset import LabelledMatrix
from fraudstream_retrainer.training.fitted import FittedModel
from fraudstream_scorer.model.bundle import Calibration


def tune(
    choice: ModelChoice, train: LabelledMatrix, validation: LabelledMatrix, alert_share: float, search: bool
) -> FittedModel:
    """Fits on `train`, and calibrates on `validation`."""
    if choice.is_default:
        fit = xgb.search(train, validation) if search else xgb.fit(xgb.Hyperparameters(), train, validation)
        fitted = fit.fitted(train.names)
    else:
        from fraudstream_retrainer.training.baselines import learning

        fitted = learning.fit(choice, train, validation)
    if not choice.cascade:
        return fitted
    screening, cascade = CascadeParams.settled(fitted, train, validation, alert_share, choice.cascade_recall_loss)
    return replace(cascade, params=fitted.params | {"cascade": asdict(screening)})


def refit(recipe: dict[str, Any], calibration: Calibration, rows: LabelledMatrix) -> FittedModel:
    """The same kind of model with the same settings, on other rows."""
    if "cascade" in recipe:
        dear = refit({key: value for key, value in recipe.items() if key != "cascade"}, calibration, rows)
        cascade = CascadeParams(**recipe["cascade"]).before(dear, rows)
        return replace(cascade, params=dear.params | {"cascade": recipe["cascade"]})
    if "model" not in recipe:
        return xgb.refit(xgb.Hyperparameters(**recipe), calibration, rows)
    from fraudstream_retrainer.training.baselines import learning

    return learning.refit(recipe, calibration, rows)
