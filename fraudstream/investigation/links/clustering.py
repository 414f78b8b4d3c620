"""Clusters linked cards by how many of their neighbours they share, after SCAN (Xu and others, 2007)."""

import math

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from fraudstream.investigation.links.significance import SparseRows, overlap
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

UNGROUPED = -1
_MIN_SIMILARITY = 0.5
# The surprisal that a link, a card's only link and a whole group need, beyond the log of the number of cards.
_LINK_MARGIN, _LONE_LINK_MARGIN, _GROUP_MARGIN = 2.0, 7.0, 3.0


def link_threshold(cards: int) -> float:
    """Returns the surprisal that a link needs. Chance gives one card in seven such a link, and seldom a triangle."""
    return math.log(cards) + _LINK_MARGIN


def cluster_cards(surprisals: coo_array, min_cards: int) -> Array:
    """Returns each card's group, or `UNGROUPED`. `surprisals` has each link that passes the threshold, once."""
    cards, first, second = surprisals.shape[0], surprisals.row, surprisals.col
    linked = csr_array(surprisals.sign())
    neighbours = SparseRows.of(linked + linked.T + eye_array(cards), np.ones(cards))
    similarity = _similarity(neighbours, first.astype(np.int64), second.astype(np.int64))

    def graph(kept: Array, values: Array) -> csr_array:
        return csr_array((values[kept], (first[kept], second[kept])), surprisals.shape)

    kept = similarity >= _MIN_SIMILARITY
    supported = np.bincount(np.r_[first[kept], second[kept]], minlength=cards) > 1
    kept &= (supported[first] & supported[second]) | (surprisals.data >= math.log(cards) + _LONE_LINK_MARGIN)
    groups = connected_components(graph(kept, similarity), directed=False)[1]

    # A group's links are not independent, but those of a tree that spans it are.
    tree = minimum_spanning_tree(graph(kept, -surprisals.data)).tocoo()
    evidence = np.bincount(groups[tree.row], -tree.data - link_threshold(cards), minlength=cards)
    significant = (evidence >= math.log(cards) + _GROUP_MARGIN) & (np.bincount(groups, minlength=cards) >= min_cards)
    return np.where(significant[groups], groups, UNGROUPED)


@kernel
def _similarity(neighbours: SparseRows, first: Array, second: Array) -> Array:
    """Returns, for each link, the cosine similarity of its two cards' sets of neighbours, themselves included."""
    sizes, similarity = np.diff(neighbours.starts), np.zeros(len(first))
    for link in range(len(first)):
        one, other = sizes[first[link]], sizes[second[link]]
        # A hub cannot be similar to a card with far fewer links, and walking its links for each would be quadratic.
        if min(one, other) >= _MIN_SIMILARITY**2 * max(one, other):
            similarity[link] = overlap(neighbours, first[link], second[link]) / math.sqrt(one * other)
    return similarity
