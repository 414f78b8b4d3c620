"""Cards that share merchants which few others use."""

import numpy as np
from scipy.sparse import csr_array, triu

from fraudstream.investigation.links.chance import Habit, Links, best_run, keys_of, overlap
from fraudstream.investigation.links.payments import Payments, users_of
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS

# Only so many of a card's merchants count as rare. The others show who its neighbours are.
_RAREST = 10
_SAME_CLIENTELE = 0.4
_SAMPLED_PAIRS = 5_000
# From this locality on, the traffic has towns, in which people live or stay.
_LOCAL = 1.5


def rare_uses(payments: Payments, max_cards: int) -> csr_array:
    """For each card, its least used merchants, each with its number of cards."""
    uses = payments.at_merchants.tocoo()
    users = users_of(payments.at_merchants)[uses.col]
    order = np.flatnonzero((users > 1) & (users <= max_cards))
    order = order[np.lexsort((users[order], uses.row[order]))]
    order = order[np.arange(len(order)) - np.searchsorted(uses.row[order], uses.row[order]) < _RAREST]
    return csr_array((users[order].astype(np.float64), (uses.row[order], uses.col[order])), uses.shape)


def merchant_links(payments: Payments, rare: csr_array) -> Links:
    """Neighbours share small shops too, but then they share their other merchants as well. A ring's cards do not."""
    uses = csr_array(payments.at_merchants != 0, dtype=np.float64)
    users, marks = users_of(uses), rare.sign()
    pairs = triu(marks @ marks.T, 1, "coo")
    several = pairs.data > 1
    first, second = pairs.row[several].astype(np.int64), pairs.col[several].astype(np.int64)
    weights = 1 / np.maximum(users, 1)
    all_uses, rarest = Habit.of(uses, weights), Habit.of(rare, weights)
    customers = Habit.of(csr_array(uses.T), np.ones(payments.card_count))
    locality = _locality(uses, all_uses)
    counts, surprises = _judged(first, second, all_uses, rarest, customers, locality)
    links = Links(*(column[counts > 0] for column in (first, second, counts, surprises)))
    if locality < _LOCAL:
        return links
    by_card = np.argsort(payments.cards.codes, kind="stable")
    starts = np.searchsorted(payments.cards.codes[by_card], np.arange(payments.card_count + 1))
    stayed = _stayed(
        links.first, links.second, rarest, starts, payments.merchants.codes[by_card], payments.times[by_card]
    )
    return Links(*(column[~stayed] for column in links))


@kernel
def _stayed(first: Array, second: Array, rare: Habit, starts: Array, merchants: Array, times: Array) -> Array:
    """Whether a card of the pair, for the days in which it used their merchants, paid mostly at rare ones.

    So do villagers and tourists. A ring's cards go on with their usual life meanwhile.
    """
    stayed = np.zeros(len(first), np.bool_)
    for pair in range(len(first)):
        both = np.intersect1d(keys_of(rare, first[pair]), keys_of(rare, second[pair]))
        for card in (first[pair], second[pair]):
            visits = starts[card] + np.flatnonzero(np.isin(merchants[starts[card] : starts[card + 1]], both))
            at_rare = np.isin(merchants[visits[0] : visits[-1] + 1], keys_of(rare, card))
            stayed[pair] |= times[visits[-1]] - times[visits[0]] > DAY_MS // 2 and at_rare.mean() > 0.5
    return stayed


def _locality(uses: csr_array, habit: Habit) -> float:
    """How much more often than strangers two customers of one merchant share a second one."""
    by_merchant, rng = uses.tocsc(), np.random.default_rng(0)
    places = rng.integers(0, uses.nnz, _SAMPLED_PAIRS if uses.nnz else 0)
    merchants = np.searchsorted(by_merchant.indptr, places, "right") - 1
    partners = rng.integers(by_merchant.indptr[merchants], by_merchant.indptr[merchants + 1])
    places, merchants, partners = (each[partners != places] for each in (places, merchants, partners))
    first, second = by_merchant.indices[places], by_merchant.indices[partners]
    shared = sum(overlap(habit, one, other) for one, other in zip(first.tolist(), second.tolist(), strict=True))
    others = np.diff(habit.starts) - 1
    expected = np.sum(others[first] * others[second]) / max(1, uses.nnz)
    return max(1.0, (shared - habit.weights[merchants].sum()) / expected) if expected else 1.0


@kernel
def _judged(
    first: Array, second: Array, uses: Habit, rare: Habit, customers: Habit, locality: float
) -> tuple[Array, Array]:
    counts, surprises = np.zeros(len(first)), np.zeros(len(first))
    total, spread = len(uses.keys), np.diff(uses.starts)
    one_more = len(uses.weights) / max(1, total)
    for pair in range(len(first)):
        one, other = first[pair], second[pair]
        mine, theirs = slice(rare.starts[one], rare.starts[one + 1]), slice(rare.starts[other], rare.starts[other + 1])
        both = np.intersect1d(rare.keys[mine], rare.keys[theirs])
        both = both[np.argsort(-rare.weights[both])]
        shared = 1 / rare.weights[both]
        # The chance of meeting at a merchant as rare as each of these, seen from whichever card makes it greater.
        exposures = np.empty(len(shared))
        for at, users in enumerate(shared):
            from_one, from_other = (
                _company(rare.values[mine], users, at + 1),
                _company(rare.values[theirs], users, at + 1),
            )
            exposures[at] = max(from_one * spread[other], from_other * spread[one])
        elsewhere = overlap(uses, one, other) - np.sum(1 / shared)
        expected = max(1, (spread[one] - len(shared)) * (spread[other] - len(shared))) / total
        # Cards with too few other merchants to show that they are strangers are taken for neighbours.
        nearness = max(1.0, elsewhere / expected, min(locality, (elsewhere + one_more) / expected))
        count, surprise = best_run(exposures, nearness / total, 2)
        if count and _same_clientele(customers, both[:count]) >= _SAME_CLIENTELE:
            counts[pair], surprises[pair] = count, surprise
    return counts, surprises


@kernel
def _same_clientele(customers: Habit, merchants: Array) -> float:
    """The mean cosine of their customers, less the two cards in question. A resort's shops each get other tourists."""
    others, total = customers.starts[merchants + 1] - customers.starts[merchants] - 2, 0.0
    for one in range(len(merchants)):
        for other in range(one):
            common = overlap(customers, merchants[one], merchants[other]) - 2
            total += common / max(1.0, np.sqrt(others[one] * others[other]))
    return total / (len(merchants) * (len(merchants) - 1) / 2)


@kernel
def _company(users: Array, at_most: float, shared: int) -> float:
    """The other customers of a card's merchants that have at most so many, less since none is shared twice."""
    others = users[users < at_most + 0.5] - 1
    return np.sum(others) * np.prod(1 - np.arange(shared) / len(others)) ** (1 / shared)
