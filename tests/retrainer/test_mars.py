import numpy as np
import pytest

from fraudstream_retrainer.training.baselines.hinge_search import HingeSearch
from fraudstream_retrainer.training.baselines.mars import design_matrix, mars_terms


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


def knots(terms):
    hinges = {part for term in terms for part in term}
    return {part.variable: sorted({each.knot for each in hinges if each.variable == part.variable}) for part in hinges}


def predicted(terms, rows, target, unseen):
    return design_matrix(terms, unseen) @ np.linalg.lstsq(design_matrix(terms, rows), target)[0]


@pytest.mark.parametrize("seed", range(5))
def test_it_recovers_the_variables_and_knots_of_a_known_function(seed):
    terms = mars_terms(*sample(seed))
    # The forward pass is greedy and never moves a knot, so one chosen early is a little off.
    expected = {2: 0.3, 5: 0.6, 7: 0.5}
    assert knots(terms) == {variable: [pytest.approx(knot, abs=0.05)] for variable, knot in expected.items()}
    assert {frozenset(part.variable for part in term) for term in terms if len(term) > 1} == {frozenset({2, 7})}
    unseen, _ = sample(99)
    assert np.std(predicted(terms, *sample(seed), unseen) - known(unseen)) < 0.03


def test_the_backward_pass_removes_what_only_fitted_noise():
    rows, target = sample(0, count=300, noise=0.3)
    pruned, unpenalised = (mars_terms(rows, target, penalty, min_gain=0) for penalty in (6, 0))
    assert len(pruned) < 12 < len(unpenalised)


def test_the_search_offers_the_pair_that_least_squares_finds_best():
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(200, 3))
    parent = hinge(rows[:, 0])
    target = np.abs(rows[:, 1]) * parent + rng.normal(size=200)
    search = HingeSearch(rows, target, 8)
    terms = [np.ones(200), parent, rows[:, 2]]
    assert all(search.include(term) for term in terms) and not search.include(2 * parent + 1)

    def gain(variable, knot):
        pair = [parent * hinge(sign * (rows[:, variable] - knot)) for sign in (1, -1)]
        design = np.column_stack(terms + pair)
        return search.squared_error - np.sum((design @ np.linalg.lstsq(design, target)[0] - target) ** 2)

    tried = np.quantile(rows, np.arange(8) / 8, axis=0, method="inverted_cdf")
    best = max((gain(variable, knot), variable, knot) for variable in (1, 2) for knot in tried[:, variable])
    assert search.best_knot(search.parent(parent, [0])) == pytest.approx(best)


def test_flags_constants_copies_and_large_offsets_do_no_harm():
    rng = np.random.default_rng(0)
    flag, clock = rng.random(2_000) < 0.02, 1.7e12 + 1e3 * rng.random(2_000)
    rows = np.column_stack([np.ones(2_000), flag, flag, clock])
    target = 5 * flag + hinge(clock - 1.7e12 - 400) / 100
    terms = mars_terms(rows, target)
    assert sorted(knots(terms)) == [1, 3]
    assert np.var(predicted(terms, rows, target, rows) - target) < 0.001 * np.var(target)
    assert mars_terms(rows, np.full(2_000, 0.1)) == [()]
