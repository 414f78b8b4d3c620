import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from fraudstream_retrainer.training.baselines.hinge_search import HingeSearch
from fraudstream_retrainer.training.baselines.mars import Mars


def hinge(values):
    return np.maximum(0, values)


def known(rows):
    return (
        1
        + 3 * hinge(rows[:, 2] - 0.3)
        - 2 * hinge(0.6 - rows[:, 5])
        + 8 * hinge(rows[:, 2] - 0.3) * hinge(rows[:, 7] - 0.5)
    )


def sample(seed, count=4_000, noise=0.1):
    rng = np.random.default_rng(seed)
    rows = rng.random((count, 10))
    return rows, known(rows) + rng.normal(0, noise, count)


@pytest.mark.parametrize("seed", range(5))
def test_it_recovers_the_variables_and_knots_of_a_known_function(seed):
    mars = Mars().fit(*sample(seed))
    assert mars.variables_ == [2, 5, 7]
    # The forward pass is greedy and never moves a knot, so one placed early is a little off.
    assert mars.knots_ == {
        variable: [pytest.approx(knot, abs=0.05)] for variable, knot in {2: 0.3, 5: 0.6, 7: 0.5}.items()
    }
    assert {frozenset(part.variable for part in term) for term in mars.terms_ if len(term) > 1} == {frozenset({2, 7})}
    unseen, _ = sample(99)
    assert np.std(mars.predict(unseen) - known(unseen)) < 0.03


def test_the_backward_pass_removes_what_only_fitted_noise():
    rows, target = sample(0, count=300, noise=0.3)
    pruned, unpenalised = (Mars(min_gain=0, penalty=penalty).fit(rows, target) for penalty in (6, 0))
    assert len(pruned.terms_) < 12 < len(unpenalised.terms_)


def test_the_search_offers_the_pair_that_least_squares_finds_best():
    rng = np.random.default_rng(1)
    rows, weights = rng.normal(size=(200, 3)), rng.random(200)
    root, parent = np.sqrt(weights), hinge(rows[:, 0])
    target = (np.abs(rows[:, 1]) * parent + rng.normal(size=200)) * root
    search = HingeSearch(rows, target, weights, 8)
    terms = [np.ones(200), parent, rows[:, 2]]
    assert all(search.include(term) for term in terms) and not search.include(2 * parent + 1)

    def gain(variable, knot):
        pair = [parent * hinge(sign * (rows[:, variable] - knot)) for sign in (1, -1)]
        design = np.column_stack(terms + pair) * root[:, None]
        return search.squared_error - np.sum((design @ np.linalg.lstsq(design, target)[0] - target) ** 2)

    knots = np.quantile(rows, np.arange(8) / 8, axis=0, weights=weights, method="inverted_cdf")
    best = max((gain(variable, knot), variable, knot) for variable in (1, 2) for knot in knots[:, variable])
    assert search.best_knot(search.parent(parent, [0])) == pytest.approx(best)


def test_weights_decide_which_rows_it_follows():
    rows, _ = sample(0)
    first_half = np.arange(len(rows)) < len(rows) / 2
    target = np.where(first_half, hinge(rows[:, 0] - 0.5), hinge(rows[:, 1] - 0.5))
    assert Mars().fit(rows, target, np.where(first_half, 1, 1e-5)).variables_ == [0]
    assert Mars().fit(rows, target, ~first_half).variables_ == [1]


def test_flags_constants_copies_and_large_offsets_do_no_harm():
    rng = np.random.default_rng(0)
    flag, clock = rng.random(2_000) < 0.02, 1.7e12 + 1e3 * rng.random(2_000)
    rows = np.column_stack([np.ones(2_000), flag, flag, clock])
    target = 5 * flag + hinge(clock - 1.7e12 - 400) / 100
    mars = Mars().fit(rows, target)
    assert mars.variables_ == [1, 3] and mars.score(rows, target) > 0.999
    assert Mars().fit(rows, np.full(2_000, 0.1)).terms_ == [()]


def test_in_a_pipeline_it_passes_on_the_variables_that_it_chose():
    rows, target = sample(0)
    pipeline = make_pipeline(Mars(min_gain=0.01), LogisticRegression()).fit(rows, target > 2)
    assert pipeline[0].transform(rows).shape[1] == pipeline[1].n_features_in_ == 3
