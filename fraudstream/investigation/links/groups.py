"""From payments to groups of cards, each card with the evidence that ties it to the others."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array, csr_array

from fraudstream.investigation.links.chance import Links
from fraudstream.investigation.links.clustering import UNGROUPED, groups_of, link_bar
from fraudstream.investigation.links.devices import device_links
from fraudstream.investigation.links.flows import Flows
from fraudstream.investigation.links.matching import matching_links
from fraudstream.investigation.links.merchants import merchant_links, rare_uses
from fraudstream.investigation.links.payments import Names, Payments, users_of
from fraudstream_schemas.columns import Array

MIN_CARDS, MAX_CARDS = 3, 100
KINDS = ("matching_transactions", "shared_devices", "rare_merchants", "money_both_ways")
MEMBERS = pa.schema(
    [
        ("card_id", pa.string()),
        ("group", pa.int64()),
        ("group_size", pa.int64()),
        ("linked_cards", pa.int64()),
        *((kind, pa.int64()) for kind in KINDS),
        ("balance", pa.float64()),
        ("evidence", pa.string()),
    ]
)
LINKS = pa.schema(
    [("group", pa.int64()), ("first", pa.string()), ("second", pa.string()), *((kind, pa.int64()) for kind in KINDS)]
)
# Each kind after the strongest adds its surprise less this, since with several kinds one will often look odd.
_DISCOUNT = 3.0
_NAMED = 3


@dataclass(frozen=True)
class Groups:
    """Groups are numbered from 1, the largest first."""

    members: pa.RecordBatch
    links: pa.RecordBatch


def find_groups(payments: Payments, min_cards: int = MIN_CARDS, max_cards: int = MAX_CARDS) -> Groups:
    """A merchant or device with over `max_cards` cards is public, and by itself links nobody."""
    cards = payments.card_count
    if cards < min_cards:
        return Groups(pa.RecordBatch.from_pylist([], MEMBERS), pa.RecordBatch.from_pylist([], LINKS))
    # In a small file, what a third of the cards use is public too.
    max_cards = min(max_cards, max(10, cards // 3))
    devices, rare, flows = payments.tally(payments.devices.codes), rare_uses(payments, max_cards), Flows(payments)
    surprises, counts = _combined(
        cards,
        matching_links(payments, max_cards),
        device_links(payments, devices, max_cards),
        merchant_links(payments, rare),
        flows.links(max_cards),
    )
    groups = _numbered(groups_of(surprises, min_cards))
    inside = (groups[surprises.row] == groups[surprises.col]) & (groups[surprises.row] != UNGROUPED)
    first, second, counts = surprises.row[inside], surprises.col[inside], counts[inside]
    names = payments.cards.texts
    links = pa.record_batch([groups[first], names.take(first), names.take(second), *counts.T], schema=LINKS)

    members = np.flatnonzero(groups != UNGROUPED)
    members = members[np.argsort(groups[members], kind="stable")]
    ends, most = np.r_[first, second], np.zeros((cards, len(KINDS)), np.int64)
    np.maximum.at(most, ends, np.r_[counts, counts])
    balances = flows.balances()[members].round(3)
    shared_devices = _shared(payments.devices, devices, users_of(devices), groups, members, max_cards)
    shared_merchants = _shared(payments.merchants, rare, users_of(payments.at_merchants), groups, members, max_cards)
    columns = [
        names.take(members),
        groups[members],
        np.bincount(groups[members])[groups[members]],
        np.bincount(ends, minlength=cards)[members],
        *most[members].T,
        pa.array(balances, mask=np.isnan(balances)),
        list(map(_in_words, most[members].tolist(), shared_devices, shared_merchants)),
    ]
    return Groups(pa.record_batch(columns, schema=MEMBERS), links)


def _combined(cards: int, *kinds: Links) -> tuple[coo_array, Array]:
    """The pairs whose evidence of all kinds passes the bar, and the count of each kind for each."""
    numbered = [kind.first.astype(np.int64) * cards + kind.second for kind in kinds]
    pairs = np.unique(np.concatenate(numbered))
    surprises, counts = np.zeros(len(pairs)), np.zeros((len(pairs), len(kinds)), np.int32)
    for column, (kind, numbers) in enumerate(zip(kinds, numbered, strict=True)):
        places = np.searchsorted(pairs, numbers)
        surprises[places] += np.maximum(kind.surprise - _DISCOUNT, 0)
        counts[places, column] = kind.things * (kind.surprise > _DISCOUNT)
    kept = surprises + _DISCOUNT >= link_bar(cards)
    return coo_array((surprises[kept] + _DISCOUNT, np.divmod(pairs[kept], cards)), (cards, cards)), counts[kept]


def _numbered(groups: Array) -> Array:
    found, sizes = np.unique(groups[groups != UNGROUPED], return_counts=True)
    numbers = np.full(len(groups) + 1, UNGROUPED)
    numbers[found[np.argsort(-sizes, kind="stable")]] = 1 + np.arange(len(found))
    return numbers[groups]


def _shared(names: Names, uses: csr_array, users: Array, groups: Array, members: Array, max_cards: int) -> list[str]:
    """For each member, the names of what it has in common with its group, the most exclusive first."""
    rows, things = uses[members].nonzero()
    keys = groups[members][rows] * uses.shape[1] + things
    _, key_of, within = np.unique(keys, return_inverse=True, return_counts=True)
    kept = np.flatnonzero((within[key_of] > 1) & (users[things] <= max_cards))
    kept = kept[np.argsort(-within[key_of][kept] / users[things[kept]], kind="stable")]
    listed: list[list[str]] = [[] for _ in members]
    for row, name in zip(rows[kept].tolist(), names.texts.take(things[kept]).to_pylist(), strict=True):
        listed[row].append(name)
    return [", ".join(each[:_NAMED]) + (" and more" if len(each) > _NAMED else "") for each in listed]


def _in_words(counts: list[int], devices: str, merchants: str) -> str:
    sentences = (
        f"paid alike with another card on {counts[0]} occasions",
        f"shares device {devices}",
        f"shares rare merchants {merchants}",
        "money goes out and comes back",
    )
    return "; ".join(sentence for sentence, count in zip(sentences, counts, strict=True) if count)
