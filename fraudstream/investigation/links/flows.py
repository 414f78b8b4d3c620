"""Links cards by circular money flows, and scores how balanced each card's inflow and outflow are."""

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from fraudstream.investigation.links.payments import MISSING, Payments, cards_per_column, uses_among
from fraudstream.investigation.links.significance import Links
from fraudstream_schemas.columns import Array, to_numpy

_MIN_BALANCE = 0.9
_MIN_REFUNDS = 3
# Cards and merchants that are both numbered from 1 have ids in common by accident.
_SERIAL_NUMBER = r"^\d{1,9}$"


def balance(money_in: Array, money_out: Array) -> Array:
    """Returns 1 where as much comes in as goes out, down to 0 where money flows only one way."""
    return 2 * np.minimum(money_in, money_out) / np.maximum(money_in + money_out, 1)


class Flows:
    """The money that reaches cards: refunds, and transfers, which are payments whose merchant is another card's id."""

    def __init__(self, payments: Payments) -> None:
        self._payments, ids = payments, payments.merchants.texts
        is_serial = pc.match_substring_regex(ids, _SERIAL_NUMBER)
        accounts = pc.if_else(is_serial, None, pc.index_in(ids, payments.cards.texts))
        payees = np.append(to_numpy(accounts.fill_null(MISSING)), MISSING)[payments.merchants.codes]
        payees[payees == payments.cards.codes] = MISSING
        self._paid, self._refunded = np.maximum(payments.cents, 0), np.maximum(-payments.cents, 0)
        sent, returned = (payments.per_card(payees, cents) for cents in (self._paid, self._refunded))
        for table in (sent, returned):
            table.resize((payments.card_count, payments.card_count))
        self._transfers = csr_array(sent + returned.T)
        self._transfer_balances = balance(self._transfers.sum(axis=0), self._transfers.sum(axis=1))

    def balances(self) -> Array:
        """Returns each card's balance on transfers or on refunds, whichever is higher, or NaN if no money came in."""
        paid, refunded = (np.bincount(self._payments.cards.codes, cents) for cents in (self._paid, self._refunded))
        scores = np.maximum(self._transfer_balances, balance(refunded, paid))
        return np.where(self._transfers.sum(axis=0) + refunded > 0, scores, np.nan)

    def links(self, max_cards: int) -> Links:
        cycles, laundering = self._cycles(max_cards), self._refund_laundering(max_cards)
        return Links.decisive((cycles + cycles.T + laundering @ laundering.T).sign())

    def _cycles(self, max_cards: int) -> csr_array:
        """Returns the transfers within small sets of balanced cards, in which money comes back and most of it stays."""
        balanced, flows = self._transfer_balances >= _MIN_BALANCE, self._transfers.tocoo()
        kept = balanced[flows.row] & balanced[flows.col]
        graph = csr_array((flows.data[kept], (flows.row[kept], flows.col[kept])), flows.shape)
        cycles = connected_components(graph, connection="strong")[1]
        inside = cycles[flows.row] == cycles[flows.col]
        sent = np.bincount(cycles[flows.row], flows.data, len(cycles))
        stays = np.bincount(cycles[flows.row], flows.data * inside, len(cycles))
        closed = (stays >= _MIN_BALANCE * sent) & (np.bincount(cycles, minlength=len(cycles)) <= max_cards)
        kept = inside & closed[cycles[flows.row]]
        return csr_array((flows.data[kept], (flows.row[kept], flows.col[kept])), flows.shape)

    def _refund_laundering(self, max_cards: int) -> csr_array:
        """Returns, as cards by merchants, where a merchant keeps refunding what it took to most of its customers."""
        payments = self._payments
        values = self._paid, self._refunded, self._refunded > 0
        paid, refunded, refunds = (payments.per_card(payments.merchants.codes, each) for each in values)
        surplus = 2 * paid.minimum(refunded) - _MIN_BALANCE * (paid + refunded)
        laundered = csr_array((surplus > 0).multiply(refunds >= _MIN_REFUNDS))
        cards = cards_per_column(laundered)
        return uses_among(laundered, (2 * cards > cards_per_column(payments.merchant_counts)) & (cards <= max_cards))
