"""Groups by structural similarity, after SCAN (Xu and others, 2007): linked cards belong together if their links do."""

import math

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree

from fraudstream.investigation.links.chance import Habit, overlap
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array

UNGROUPED = -1
_SIMILAR = 0.5
# What a link, a card's only link, and a whole group must show beyond the surprise that so many cards bring by chance.
_LINK_MARGIN, _LONE_LINK_MARGIN, _GROUP_MARGIN = 2.0, 7.0, 3.0


def link_bar(cards: int) -> float:
    """Chance gives about one card in seven a link of this surprise, and seldom a triangle of them."""
    return math.log(cards) + _LINK_MARGIN


def groups_of(surprises: coo_array, min_cards: int) -> Array:
    """A number for each card, or `UNGROUPED`. `surprises` has each link once, and only those that pass the bar."""
    cards, first, second = surprises.shape[0], surprises.row, surprises.col
    linked = csr_array(surprises.sign())
    circles = Habit.of(linked + linked.T + eye_array(cards), np.ones(cards))
    similarity = _similarity(circles, first.astype(np.int64), second.astype(np.int64))

    def degrees(kept: Array) -> Array:
        return np.bincount(np.r_[first[kept], second[kept]], minlength=cards)

    def graph(kept: Array, values: Array) -> csr_array:
        return csr_array((values[kept], (first[kept], second[kept])), surprises.shape)

    kept = similarity >= _SIMILAR
    supported = degrees(kept) > 1
    kept &= (supported[first] & supported[second]) | (surprises.data >= math.log(cards) + _LONE_LINK_MARGIN)
    groups = connected_components(graph(kept, similarity), directed=False)[1]

    # A group's links are not independent, but those of a tree that spans it are.
    tree = minimum_spanning_tree(graph(kept, -surprises.data)).tocoo()
    evidence = np.bincount(groups[tree.row], -tree.data - link_bar(cards), minlength=cards)
    real = (evidence >= math.log(cards) + _GROUP_MARGIN) & (np.bincount(groups, minlength=cards) >= min_cards)
    return np.where(real[groups], groups, UNGROUPED)


@kernel
def _similarity(circles: Habit, first: Array, second: Array) -> Array:
    """The cards that two have in common, themselves included, over the geometric mean of their circles' sizes."""
    sizes, similarity = np.diff(circles.starts), np.zeros(len(first))
    for link in range(len(first)):
        one, other = sizes[first[link]], sizes[second[link]]
        # A hub cannot be similar to a card with far fewer links, and walking its circle for each would be quadratic.
        if min(one, other) >= _SIMILAR**2 * max(one, other):
            similarity[link] = overlap(circles, first[link], second[link]) / math.sqrt(one * other)
    return similarity
