"""Money that flows both ways: the balance score, and the cards among which money goes round."""

import numpy as np
import pyarrow.compute as pc
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from fraudstream.investigation.links.chance import Links
from fraudstream.investigation.links.payments import MISSING, Payments, only, users_of
from fraudstream_schemas.columns import Array, to_numpy

_BALANCED = 0.9
_LEAST_REFUNDS = 3
# Cards and merchants that are both numbered from 1 have ids in common by accident.
_COUNTER = r"^\d{1,9}$"


def balance(money_in: Array, money_out: Array) -> Array:
    """1 where as much comes in as goes out, and 0 where money flows one way."""
    return 2 * np.minimum(money_in, money_out) / np.maximum(money_in + money_out, 1)


class Flows:
    """Money reaches a card as a refund, or as a transfer: a payment whose merchant is that card's id."""

    def __init__(self, payments: Payments) -> None:
        self._payments, names = payments, payments.merchants.texts
        accounts = pc.if_else(pc.match_substring_regex(names, _COUNTER), None, pc.index_in(names, payments.cards.texts))
        payees = np.append(to_numpy(accounts.fill_null(MISSING)), MISSING)[payments.merchants.codes]
        payees[payees == payments.cards.codes] = MISSING
        self._paid, self._refunded = np.maximum(payments.cents, 0), np.maximum(-payments.cents, 0)
        sent, returned = (payments.tally(payees, cents) for cents in (self._paid, self._refunded))
        for table in (sent, returned):
            table.resize((payments.card_count, payments.card_count))
        self._transfers = csr_array(sent + returned.T)

    def balances(self) -> Array:
        """Each card's score, on its transfers or on its refunds, whichever is higher. NaN where no money came in."""
        paid, refunded = (np.bincount(self._payments.cards.codes, cents) for cents in (self._paid, self._refunded))
        scores = np.maximum(self._transfer_balances(), balance(refunded, paid))
        return np.where(self._transfers.sum(axis=0) + refunded > 0, scores, np.nan)

    def links(self, max_cards: int) -> Links:
        circles, washing = self._circles(max_cards), self._washing(max_cards)
        return Links.decisive((circles + circles.T + washing @ washing.T).sign())

    def _transfer_balances(self) -> Array:
        return balance(self._transfers.sum(axis=0), self._transfers.sum(axis=1))

    def _circles(self, max_cards: int) -> csr_array:
        """Transfers within a small set of balanced cards, in which money comes back and most of it stays."""
        balanced, flows = self._transfer_balances() >= _BALANCED, self._transfers.tocoo()
        kept = balanced[flows.row] & balanced[flows.col]
        graph = csr_array((flows.data[kept], (flows.row[kept], flows.col[kept])), flows.shape)
        circles = connected_components(graph, connection="strong")[1]
        inside = circles[flows.row] == circles[flows.col]
        stays, sent = (
            np.bincount(circles[flows.row], cents, len(circles)) for cents in (flows.data * inside, flows.data)
        )
        closed = (stays >= _BALANCED * sent) & (np.bincount(circles, minlength=len(circles)) <= max_cards)
        kept = inside & closed[circles[flows.row]]
        return csr_array((flows.data[kept], (flows.row[kept], flows.col[kept])), flows.shape)

    def _washing(self, max_cards: int) -> csr_array:
        """Cards by merchants: where a merchant hands back what it took, again and again, to most of its customers."""
        payments = self._payments
        paid, refunded, refunds = (
            payments.tally(payments.merchants.codes, values)
            for values in (self._paid, self._refunded, self._refunded > 0)
        )
        surplus = 2 * paid.minimum(refunded) - _BALANCED * (paid + refunded)
        washed = csr_array((surplus > 0).multiply(refunds >= _LEAST_REFUNDS))
        users = users_of(washed)
        return only(washed, (2 * users > users_of(payments.at_merchants)) & (users <= max_cards))
