"""The one contract that every model keeps."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from fraudstream_retrainer.training.baselines.catalogue import METHODS
from fraudstream_retrainer.training.choices import IMBALANCES, MODELS, ModelChoice
from fraudstream_retrainer.training.methods import refit, tune
from fraudstream_scorer.inference.serialization import deserialize
from tests.support.methods import drawn

EXACT = {"xgboost", "boosting", "logistic", "lda"}
CHOICES = [
    *(ModelChoice(model=model) for model in MODELS),
    *(ModelChoice(model="xgboost", imbalance=imbalance) for imbalance in IMBALANCES),
    *(ModelChoice(model=model, imbalance="weight") for model in MODELS if model not in ("xgboost", "stack")),
    ModelChoice(model="mars-ann-cbr", imbalance="smote", cascade=True),
]
# Names that XGBoost refuses, or that JSON must escape.
NAMES = ["a[0]", "x<y", 'say "a",\tb\\', "größe 😀", "line\nbreak\0", '"feature_names":[]']
TRAIN, VALIDATION, TEST = replace(drawn(1_500, 0), names=NAMES), drawn(1_000, 1), drawn(3_000, 2)


def title(choice):
    return "-".join(map(str, choice.model_dump(exclude_unset=True).values()))


@pytest.fixture(params=CHOICES, ids=title)
def choice(request):
    return request.param


@cache
def fitted(choice):
    return tune(choice, TRAIN, VALIDATION, 0.03, search=False)


@cache
def served(choice):
    predictor, names = deserialize(fitted(choice).serialized)
    assert names == TRAIN.names
    return predictor


def test_it_learns_and_its_scores_are_calibrated(choice):
    scores = fitted(choice).scores(TEST.matrix)
    assert average_precision_score(TEST.is_fraud, scores) > 0.5
    assert scores.mean() == pytest.approx(TEST.is_fraud.mean(), rel=0.3)


def test_the_stored_arrays_give_the_training_librarys_margins(choice):
    for matrix in (TRAIN.matrix, TEST.matrix):
        np.testing.assert_allclose(served(choice).margins(matrix), fitted(choice).library_margins(matrix), atol=2e-4)


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_the_batch_size_changes_no_margin_and_no_reason(choice, rows):
    matrix, predictor = TEST.matrix[:, :110].copy(), served(choice)
    batches = [batch.copy() for batch in np.split(matrix, range(rows, 110, rows), axis=1)]
    for method in (predictor.margins, predictor.contributions):
        np.testing.assert_array_equal(np.hstack([method(batch) for batch in batches]), method(matrix))
    np.testing.assert_array_equal(matrix, TEST.matrix[:, :110])


def test_missing_and_absurd_values_get_finite_margins_and_reasons(choice):
    matrix = np.tile(np.array([np.nan, 1e38, -1e38, 0], np.float32), (len(TEST.names), 1))
    assert np.isfinite(served(choice).margins(matrix)).all()
    assert np.isfinite(served(choice).contributions(matrix)).all()


def test_an_empty_batch_gets_no_margins(choice):
    assert served(choice).margins(TEST.matrix[:, :0].copy()).shape == (0,)


def test_reasons_add_up_and_name_the_inputs_that_matter(choice):
    predictor, frauds = served(choice), TEST[TEST.is_fraud].matrix
    contributions = predictor.contributions(frauds)
    assert predictor.exact == (choice.model in EXACT)
    assert TEST.names[contributions.mean(axis=1).argmax()] in ("up", "down")
    if not choice.cascade:
        assert np.ptp(predictor.margins(frauds) - contributions.sum(axis=0)) < 2e-3


def test_its_parameters_give_the_same_model_again(choice):
    first = fitted(choice)
    again = refit(first.params, first.calibration, TRAIN)
    assert (again.params, deserialize(again.serialized)[1]) == (first.params, NAMES)
    assert again.params.get("model", "xgboost") == choice.model
    # The default XGBoost's parameters have more rounds than its first fit had.
    if not choice.is_default:
        assert again.serialized == first.serialized


@pytest.mark.parametrize(
    "choice",
    [
        *(ModelChoice(model=model, imbalance="smote") for model in MODELS),
        *(ModelChoice(model="knn", imbalance=imbalance) for imbalance in IMBALANCES),
        ModelChoice(),
        ModelChoice(model="logistic", imbalance="adasyn", rfecv=True, grids=True, cascade=True),
    ],
    ids=title,
)
def test_with_shuffled_labels_it_scores_at_chance(choice, monkeypatch):
    """On the validation rows as well, which resampling or selection before the split would flatter."""
    monkeypatch.setitem(METHODS, "logistic", replace(METHODS["logistic"], grid={"c": (0.1, 10), "penalty": ("l2",)}))
    rows = drawn(5_000, 3, noise=26 if choice.rfecv else 3, shuffled=True)
    position = np.arange(len(rows))
    validation, test = rows[(position >= 600) & (position < 2_800)], rows[position >= 2_800]
    model = tune(choice, rows[position < 600], validation, 0.03, search=False)
    for unseen in (validation, test):
        scores = model.scores(unseen.matrix)
        assert roc_auc_score(unseen.is_fraud, scores) == pytest.approx(0.5, abs=0.1)
        assert average_precision_score(unseen.is_fraud, scores) < 2 * unseen.is_fraud.mean()
