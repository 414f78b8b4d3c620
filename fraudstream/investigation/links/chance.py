"""How surprising a coincidence is. A surprise of s means that chance gives as much about once in e^s tries."""

import math
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, sparray, triu

from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

# The surprise of evidence that needs no statistics. It passes every bar, however many cards there are.
DECISIVE = 100.0
_DOUBT = 0.3


class Links(NamedTuple):
    """Pairs of cards, the lower number first, with how many things of one kind tie them."""

    first: Array
    second: Array
    things: Array
    surprise: Array

    @classmethod
    def decisive(cls, counts: sparray) -> "Links":
        """From a symmetric table of cards by cards."""
        pairs = triu(counts, 1, "coo")
        return cls(pairs.row, pairs.col, pairs.data, np.full(pairs.nnz, DECISIVE))


class Habit(NamedTuple):
    """A sparse table of cards by keys, such as days or merchants, with a weight for each key."""

    starts: Array
    keys: Array
    values: Array
    weights: Array

    @classmethod
    def of(cls, table: csr_array, weights: Array) -> "Habit":
        table = table.sorted_indices()
        starts, keys = table.indptr.astype(np.int64), table.indices.astype(np.int64)
        return cls(starts, keys, table.data.astype(np.float64), weights.astype(np.float64))


@kernel
def keys_of(habit: Habit, card: int) -> Array:
    return habit.keys[habit.starts[card] : habit.starts[card + 1]]


@kernel
def overlap(habit: Habit, first: int, second: int) -> float:
    """The weighted inner product of two cards' rows."""
    total, here, there = 0.0, habit.starts[first], habit.starts[second]
    while here < habit.starts[first + 1] and there < habit.starts[second + 1]:
        mine, theirs = habit.keys[here], habit.keys[there]
        if mine == theirs:
            total += habit.values[here] * habit.values[there] * habit.weights[mine]
        here += mine <= theirs
        there += theirs <= mine
    return total


@kernel
def surprise_of(count: int, expected: float, doubt: float) -> float:
    """Of `count` or more events, when `expected` may itself be off by the share `doubt`: a negative binomial's tail.

    Without the doubt, a slight bias would look certain over enough events.
    """
    if count <= expected:
        return 0.0
    shape = 1 / doubt**2
    odds = expected / (shape + expected)
    ways = math.lgamma(count + shape) - math.lgamma(shape) - math.lgamma(count + 1)
    first_term = ways + count * math.log(odds) + shape * math.log1p(-odds)
    # A geometric series bounds the later terms, so the surprise is never overstated.
    return max(0.0, math.log1p(-odds * (count + shape) / (count + 1)) - first_term)


@kernel
def best_run(exposures: Array, rate: float, least: int) -> tuple[int, float]:
    """How many of a pair's closest coincidences are together the most surprising, and their surprise.

    By chance, `rate * exposures[k]` coincidences would be as close as the k-th. Choosing the count costs its logarithm.
    """
    best_count, best = 0, 0.0
    for count in range(least, len(exposures) + 1):
        surprise = surprise_of(count, rate * exposures[count - 1], _DOUBT) - math.log(count)
        if surprise > best:
            best_count, best = count, surprise
    return best_count, best
