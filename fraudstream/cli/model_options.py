"""The options that choose a model. One that is not given leaves the settings as they are."""

from typing import Annotated, Any

import typer

from fraudstream_schemas.errors import BadSetting

MODEL_HELP = "xgboost, logistic, svm, forest, boosting, mlp, stack, lda, cart, knn, pca-svm or mars-ann-cbr."
IMBALANCE_HELP = "none, oversample, smote, adasyn, weight or smote-tomek."

ModelName = Annotated[str | None, typer.Option(metavar="NAME", help=MODEL_HELP)]
Imbalance = Annotated[str | None, typer.Option(metavar="WAY", help=IMBALANCE_HELP)]
Rfecv = Annotated[bool | None, typer.Option(help="Drop weak inputs by recursive elimination, down to 25.")]
Grids = Annotated[bool | None, typer.Option(help="Search the full grids, by 5-fold cross-validation. Slow.")]
Cascade = Annotated[bool | None, typer.Option(help="Let a cheap model clear most transactions first.")]

Entities = Annotated[
    list[str] | None,
    typer.Option("--entity", metavar="NAME=COLUMN", help="An entity to use, such as account=bin+postcode."),
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="An entity, a column or a feature that no model may take.")
]
Discover = Annotated[bool | None, typer.Option(help="Look for keys and categories, and try their features.")]


def entity_flags(declarations: list[str] | None) -> dict[str, list[str]] | None:
    """Returns the `[entities]` that these options declare. A name alone is an entity of the column of that name."""
    entities: dict[str, list[str]] = {}
    for declaration in declarations or ():
        name, equals, columns = (part.strip() for part in declaration.partition("="))
        if name in entities:
            raise BadSetting(f"--entity declares {name} twice. Join several columns with +, as in account=bin+postcode")
        entities[name] = [column.strip() for column in (columns if equals else name).split("+")]
    return entities or None


def training_flags(**flags: Any) -> dict[str, Any]:
    """Returns the options that were given."""
    return {name: value for name, value in flags.items() if value is not None}
