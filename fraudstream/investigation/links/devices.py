"""Links cards that share devices."""

import logging

import numpy as np
from scipy.sparse import csr_array, triu

from fraudstream.investigation.links.payments import Payments, cards_per_column, uses_among
from fraudstream.investigation.links.significance import DECISIVE, Links

log = logging.getLogger(__name__)

# If devices with n cards are at least this common, per card and in all, then n + 1 cards may be one household.
_HOUSEHOLD_SHARE, _MIN_HOUSEHOLDS = 0.01, 10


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
