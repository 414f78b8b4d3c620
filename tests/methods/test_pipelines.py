"""The steps around an estimator, and the models that are made of others."""

from dataclasses import replace

import numpy as np
import pytest
from imblearn.combine import SMOTETomek

from fraudstream.evaluation.inspection import training_notes
from fraudstream_retrainer.training.baselines import cascade, preparation
from fraudstream_retrainer.training.baselines.catalogue import METHODS
from fraudstream_retrainer.training.baselines.pipelines import Pipeline
from fraudstream_retrainer.training.baselines.preparation import fit_preprocessor, rebalance, select_by_rfecv
from fraudstream_retrainer.training.choices import ModelChoice
from fraudstream_retrainer.training.dataset import CannotTrain
from fraudstream_retrainer.training.methods import refit, tune
from fraudstream_retrainer.training.xgb import Hyperparameters
from fraudstream_scorer.inference.dense import Linear
from fraudstream_scorer.inference.knn import KnnClassifier, KnnOverride
from fraudstream_scorer.inference.predictor import Predictor
from fraudstream_scorer.inference.serialization import deserialize
from tests.support.methods import drawn

ROWS = drawn(3_000, 0)
# Read before `conftest.py` shrinks them.
DEFAULTS = {name: method.settings for name, method in METHODS.items()}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def floats(*values):
    return np.array(values, np.float32)


def test_gaps_are_filled_and_flagged_and_every_column_is_scaled():
    columns = fit_preprocessor(ROWS)
    prepared, gaps = columns.transform(ROWS.matrix), np.isnan(ROWS.matrix[2])
    assert [ROWS.names[source] for source in columns.sources[columns.is_flag]] == ["gappy"]
    np.testing.assert_array_equal(prepared[-1] > 0, gaps)
    np.testing.assert_allclose(prepared[2, gaps], np.median(prepared[2, ~gaps]), atol=1e-6)
    np.testing.assert_allclose([prepared.mean(axis=1), prepared.std(axis=1) - 1], 0, atol=1e-4)


@pytest.mark.parametrize("imbalance", ["oversample", "smote", "adasyn", "smote-tomek"])
def test_resampling_makes_a_fraud_for_every_ten_genuine_rows(imbalance):
    data = rebalance(fit_preprocessor(ROWS), ROWS, imbalance)
    assert data.y.sum() / (~data.y).sum() == pytest.approx(0.1, rel=0.15)
    assert (len(np.unique(data.x[data.y], axis=0)) > ROWS.is_fraud.sum()) == (imbalance != "oversample")
    assert ((~data.y).sum() < (~ROWS.is_fraud).sum()) == (imbalance == "smote-tomek")
    assert len(data.original.y) == len(ROWS)


def test_tomek_links_are_those_of_imbalanced_learn():
    columns = fit_preprocessor(ROWS)
    ours = rebalance(columns, ROWS, "smote-tomek")
    theirs = SMOTETomek(sampling_strategy=0.1, random_state=0).fit_resample(ours.original.x, ours.original.y)
    np.testing.assert_array_equal(ours.x, theirs[0])


def test_where_fraud_is_common_none_is_added_and_the_user_is_told():
    rows = replace(ROWS, is_fraud=ROWS.matrix[1] < -1)
    model = tune(ModelChoice(model="lda", imbalance="smote"), rows, rows, 0.03, False)
    assert training_notes(model.params) == ["it had enough frauds already, so none were added"]


def test_the_class_weight_gives_both_outcomes_the_same_total():
    data = rebalance(fit_preprocessor(ROWS), ROWS, "weight")
    assert data.weight[data.y].sum() == pytest.approx(data.weight[~data.y].sum())


def test_a_fraud_is_repeated_as_its_weight_says():
    weight = ROWS.weight.copy()
    weight[np.flatnonzero(ROWS.is_fraud)[0]] = 10
    assert rebalance(fit_preprocessor(ROWS), replace(ROWS, weight=weight), "none").y.sum() == ROWS.is_fraud.sum() + 9


def test_elimination_drops_noise_but_keeps_25_columns():
    rows = drawn(1_000, 0, noise=30)
    kept = select_by_rfecv(fit_preprocessor(rows), rows)
    assert 25 <= len(kept) < 34
    assert {0, 1} <= set(kept.sources)


@pytest.mark.parametrize(("model", "fits"), [("lda", 3 * 5), ("stack", 4 * 3)])
def test_no_step_sees_the_rows_that_its_fold_is_judged_on(monkeypatch, model, fits):
    rows, seen = drawn(500, 0), []
    for name in ("fit_preprocessor", "select_by_rfecv", "rebalance"):
        step = getattr(preparation, name)

        def watched(*arguments, name=name, step=step):
            seen.append((name, len(arguments[name != "fit_preprocessor"])))
            return step(*arguments)

        monkeypatch.setattr(preparation, name, watched)
    pipeline = Pipeline.with_defaults(model, "smote", rfecv=True)
    pipeline.fit(rows) if model == "stack" else pipeline.tuned(rows)

    in_folds = [name for name, count in seen if count <= 0.81 * len(rows)]
    assert [in_folds.count(name) for name in ("fit_preprocessor", "select_by_rfecv", "rebalance")] == [fits] * 3


def test_the_grid_finds_the_depth_that_the_fraud_needs(monkeypatch):
    monkeypatch.setitem(METHODS, "cart", replace(METHODS["cart"], grid={"depth": (1, 4, 2), "leaf": (5,)}))
    rows = replace(ROWS, is_fraud=(ROWS.matrix[3:] > 0.3).all(axis=0))
    assert Pipeline.with_defaults("cart").tuned(rows).settings == {"cart": {"depth": 4, "leaf": 5}}


@pytest.mark.parametrize("name", METHODS)
def test_the_defaults_and_both_ends_of_every_grid_can_be_fitted(name):
    rows = drawn(200, 0)
    ends = ({key: values[end] for key, values in METHODS[name].grid.items()} for end in (0, -1))
    for settings in (DEFAULTS[name], *ends):
        estimator = Pipeline(name, "none", False, {name: settings}).fit(rows)
        np.testing.assert_allclose(
            estimator.predictor.margins(rows.matrix), estimator.library_margins(rows.matrix), atol=1e-3
        )


def test_a_slow_model_takes_a_sample_and_its_recipe_says_so(monkeypatch):
    monkeypatch.setitem(METHODS, "knn", replace(METHODS["knn"], max_genuine_rows=500))
    first = tune(ModelChoice(model="knn"), ROWS, drawn(500, 1), 0.03, False)
    final = refit(first.params, first.calibration, ROWS)
    assert final.params["sampled"] == {"knn": [500, ROWS.is_fraud.sum()]}
    assert np.bincount(deserialize(final.serialized)[0].inner.is_fraud).tolist() == [500, ROWS.is_fraud.sum()]


def test_a_librarys_refusal_names_the_model(monkeypatch):
    monkeypatch.setitem(METHODS, "svm", replace(METHODS["svm"], settings={"c": -1, "gamma": 1}))
    with pytest.raises(CannotTrain, match="The model svm cannot be fitted"):
        tune(ModelChoice(model="svm"), ROWS, ROWS, 0.03, False)


def test_mars_gives_the_network_the_inputs_that_matter_and_the_cases_are_real():
    rows = drawn(3_000, 0, noise=20)
    picked = Pipeline.with_defaults("mars-ann-cbr", "smote").fit(rows).predictor.inner
    assert {0, 1} <= set(picked.preprocessor.sources)
    assert len(picked.preprocessor) < 15
    assert len(picked.inner.knn.cases) == len(rows)


def test_close_cases_overrule_a_pass_but_not_a_flag_and_a_tie_is_genuine():
    points = floats([-9], [-9.1], [-5], [-5.1], [-1], [-1.1], [3], [3.1])
    cases = KnnClassifier(points, np.array([1, 1, 1, 0, 0, 0, 0, 0], bool), 2)
    predictor, queries = KnnOverride(Linear(floats(1), 0.0), cases), floats([-9, -5, -1, 3])
    assert predictor.margins(queries).tolist() == [0, -5, -1, 3]
    assert predictor.contributions(queries).tolist() == [[0, -5, -1, 3]]
    assert predictor.with_cases(floats([-1, -1]), np.array([True, True])).margins(queries).tolist() == [0, -5, 0, 3]


def test_approximate_reasons_are_shapley_values_where_inputs_act_in_pairs():
    class Pairs(Predictor):
        def validate(self, inputs):
            pass

        def margins(self, matrix):
            return matrix[0] * matrix[2] + 3 * matrix[1]

    assert Pairs().contributions(floats([2], [1], [5], [7])).ravel().tolist() == [5, 3, 5, 0]


def test_the_cascade_shows_the_second_stage_few_rows_and_keeps_its_alerts():
    validation, test = drawn(3_000, 1), drawn(20_000, 2)
    alone, cascaded = (
        tune(ModelChoice(model="svm", cascade=each), ROWS, validation, 0.04, False) for each in (False, True)
    )
    predictor, _ = deserialize(cascaded.serialized)
    passed, margins = predictor.first_stage.margins(test.matrix) >= predictor.threshold, predictor.margins(test.matrix)
    assert passed.mean() == pytest.approx(cascaded.params["cascade"]["passed_share"], abs=0.03)
    assert passed.mean() < 0.5
    assert margins[~passed].max() < margins[passed].min()
    scores = (model.scores(test.matrix) for model in (alone, cascaded))
    before, after = ((each[test.is_fraud] > np.quantile(each, 0.96)).mean() for each in scores)
    assert after >= before - 0.01


def test_more_rows_are_passed_on_where_the_cheap_model_would_clear_frauds(monkeypatch):
    monkeypatch.setattr(cascade, "_FIRST_STAGE", Hyperparameters(depth=1, rounds=1))
    rows = replace(ROWS, is_fraud=ROWS.matrix[3:].sum(axis=0) > 3.5)
    model = tune(ModelChoice(model="logistic", cascade=True), rows, rows, 0.02, False)
    assert model.params["cascade"]["passed_share"] > 0.1
    assert model.params["cascade"]["recall_loss"] <= 0.005
