import pytest

from fraudstream_retrainer.training import xgb


@pytest.fixture(scope="module")
def without_search():
    """Trains a first model with the default hyperparameters, in one fit instead of seven."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(xgb, "_ALTERNATIVES", ())
        yield
