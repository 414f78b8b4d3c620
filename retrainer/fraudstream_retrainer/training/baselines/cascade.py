"""Puts a few shallow trees before a dear model, to clear as many rows as the stated loss of recall allows."""

from dataclasses import dataclass, replace

import numpy as np

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.dataset import LabelledMatrix
from fraudstream_retrainer.training.fitted import FittedModel
from fraudstream_schemas.columns import Array
from fraudstream_scorer.inference.composites import Cascade, soft_maximum
from fraudstream_scorer.inference.ensembles import Boosted
from fraudstream_scorer.inference.serialization import deserialize, serialize
from fraudstream_scorer.model.bundle import Calibration

_SCREEN = xgb.Hyperparameters(depth=4, rounds=150)
# Rows to pass on for each that may alert. A few validation frauds cannot show a small loss, so never fewer than five.
_PASSED_PER_ALERT = (5, 10, 20, 40)


@dataclass(frozen=True)
class CascadeParams:
    """`slope` and `intercept` put the screen's margins on the dear model's scale."""

    passed_share: float
    slope: float
    intercept: float
    # On the validation rows, at the alert budget.
    recall_loss: float

    @classmethod
    def settled(
        cls, dear: FittedModel, train: LabelledMatrix, validation: LabelledMatrix, alert_share: float, max_loss: float
    ) -> tuple["CascadeParams", FittedModel]:
        """The smallest share to pass on that keeps to the loss, or all. Also the cascade that showed it."""
        screen = xgb.refit(_SCREEN, Calibration(), train)
        own = xgb.calibrate(screen.margins(validation.matrix), validation, _SCREEN)
        scale = (
            own.slope / dear.calibration.slope,
            (own.intercept - dear.calibration.intercept) / dear.calibration.slope,
        )
        alone = recall_at(dear.margins(validation.matrix), validation, alert_share)
        for share in (*(times * alert_share for times in _PASSED_PER_ALERT if times * alert_share < 1), 1.0):
            cascade = cls(share, *scale, 0.0)._joined(screen, dear, train)
            loss = alone - recall_at(cascade.margins(validation.matrix), validation, alert_share)
            if loss <= max_loss:
                break
        return cls(share, *scale, loss), cascade

    def before(self, dear: FittedModel, rows: LabelledMatrix) -> FittedModel:
        return self._joined(xgb.refit(_SCREEN, Calibration(), rows), dear, rows)

    def _joined(self, screen: FittedModel, dear: FittedModel, rows: LabelledMatrix) -> FittedModel:
        if self.passed_share == 1:
            return dear
        cheap = deserialize(screen.serialized)[0]
        assert isinstance(cheap, Boosted)
        cheap = replace(cheap, trees=cheap.trees.rescaled(self.slope, self.intercept))
        margins = cheap.margins(rows.matrix)
        gate = float(np.quantile(margins, 1 - self.passed_share, weights=rows.weight, method="inverted_cdf"))
        part = Cascade(cheap, gate, deserialize(dear.serialized)[0])

        def library_margins(matrix: Array) -> Array:
            cleared = screen.library_margins(matrix) * self.slope + self.intercept
            return np.where(cheap.margins(matrix) < gate, cleared, soft_maximum(dear.library_margins(matrix), gate))

        return replace(
            dear, serialized=serialize(part, rows.names), margins=part.margins, library_margins=library_margins
        )


def recall_at(margins: Array, rows: LabelledMatrix, alert_share: float) -> float:
    threshold = np.quantile(margins, 1 - alert_share, weights=rows.weight, method="inverted_cdf")
    return float(np.average(margins[rows.is_fraud] > threshold, weights=rows.weight[rows.is_fraud]))
