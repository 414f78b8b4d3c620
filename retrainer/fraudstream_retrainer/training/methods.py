"""The two things that training asks of any model: to settle a recipe, and to follow one."""

from dataclasses import asdict, replace
from typing import Any

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines.cascade import Screening
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.fits import Fitted, Rows
from fraudstream_scorer.model.bundle import Calibration


def tune(choice: ModelChoice, train: Rows, validation: Rows, alert_share: float, search: bool) -> Fitted:
    """Fits on `train`, and calibrates on `validation`."""
    if choice.is_default:
        fit = xgb.search(train, validation) if search else xgb.fit(xgb.Hyperparameters(), train, validation)
        fitted = fit.fitted(train.names)
    else:
        from fraudstream_retrainer.training.baselines import learning

        fitted = learning.fit(choice, train, validation)
    if not choice.cascade:
        return fitted
    screening, cascade = Screening.settled(fitted, train, validation, alert_share, choice.cascade_recall_loss)
    return replace(cascade, recipe=fitted.recipe | {"cascade": asdict(screening)})


def refit(recipe: dict[str, Any], calibration: Calibration, rows: Rows) -> Fitted:
    """The same kind of model with the same settings, on other rows."""
    if "cascade" in recipe:
        dear = refit({key: value for key, value in recipe.items() if key != "cascade"}, calibration, rows)
        cascade = Screening(**recipe["cascade"]).before(dear, rows)
        return replace(cascade, recipe=dear.recipe | {"cascade": recipe["cascade"]})
    if "model" not in recipe:
        return xgb.refit(xgb.Hyperparameters(**recipe), calibration, rows)
    from fraudstream_retrainer.training.baselines import learning

    return learning.refit(recipe, calibration, rows)
