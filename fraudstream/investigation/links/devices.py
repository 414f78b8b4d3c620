"""Cards that share devices."""

import logging

import numpy as np
from scipy.sparse import csr_array, triu

from fraudstream.investigation.links.chance import DECISIVE, Links
from fraudstream.investigation.links.payments import Payments, only, users_of
from fraudstream_schemas.columns import Array

log = logging.getLogger(__name__)

# Devices with n cards are a household's if there is one for this share of the cards, and so may be those with n + 1.
_HOUSEHOLD_SHARE, _LEAST_HOUSEHOLDS = 0.01, 10


def device_links(payments: Payments, uses: csr_array, max_cards: int) -> Links:
    """A device is personal, so sharing one is decisive, unless so few share it that households do the same."""
    users, cards = users_of(uses), payments.card_count
    devices_by_users, household = np.bincount(users, minlength=max_cards + 1), 2
    while household < max_cards and devices_by_users[household] >= max(_LEAST_HOUSEHOLDS, _HOUSEHOLD_SHARE * cards):
        household += 1
    crowded, homely = (
        only(uses, (users > household) & (users <= max_cards)),
        only(uses, (users > 1) & (users <= household)),
    )
    if np.count_nonzero(crowded.sum(axis=1)) > max(max_cards, cards / 2) or household == max_cards > 2:
        log.warning(
            "Most cards share a device with several others, so device_id names no personal device. It is not used."
        )
        return Links.decisive(csr_array((cards, cards)))
    decisive = crowded @ crowded.T
    pairs = triu(decisive + homely @ homely.T, 1, "coo")
    is_decisive = np.isin(pairs.row.astype(np.int64) * cards + pairs.col, _pair_numbers(decisive))
    rarity = np.log(cards**2 / 2 / max(1, int(np.sum(~is_decisive))))
    return Links(pairs.row, pairs.col, pairs.data, np.where(is_decisive, DECISIVE, rarity))


def _pair_numbers(table: csr_array) -> Array:
    first, second = table.nonzero()
    return first.astype(np.int64) * table.shape[0] + second
