"""The two things that training asks of any model: to settle a recipe, and to follow one."""

from dataclasses import asdict, replace
from typing import Any

from fraudstream_retrainer import boosting
from fraudstream_retrainer.choices import ModelChoice
from fraudstream_retrainer.fits import Fitted, Rows
from fraudstream_retrainer.methods.cascade import Screening
from fraudstream_scorer.bundle import Calibration


def settle(choice: ModelChoice, train: Rows, validation: Rows, alert_share: float, search: bool) -> Fitted:
    """Fits on `train`, and calibrates on `validation`."""
    if choice.is_default:
        fit = boosting.search(train, validation) if search else boosting.fit(boosting.Recipe(), train, validation)
        fitted = fit.fitted(train.names)
    else:
        from fraudstream_retrainer.methods import learning

        fitted = learning.fit(choice, train, validation)
    if not choice.cascade:
        return fitted
    screening, cascade = Screening.settled(fitted, train, validation, alert_share, choice.cascade_recall_loss)
    return replace(cascade, recipe=fitted.recipe | {"cascade": asdict(screening)})


def follow(recipe: dict[str, Any], calibration: Calibration, rows: Rows) -> Fitted:
    """The same kind of model with the same settings, on other rows."""
    if "cascade" in recipe:
        dear = follow({key: value for key, value in recipe.items() if key != "cascade"}, calibration, rows)
        cascade = Screening(**recipe["cascade"]).before(dear, rows)
        return replace(cascade, recipe=dear.recipe | {"cascade": recipe["cascade"]})
    if "model" not in recipe:
        return boosting.refit(boosting.Recipe(**recipe), calibration, rows)
    from fraudstream_retrainer.methods import learning

    return learning.refit(recipe, calibration, rows)
