"""The options that choose a model. One that is not given leaves the settings as they are."""

from typing import Annotated, Any

import typer

MODEL_HELP = "xgboost, logistic, svm, forest, boosting, mlp, stack, lda, cart, knn, pca-svm or mars-ann-cbr."
IMBALANCE_HELP = "none, oversample, smote, adasyn, weight or smote-tomek."

ModelName = Annotated[str | None, typer.Option(metavar="NAME", help=MODEL_HELP)]
Imbalance = Annotated[str | None, typer.Option(metavar="WAY", help=IMBALANCE_HELP)]
Rfecv = Annotated[bool | None, typer.Option(help="Drop weak inputs by recursive elimination, down to 25.")]
Grids = Annotated[bool | None, typer.Option(help="Search the full grids, by 5-fold cross-validation. Slow.")]
Cascade = Annotated[bool | None, typer.Option(help="Let a cheap model clear most transactions first.")]


def training_flags(**flags: Any) -> dict[str, Any]:
    """Returns the options that were given."""
    return {name: value for name, value in flags.items() if value is not None}
