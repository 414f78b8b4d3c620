"""Measures how unlikely coincidences between cards are, as a surprisal: minus the natural log of a p-value."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, sparray, triu

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

# The surprisal of evidence that needs no statistics. It passes every threshold, however many cards there are.
DECISIVE = 100.0
_RATE_UNCERTAINTY = 0.3


class Links(NamedTuple):
    """Pairs of cards, the lower number first, with the count and the surprisal of one kind of evidence for each."""

    first: Array
    second: Array
    counts: Array
    surprisal: Array

    @classmethod
    def decisive(cls, counts: sparray) -> "Links":
        """Returns decisive links for the entries of a symmetric table of cards by cards."""
        pairs = triu(counts, 1, "coo")
        return cls(pairs.row, pairs.col, pairs.data, np.full(pairs.nnz, DECISIVE))


class SparseRows(NamedTuple):
    """A CSR table in a form that Numba takes, such as cards by days or by merchants, with a weight for each key."""

    starts: Array
    keys: Array
    values: Array
    weights: Array

    @classmethod
    def of(cls, table: csr_array, weights: Array) -> "SparseRows":
        table = table.sorted_indices()
        starts, keys = table.indptr.astype(np.int64), table.indices.astype(np.int64)
        return cls(starts, keys, table.data.astype(np.float64), weights.astype(np.float64))


@kernel
def keys_of(table: SparseRows, card: int) -> Array:
    return table.keys[table.starts[card] : table.starts[card + 1]]


@kernel
def overlap(table: SparseRows, first: int, second: int) -> float:
    """Returns the weighted inner product of two rows."""
    total, left, right = 0.0, table.starts[first], table.starts[second]
    while left < table.starts[first + 1] and right < table.starts[second + 1]:
        left_key, right_key = table.keys[left], table.keys[right]
        if left_key == right_key:
            total += table.values[left] * table.values[right] * table.weights[left_key]
        left += left_key <= right_key
        right += right_key <= left_key
    return total


@kernel
def surprisal_of(count: int, expected: float, uncertainty: float) -> float:
    """Returns the surprisal of `count` or more events, from the tail of a negative binomial with mean `expected`.

    `uncertainty` is the relative error of `expected`. Without it, a slight bias would look certain over enough events.
    """
    if count <= expected:
        return 0.0
    shape = 1 / uncertainty**2
    odds = expected / (shape + expected)
    ways = math.lgamma(count + shape) - math.lgamma(shape) - math.lgamma(count + 1)
    first_term = ways + count * math.log(odds) + shape * math.log1p(-odds)
    # A geometric series bounds the later terms, so the surprisal is never overstated.
    return max(0.0, math.log1p(-odds * (count + shape) / (count + 1)) - first_term)


@kernel
def best_prefix(exposures: Array, rate: float, min_count: int) -> tuple[int, float]:
    """Returns how many of a pair's closest coincidences are together the least likely, and their surprisal.

    By chance, `rate * exposures[k]` coincidences would be as close as the k-th. Choosing the count costs its logarithm.
    """
    best_count, best = 0, 0.0
    for count in range(min_count, len(exposures) + 1):
        surprisal = surprisal_of(count, rate * exposures[count - 1], _RATE_UNCERTAINTY) - math.log(count)
        if surprisal > best:
            best_count, best = count, surprisal
    return best_count, best
