"""Cancels a card's payments by the links among its events, whichever of the two came first. `layout` defines links."""

from fraudstream_aggregator.state import layout
from fraudstream_aggregator.state.layout import AMOUNT, APPLIED, ID, PENDING, REPLACEABLE, REPLACING, TARGET
from fraudstream_core.hashing import ABSENT, mix
from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import PURCHASE, REVERSAL, Array


@inlined
def exclude(wide: Array, narrow: Array, event: int, amount: int) -> None:
    """Takes an event out of every measure by giving it this negative amount. It stays, to recognise its repeats."""
    wide[AMOUNT, event] = amount
    for field in range(layout.MERCHANT, layout.LAT):
        narrow[field, event] = ABSENT
    narrow[layout.LAT, event] = layout.NO_COORDINATE


@inlined
def write(wide: Array, narrow: Array, event: int, role: int, named_id: int) -> None:
    """Turns a copy of a record's event into the record's link."""
    if role == REVERSAL:
        exclude(wide, narrow, event, PENDING + (wide[AMOUNT, event] or -layout.WHOLE_AMOUNT))
    else:
        exclude(wide, narrow, event, REPLACING if role == PURCHASE else REPLACEABLE)
        # The payment's own event has the id.
        wide[ID, event] = mix(wide[ID, event])
    narrow[TARGET, event] = named_id >> 32


@inlined
def apply(wide: Array, narrow: Array, start: int, end: int, target: int) -> None:
    """Applies the links that name this payment, if it is among the events and still counts."""
    payment = end - 1
    while payment >= start and (wide[ID, payment] >> 32 != target or wide[AMOUNT, payment] < 0):
        payment -= 1
    if payment < start:
        return
    left, reversed_, replaceable, replaced = wide[AMOUNT, payment], False, False, False
    for event in range(start, end):
        if narrow[TARGET, event] == target:
            link = wide[AMOUNT, event]
            replaceable |= link == REPLACEABLE
            replaced |= link == REPLACING
            if APPLIED < link < PENDING:
                left, reversed_, wide[AMOUNT, event] = max(0, left - (PENDING - link)), True, APPLIED
    if (reversed_ and left == 0) or (replaceable and replaced):
        exclude(wide, narrow, payment, layout.CANCELLED)
    else:
        wide[AMOUNT, payment] = left


@kernel
def apply_all(cards: Array, slots: Array, wide: Array, narrow: Array) -> None:
    """Applies these cards' links, after a merge that may have brought a link and its payment together."""
    for slot in slots:
        start, end = cards[slot, layout.START], cards[slot, layout.END]
        for event in range(start, end):
            if APPLIED < wide[AMOUNT, event] <= REPLACING:
                apply(wide, narrow, start, end, narrow[TARGET, event])
