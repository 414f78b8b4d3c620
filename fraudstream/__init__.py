"""A streaming card-fraud detector on Kafka, Redis and XGBoost."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fraudstream_schemas.errors import FraudstreamError

if TYPE_CHECKING:
    from fraudstream.api import Backtest, Model, backtest, load, score, train

__all__ = ["Backtest", "FraudstreamError", "Model", "backtest", "load", "score", "train"]


def __getattr__(name: str) -> Any:
    """The API is imported on first use, since the command line starts through this package too."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("fraudstream.api"), name)


def __dir__() -> list[str]:
    return __all__
