"""Links cards that share a device or another personal key, or merchants which few others use."""

import logging

import numpy as np
from scipy.sparse import csr_array, triu

from fraudstream.investigation.links.payments import Payments, cards_per_column, rows_by_card, uses_among
from fraudstream.investigation.links.significance import DECISIVE, Links, SparseRows, best_prefix, keys_of, overlap
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS

log = logging.getLogger(__name__)
# If devices with n cards are at least this common, per card and in all, then n + 1 cards may be one household.
_HOUSEHOLD_SHARE, _MIN_HOUSEHOLDS = 0.01, 10
# An entity names a place or a product, and not a person, if over this share of its uses are of values with three cards
# or more.
_MAX_SHARED = 0.25
# Values with three cards are taken for innocent if there are this many, and this share of those with two.
_MIN_TRIPLES, _TRIPLE_SHARE = 3, 0.05
# Only so many of a card's merchants count as rare. The others show who its neighbours are.
_RARE_PER_CARD = 10
_MIN_CUSTOMER_SIMILARITY = 0.4
_SAMPLED_PAIRS = 5_000
# From this `_locality` on, cards cluster by town, so living or staying in one can explain shared merchants.
_MIN_LOCALITY = 1.5


def rare_uses(payments: Payments, max_cards: int) -> csr_array:
    """Returns, as cards by merchants, each card's least used merchants with their numbers of cards."""
    uses = payments.merchant_counts.tocoo()
    sizes = cards_per_column(payments.merchant_counts)[uses.col]
    order = np.flatnonzero((sizes > 1) & (sizes <= max_cards))
    order = order[np.lexsort((sizes[order], uses.row[order]))]
    order = order[np.arange(len(order)) - np.searchsorted(uses.row[order], uses.row[order]) < _RARE_PER_CARD]
    return csr_array((sizes[order].astype(np.float64), (uses.row[order], uses.col[order])), uses.shape)


def merchant_links(payments: Payments, rare: csr_array) -> Links:
    """Returns links between cards that share rare merchants but, unlike neighbours, few of their other merchants."""
    uses = csr_array(payments.merchant_counts != 0, dtype=np.float64)
    sizes, indicators = cards_per_column(uses), rare.sign()
    pairs = triu(indicators @ indicators.T, 1, "coo")
    several = pairs.data > 1
    first, second = pairs.row[several].astype(np.int64), pairs.col[several].astype(np.int64)
    weights = 1 / np.maximum(sizes, 1)
    all_uses, rarest = SparseRows.of(uses, weights), SparseRows.of(rare, weights)
    customers = SparseRows.of(csr_array(uses.T), np.ones(payments.card_count))
    locality = _locality(uses, all_uses)
    counts, surprisals = _pair_surprisals(first, second, all_uses, rarest, customers, locality)
    links = Links(*(column[counts > 0] for column in (first, second, counts, surprisals)))
    if locality < _MIN_LOCALITY:
        return links
    by_card, starts = rows_by_card(payments.cards.codes, payments.card_count)
    merchants, times = payments.merchants.codes[by_card], payments.times[by_card]
    is_local = _paid_locally(links.first, links.second, rarest, starts, merchants, times)
    return Links(*(column[~is_local] for column in links))


@kernel
def _paid_locally(
    first: Array, second: Array, rare: SparseRows, starts: Array, merchants: Array, times: Array
) -> Array:
    """Returns whether a card of each pair paid mostly at rare merchants in the days when it used the shared ones.

    Villagers and tourists do that, while a ring's cards go on paying at their usual merchants.
    """
    is_local = np.zeros(len(first), np.bool_)
    for pair in range(len(first)):
        both = np.intersect1d(keys_of(rare, first[pair]), keys_of(rare, second[pair]))
        for card in (first[pair], second[pair]):
            visits = starts[card] + np.flatnonzero(np.isin(merchants[starts[card] : starts[card + 1]], both))
            at_rare = np.isin(merchants[visits[0] : visits[-1] + 1], keys_of(rare, card))
            is_local[pair] |= times[visits[-1]] - times[visits[0]] > DAY_MS // 2 and at_rare.mean() > 0.5
    return is_local


def _locality(uses: csr_array, table: SparseRows) -> float:
    """Returns how many times as often as strangers two customers of one merchant share a second one."""
    by_merchant, rng = uses.tocsc(), np.random.default_rng(0)
    entries = rng.integers(0, uses.nnz, _SAMPLED_PAIRS if uses.nnz else 0)
    merchants = np.searchsorted(by_merchant.indptr, entries, "right") - 1
    partners = rng.integers(by_merchant.indptr[merchants], by_merchant.indptr[merchants + 1])
    entries, merchants, partners = (each[partners != entries] for each in (entries, merchants, partners))
    first, second = by_merchant.indices[entries], by_merchant.indices[partners]
    shared = sum(overlap(table, one, other) for one, other in zip(first.tolist(), second.tolist(), strict=True))
    others = np.diff(table.starts) - 1
    expected = np.sum(others[first] * others[second]) / max(1, uses.nnz)
    return max(1.0, (shared - table.weights[merchants].sum()) / expected) if expected else 1.0


@kernel
def _pair_surprisals(
    first: Array, second: Array, uses: SparseRows, rare: SparseRows, customers: SparseRows, locality: float
) -> tuple[Array, Array]:
    """Returns, for each pair of cards, how many shared rare merchants count, and their surprisal."""
    counts, surprisals = np.zeros(len(first)), np.zeros(len(first))
    total, merchant_counts = len(uses.keys), np.diff(uses.starts)
    one_merchant = len(uses.weights) / max(1, total)
    for pair in range(len(first)):
        one, other = first[pair], second[pair]
        both = np.intersect1d(keys_of(rare, one), keys_of(rare, other))
        both = both[np.argsort(-rare.weights[both])]
        shared = 1 / rare.weights[both]
        # The chance of meeting at a merchant as rare as each of these, seen from whichever card makes it greater.
        exposures = np.empty(len(shared))
        for index, size in enumerate(shared):
            from_one = _other_customers(rare, one, size, index + 1) * merchant_counts[other]
            exposures[index] = max(from_one, _other_customers(rare, other, size, index + 1) * merchant_counts[one])
        elsewhere = overlap(uses, one, other) - np.sum(1 / shared)
        expected = max(1, (merchant_counts[one] - len(shared)) * (merchant_counts[other] - len(shared))) / total
        # Cards with too few other merchants to show that they are strangers are taken for neighbours.
        nearness = max(1.0, elsewhere / expected, min(locality, (elsewhere + one_merchant) / expected))
        count, surprisal = best_prefix(exposures, nearness / total, 2)
        if count and _customer_similarity(customers, both[:count]) >= _MIN_CUSTOMER_SIMILARITY:
            counts[pair], surprisals[pair] = count, surprisal
    return counts, surprisals


@kernel
def _customer_similarity(customers: SparseRows, merchants: Array) -> float:
    """Returns the mean cosine of the merchants' other customers. It is high for a ring, and low for a resort."""
    others, total = customers.starts[merchants + 1] - customers.starts[merchants] - 2, 0.0
    for one in range(len(merchants)):
        for other in range(one):
            common = overlap(customers, merchants[one], merchants[other]) - 2
            total += common / max(1.0, np.sqrt(others[one] * others[other]))
    return total / (len(merchants) * (len(merchants) - 1) / 2)


@kernel
def _other_customers(rare: SparseRows, card: int, at_most: float, shared: int) -> float:
    """Counts the other customers of a card's merchants up to a size, discounted since none is shared twice."""
    sizes = rare.values[rare.starts[card] : rare.starts[card + 1]]
    others = sizes[sizes < at_most + 0.5] - 1
    return np.sum(others) * np.prod(1 - np.arange(shared) / len(others)) ** (1 / shared)


def device_links(payments: Payments, uses: csr_array, max_cards: int) -> Links:
    """Returns links between cards on one device. They are decisive if it has more cards than a household would."""
    sizes, cards, household = cards_per_column(uses), payments.card_count, 2
    devices_by_size = np.bincount(sizes, minlength=max_cards + 1)
    while household < max_cards and devices_by_size[household] >= max(_MIN_HOUSEHOLDS, _HOUSEHOLD_SHARE * cards):
        household += 1
    group_uses = uses_among(uses, (sizes > household) & (sizes <= max_cards))
    household_uses = uses_among(uses, (sizes > 1) & (sizes <= household))
    if np.count_nonzero(group_uses.sum(axis=1)) > max(max_cards, cards / 2) or household == max_cards > 2:
        log.warning(
            "Most cards share a device with several others, so device_id names no personal device. It is not used."
        )
        return Links.decisive(csr_array((cards, cards)))
    decisive = group_uses @ group_uses.T
    pairs = triu(decisive + household_uses @ household_uses.T, 1, "coo")
    first, second = decisive.nonzero()
    is_decisive = np.isin(pairs.row.astype(np.int64) * cards + pairs.col, first.astype(np.int64) * cards + second)
    rarity = np.log(cards**2 / 2 / max(1, int(np.sum(~is_decisive))))
    return Links(pairs.row, pairs.col, pairs.data, np.where(is_decisive, DECISIVE, rarity))


def linking_uses(name: str, uses: csr_array, max_cards: int) -> csr_array:
    """Returns, as cards by an entity's values, the uses of those that far more cards share than is usual for it."""
    sizes, innocent = cards_per_column(uses), 2
    private = sizes[sizes <= max_cards]
    doubles, triples = (np.count_nonzero(sizes == size) for size in (2, 3))
    if private[private > 2].sum() > _MAX_SHARED * private.sum():
        log.info("Cards commonly share their %s, so it links none.", name)
        innocent = max_cards
    elif doubles >= triples >= max(_MIN_TRIPLES, _TRIPLE_SHARE * doubles):
        # Families and postcodes come in every size up to their largest. A ring stands apart from those.
        for size in np.unique(private).tolist():
            innocent = size if innocent < size <= 2 * innocent else innocent
    return csr_array(uses.multiply((sizes > innocent) & (sizes <= max_cards)) != 0, dtype=np.float64)
