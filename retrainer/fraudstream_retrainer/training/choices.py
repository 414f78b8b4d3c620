"""The settings that choose a model and how it is trained. This module imports no training library."""

from typing import Literal, get_args

from pydantic import Field

from fraudstream_schemas.config import SettingsGroup

ModelName = Literal[
    "xgboost", "logistic", "svm", "forest", "boosting", "mlp", "stack", "lda", "cart", "knn", "pca-svm", "mars-ann-cbr"
]
Imbalance = Literal["none", "oversample", "smote", "adasyn", "weight", "smote-tomek"]
MODELS: tuple[ModelName, ...] = get_args(ModelName)
IMBALANCES: tuple[Imbalance, ...] = get_args(Imbalance)
# The models that learn online by adding labelled cases.
CASE_BASED: tuple[ModelName, ...] = ("knn", "mars-ann-cbr")


class ModelChoice(SettingsGroup):
    model: ModelName = "xgboost"
    # Unset, the default XGBoost searches for a weight of frauds, and every other model has "none".
    imbalance: Imbalance | None = None
    rfecv: bool = False
    grids: bool = False
    cascade: bool = False
    cascade_recall_loss: float = Field(default=0.005, ge=0, lt=1)

    @property
    def is_default(self) -> bool:
        """Whether this is the production XGBoost of `xgb.py`, rather than a baseline pipeline."""
        return self.model == "xgboost" and not (self.imbalance or self.rfecv or self.grids)
