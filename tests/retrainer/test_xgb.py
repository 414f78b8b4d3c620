from dataclasses import replace

import numpy as np

from fraudstream_retrainer.training import xgb
from fraudstream_schemas.time import DAY_MS
from tests.support.methods import drawn


def test_the_search_discounts_old_rows_whose_labels_no_longer_hold():
    rows, days = drawn(3_000, 0), np.arange(3_000) // 30
    train = replace(rows, times=days * DAY_MS, is_fraud=np.where(days < 70, np.roll(rows.is_fraud, 1), rows.is_fraud))
    searched, default = (xgb.tune(train, drawn(3_000, 1), search).params for search in (True, False))
    assert searched["half_life_days"] or searched["span_days"]
    assert not (default["half_life_days"] or default["span_days"])
