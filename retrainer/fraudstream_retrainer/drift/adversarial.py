"""Adversarial validation: a classifier tries to tell the latest week from the live model's reference week."""

import numpy as np

from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_retrainer.drift.psi import not_computed
from fraudstream_retrainer.store.history import History, card_hashes
from fraudstream_retrainer.training.dataset import sample_traffic
from fraudstream_schemas.time import WEEK_MS
from fraudstream_scorer.model.model import Model

_ROWS, _ROUNDS = 8_000, 20
_PARAMETERS = {"objective": "binary:logistic", "max_depth": 3, "max_bin": 32, "nthread": 1}
# Below this the weeks are as good as alike, and the classifier's choices mean nothing.
_DIFFERENT_AUC = 0.6
_NAMED, _MIN_GAIN_SHARE = 5, 0.05


def adversarial_validation(history: History, model: Model, now_ms: int) -> tuple[float | None, list[str]]:
    """Returns the classifier's ROC AUC, or None with too little data, and the inputs with the most gain."""
    import xgboost
    from sklearn.metrics import roc_auc_score

    manifest, trained_ms = model.bundle.manifest, model.trained_at_ms
    old, new = (sample_traffic(history, end - WEEK_MS, end, _ROWS) for end in (trained_ms, now_ms))
    if not (old and new) or now_ms - trained_ms < WEEK_MS or min(len(old), len(new)) < _ROWS / 20:
        return None, []
    compared = manifest.reference.keys() - not_computed(model, old) - not_computed(model, new)
    if not (monitored := [row for row, name in enumerate(model.inputs.names) if name in compared]):
        return None, []
    matrix = np.hstack([model.matrix(old), model.matrix(new)])[monitored].T
    is_new, cards = np.arange(len(matrix)) >= len(old), np.hstack([card_hashes(old), card_hashes(new)])
    merchants = np.hstack([fingerprints(old["merchant_id"]), fingerprints(new["merchant_id"])])
    # Train and test share no card or merchant, since the history of one would tell the weeks apart without any drift.
    halves = cards % 2 + np.where(merchants == ABSENT, cards, merchants) % 2
    train, test = halves == 0, halves == 2
    if min(len(set(is_new[part])) for part in (test, train)) < 2:
        return None, []
    # XGBoost refuses a name like `a[0]`, so it is given each input's index.
    data = xgboost.DMatrix(matrix[train], is_new[train], feature_names=list(map(str, monitored)), nthread=1)
    booster = xgboost.train(_PARAMETERS, data, _ROUNDS)
    auc = round(float(roc_auc_score(is_new[test], booster.inplace_predict(matrix[test]))), 3)
    by_index = booster.get_score(importance_type="total_gain")
    gains = {model.inputs.names[int(index)]: float(np.sum(gain)) for index, gain in by_index.items()}
    leading = sorted(gains, key=lambda name: -gains[name])[:_NAMED] if auc >= _DIFFERENT_AUC else []
    return auc, [name for name in leading if gains[name] >= _MIN_GAIN_SHARE * sum(gains.values())]
