"""Case-based reasoning: past cases with their outcomes, the nearest of them to a new one, and their vote."""

from typing import NamedTuple

import numpy as np

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

NO_CASE = -1
# The distances to this many cases stay in the processor's nearest cache.
_BLOCK = 1024


class Neighbours(NamedTuple):
    """A row for each query, nearest first. If there are too few cases, the rest is `NO_CASE` at infinite distance."""

    cases: Array
    distances: Array


class CaseBase:
    """Cases in the order in which they were decided, a row of `points` each.

    Distance is Euclidean, so the caller scales the columns and fills in what is missing. The search is exact, and a
    query's answer never depends on the others in its batch. Of two cases equally near, the later comes first.
    """

    def __init__(self, points: Array, is_fraud: Array) -> None:
        if np.ndim(points) != 2 or np.shape(is_fraud) != (len(points),):
            raise ValueError("a case base needs a row of points and one outcome for each case")
        self._columns = np.array(np.transpose(points), np.float32, order="C")
        self.is_fraud = np.array(is_fraud, np.bool_)
        if not np.isfinite(self._columns).all():
            raise ValueError("a case has a missing or infinite value")

    def __len__(self) -> int:
        return len(self.is_fraud)

    @property
    def points(self) -> Array:
        return self._columns.T

    def added(self, points: Array, is_fraud: Array, limit: int | None = None) -> "CaseBase":
        """This base with newly decided cases. Past `limit` the oldest go, from whichever outcome has more."""
        points, is_fraud = np.vstack([self.points, points]), np.concatenate([self.is_fraud, is_fraud]).astype(bool)
        later_alike = np.where(is_fraud, np.cumsum(is_fraud[::-1])[::-1], np.cumsum(~is_fraud[::-1])[::-1])
        kept = np.sort(np.argsort(later_alike, kind="stable")[:limit])
        return CaseBase(points[kept], is_fraud[kept])

    def nearest(self, queries: Array, count: int, among: int | None = None) -> Neighbours:
        """With `among`, only the first so many cases are searched."""
        if np.ndim(queries) != 2 or np.shape(queries)[1] != len(self._columns):
            raise ValueError(f"a query needs {len(self._columns)} values, as the cases have")
        if count < 1:
            raise ValueError("a search needs at least one neighbour")
        searched = len(self) if among is None else min(among, len(self))
        cases, squared = _nearest(self._columns, np.array(queries, np.float32, order="C"), count, searched)
        return Neighbours(cases, np.sqrt(squared))

    def votes(self, queries: Array, count: int, radius: float = np.inf) -> tuple[Array, Array]:
        """How many of each query's `count` nearest cases, within `radius`, were fraud and how many genuine."""
        cases, distances = self.nearest(queries, count)
        close = (cases != NO_CASE) & (distances <= radius)
        frauds = np.sum(close & np.append(self.is_fraud, False)[cases], axis=1)
        return frauds, close.sum(axis=1) - frauds

    def says_fraud(self, queries: Array, count: int, radius: float = np.inf) -> Array:
        """Whether more of the close cases were fraud than genuine. A tie is genuine."""
        frauds, genuine = self.votes(queries, count, radius)
        return frauds > genuine


@kernel
def _nearest(columns: Array, queries: Array, count: int, searched: int) -> tuple[Array, Array]:
    cases = np.full((len(queries), count), NO_CASE)
    best = np.full((len(queries), count), np.inf, np.float32)
    block = np.empty(_BLOCK, np.float32)
    for end in range(searched, 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        squared = block[: end - start]
        for query in range(len(queries)):
            squared[:] = 0
            for column in range(len(columns)):
                values, wanted = columns[column, start:end], queries[query, column]
                for at in range(len(squared)):
                    difference = values[at] - wanted
                    squared[at] += difference * difference
            farthest = best[query, -1]
            for at in range(len(squared) - 1, -1, -1):
                if squared[at] < farthest:
                    place = count - 1
                    while place and best[query, place - 1] > squared[at]:
                        best[query, place], cases[query, place] = best[query, place - 1], cases[query, place - 1]
                        place -= 1
                    best[query, place], cases[query, place] = squared[at], start + at
                    farthest = best[query, -1]
    return cases, best
