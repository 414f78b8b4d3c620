import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

from fraudstream_scorer.inference.knn import NO_CASE, CaseBase


def on_a_line(positions, outcomes):
    return CaseBase(np.array(positions)[:, None], [outcome == "F" for outcome in outcomes])


def test_the_nearest_cases_equal_scikit_learns_at_any_batch_size():
    rng = np.random.default_rng(0)
    points, queries = rng.normal(size=(2_500, 7)), rng.normal(size=(60, 7))
    base = CaseBase(points, rng.random(len(points)) < 0.1)
    found, together = base.nearest(queries, 5)
    distances, cases = NearestNeighbors(n_neighbors=5).fit(points).kneighbors(queries)
    assert (found == cases).all()
    assert together == pytest.approx(distances, rel=1e-5)
    alone = np.vstack([base.nearest(query[None], 5)[1] for query in queries])
    assert (alone == together).all()


def test_of_cases_equally_near_the_later_comes_first():
    assert on_a_line([1] * 3_000, "G" * 3_000).nearest([[0]], 2)[0].tolist() == [[2_999, 2_998]]


@pytest.mark.parametrize(("outcomes", "fraud"), [("FFFG", True), ("FFGG", False), ("FGGG", False)])
def test_fraud_needs_a_majority_and_a_tie_is_genuine(outcomes, fraud):
    assert on_a_line([1, 2, 3, 4, 50], outcomes + "F").majority_is_fraud([[0]], 4).tolist() == [fraud]


def test_a_search_can_leave_out_the_later_cases():
    assert on_a_line([5, 3, 1], "GGG").nearest([[0]], 3, among=2)[0].tolist() == [[1, 0, NO_CASE]]


def test_missing_neighbours_have_no_vote():
    base = on_a_line([1], "F")
    assert base.nearest([[0], [np.nan]], 2)[0].tolist() == [[0, NO_CASE], [NO_CASE, NO_CASE]]
    assert [votes.tolist() for votes in base.votes([[0], [np.nan]], 2)] == [[1, 0], [0, 0]]
    assert on_a_line([], "").majority_is_fraud([[0]], 3).tolist() == [False]


def test_cases_and_queries_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="missing"):
        on_a_line([np.nan], "F")
    with pytest.raises(ValueError, match="needs 1 values"):
        on_a_line([1], "F").nearest([[1, 2]], 1)
