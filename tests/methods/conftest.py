from dataclasses import replace

import pytest

from fraudstream_retrainer.training import xgb
from fraudstream_retrainer.training.baselines import cascade
from fraudstream_retrainer.training.baselines.catalogue import METHODS

SMALL_SETTINGS = {
    "xgboost": {"trees": 30},
    "forest": {"trees": 15},
    "boosting": {"trees": 20},
    "mlp": {"layers": (16, 8), "rate": 0.01},
}


@pytest.fixture(scope="module", autouse=True)
def _small_models():
    """Shrinks the slow estimators. `test_pipelines.py` fits each of them at its real size once."""
    with pytest.MonkeyPatch.context() as patch:
        for name, settings in SMALL_SETTINGS.items():
            patch.setitem(METHODS, name, replace(METHODS[name], settings=METHODS[name].settings | settings))
        patch.setattr(cascade, "_FIRST_STAGE", xgb.Hyperparameters(depth=4, rounds=50))
        yield
