"""Combines every kind of link into groups of cards, each card with the evidence that ties it to the others."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.sparse import coo_array, csr_array

from fraudstream.investigation.links.clustering import UNGROUPED, cluster_cards, link_threshold
from fraudstream.investigation.links.flows import Flows
from fraudstream.investigation.links.matching import matching_links
from fraudstream.investigation.links.payments import EncodedColumn, Payments, cards_per_column
from fraudstream.investigation.links.sharing import device_links, linking_uses, merchant_links, rare_uses
from fraudstream.investigation.links.significance import Links
from fraudstream_schemas.columns import Array

KINDS = ("matching_transactions", "shared_devices", "rare_merchants", "money_both_ways", "shared_entities")
_COUNTS = dict.fromkeys(KINDS, pa.int64())
MEMBERS = pa.schema(
    {"card_id": pa.string(), "group": pa.int64(), "group_size": pa.int64(), "linked_cards": pa.int64()}
    | dict.fromkeys(KINDS[:-1], pa.int64())
    | {"balance": pa.float64(), "evidence": pa.string(), KINDS[-1]: pa.int64()}
)
LINKS = pa.schema({"group": pa.int64(), "first": pa.string(), "second": pa.string()} | _COUNTS)
# Each kind after the strongest adds its surprisal less this, since with several kinds one will often look odd.
_DISCOUNT = 3.0
_MAX_NAMED = 3


@dataclass(frozen=True)
class Groups:
    """The grouped cards and the links between them. Groups are numbered from 1, the largest first."""

    members: pa.RecordBatch
    links: pa.RecordBatch


def find_groups(payments: Payments, min_cards: int = 3, max_cards: int = 100) -> Groups:
    """Returns the groups. A merchant or key with over `max_cards` cards is public, and by itself links nobody."""
    cards = payments.card_count
    if cards < min_cards:
        return Groups(pa.RecordBatch.from_pylist([], MEMBERS), pa.RecordBatch.from_pylist([], LINKS))
    # In a small file, what a third of the cards use is public too.
    max_cards = min(max_cards, max(10, cards // 3))
    devices, rare, flows = payments.per_card(payments.devices.codes), rare_uses(payments, max_cards), Flows(payments)
    keys = {
        name: linking_uses(name, payments.per_card(each.codes), max_cards) for name, each in payments.entities.items()
    }
    surprisals, counts = _combined(
        cards,
        matching_links(payments, max_cards),
        device_links(payments, devices, max_cards),
        merchant_links(payments, rare),
        flows.links(max_cards),
        Links.decisive(sum((uses @ uses.T for uses in keys.values()), csr_array((cards, cards)))),
    )
    groups = _numbered_by_size(cluster_cards(surprisals, min_cards))
    inside = (groups[surprisals.row] == groups[surprisals.col]) & (groups[surprisals.row] != UNGROUPED)
    first, second, counts = surprisals.row[inside], surprisals.col[inside], counts[inside]
    ids = payments.cards.texts
    links = pa.record_batch([groups[first], ids.take(first), ids.take(second), *counts.T], schema=LINKS)

    members = np.flatnonzero(groups != UNGROUPED)
    members = members[np.argsort(groups[members], kind="stable")]
    ends, most = np.r_[first, second], np.zeros((cards, len(KINDS)), np.int64)
    np.maximum.at(most, ends, np.r_[counts, counts])
    balances = flows.balances()[members].round(3)
    device_sizes, merchant_sizes = cards_per_column(devices), cards_per_column(payments.merchant_counts)
    shared_devices = _shared_names(payments.devices, devices, device_sizes, groups, members, max_cards)
    shared_merchants = _shared_names(payments.merchants, rare, merchant_sizes, groups, members, max_cards)
    shared_keys = {
        name: _shared_names(payments.entities[name], uses, cards_per_column(uses), groups, members, max_cards)
        for name, uses in keys.items()
    }
    of_keys = [
        [f"shares {name} {each[row]}" for name, each in shared_keys.items() if each[row]] for row in range(len(members))
    ]
    columns = [
        ids.take(members),
        groups[members],
        np.bincount(groups[members])[groups[members]],
        np.bincount(ends, minlength=cards)[members],
        *most[members, :-1].T,
        pa.array(balances, mask=np.isnan(balances)),
        list(map(_evidence_text, most[members].tolist(), shared_devices, shared_merchants, of_keys)),
        most[members, -1],
    ]
    return Groups(pa.record_batch(columns, schema=MEMBERS), links)


def _combined(cards: int, *kinds: Links) -> tuple[coo_array, Array]:
    """Returns the pairs whose evidence of all kinds together passes the threshold, and their counts of each kind."""
    numbered = [kind.first.astype(np.int64) * cards + kind.second for kind in kinds]
    pairs = np.unique(np.concatenate(numbered))
    surprisals, counts = np.zeros(len(pairs)), np.zeros((len(pairs), len(kinds)), np.int32)
    for column, (kind, numbers) in enumerate(zip(kinds, numbered, strict=True)):
        positions = np.searchsorted(pairs, numbers)
        surprisals[positions] += np.maximum(kind.surprisal - _DISCOUNT, 0)
        counts[positions, column] = kind.counts * (kind.surprisal > _DISCOUNT)
    kept = surprisals + _DISCOUNT >= link_threshold(cards)
    return coo_array((surprisals[kept] + _DISCOUNT, np.divmod(pairs[kept], cards)), (cards, cards)), counts[kept]


def _numbered_by_size(groups: Array) -> Array:
    found, sizes = np.unique(groups[groups != UNGROUPED], return_counts=True)
    numbers = np.full(len(groups) + 1, UNGROUPED)
    numbers[found[np.argsort(-sizes, kind="stable")]] = 1 + np.arange(len(found))
    return numbers[groups]


def _shared_names(
    ids: EncodedColumn, uses: csr_array, sizes: Array, groups: Array, members: Array, max_cards: int
) -> list[str]:
    """Lists the devices, merchants or other keys that each member shares with its group, the most exclusive first."""
    rows, used = uses[members].nonzero()
    keys = groups[members][rows] * uses.shape[1] + used
    _, key_of, within = np.unique(keys, return_inverse=True, return_counts=True)
    kept = np.flatnonzero((within[key_of] > 1) & (sizes[used] <= max_cards))
    kept = kept[np.argsort(-within[key_of][kept] / sizes[used[kept]], kind="stable")]
    listed: list[list[str]] = [[] for _ in members]
    for row, name in zip(rows[kept].tolist(), ids.texts.take(used[kept]).to_pylist(), strict=True):
        listed[row].append(name)
    return [", ".join(each[:_MAX_NAMED]) + (" and more" if len(each) > _MAX_NAMED else "") for each in listed]


def _evidence_text(counts: list[int], devices: str, merchants: str, of_keys: list[str]) -> str:
    sentences = (
        f"paid alike with another card on {counts[0]} occasions",
        f"shares device {devices}",
        f"shares rare merchants {merchants}",
        "money goes out and comes back",
        "; ".join(of_keys),
    )
    return "; ".join(sentence for sentence, count in zip(sentences, counts, strict=True) if count)
