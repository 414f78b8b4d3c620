"""The tree kernels against XGBoost itself."""

import json
from functools import cache

import numpy as np
import pytest
import xgboost

from fraudstream_scorer.explain.shap import TreeExplainer
from fraudstream_scorer.inference.trees import Trees, TreeScorer

INPUTS = 6


@cache
def grown(depth, max_bin=64, rounds=25):
    rng = np.random.default_rng(depth)
    rows = rng.normal(size=(3_000, INPUTS)).astype(np.float32)
    rows[:, 1] = rows[:, 1].round()
    labels = np.sin(3 * rows[:, 0]) + rows[:, 1] * rows[:, 2] + rng.normal(size=len(rows)) > 1
    rows[rng.random(rows.shape) < 0.15] = np.nan
    data = xgboost.DMatrix(rows, labels, feature_names=[f"x{number}" for number in range(INPUTS)])
    parameters = {"objective": "binary:logistic", "max_depth": depth, "max_bin": max_bin, "nthread": 1}
    booster = xgboost.train(parameters, data, rounds)
    return booster, data, Trees.parse(json.loads(booster.save_raw("json"))["learner"]), np.ascontiguousarray(rows.T)


@pytest.mark.parametrize("shape", [(1, 64, 25), (5, 64, 25), (7, 2_000, 300)], ids=["stumps", "usual", "many cuts"])
@pytest.mark.parametrize("batch_rows", [1, 47, 48, 1_025, 3_000])
def test_margins_equal_xgboosts_at_any_batch_size(shape, batch_rows):
    booster, data, trees, matrix = grown(*shape)
    scorer = TreeScorer(trees, INPUTS)
    batches = np.split(matrix, range(batch_rows, matrix.shape[1], batch_rows), axis=1)
    margins = np.concatenate([scorer.margins(np.ascontiguousarray(batch)) for batch in batches])

    np.testing.assert_allclose(margins, booster.predict(data, output_margin=True), atol=1e-5)
    np.testing.assert_array_equal(margins, scorer.margins(matrix))


@pytest.mark.parametrize("depth", [1, 3, 7])
@pytest.mark.parametrize("rows", [1, 700])
def test_contributions_match_xgboosts_and_add_up_to_the_margin(depth, rows):
    booster, data, trees, matrix = grown(depth)
    explainer, matrix = TreeExplainer(trees), np.ascontiguousarray(matrix[:, :rows])
    contributions, expected = explainer.contributions(matrix), booster.predict(data, pred_contribs=True)[:rows]

    np.testing.assert_allclose(contributions.T, expected[:, :-1], atol=1e-4)
    total = contributions.sum(axis=0) + expected[:, -1]
    np.testing.assert_allclose(total, TreeScorer(trees, INPUTS).margins(matrix), atol=1e-4)
