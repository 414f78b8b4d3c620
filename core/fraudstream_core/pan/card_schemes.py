"""What makes digits a card number: the prefixes and lengths that card schemes issue, and Luhn's check digit."""

from functools import cache

import numpy as np

from fraudstream_schemas.columns import Array

# The rows of `scheme_table`.
LENGTHS, USUAL_LENGTH = range(2)

_LONG, _MAESTRO = range(16, 20), (5018, 5020, 5038, 5612, 5893, 6304, 6390, 6759, 6761, 6762, 6763, 6767)
# The first and last prefix of four digits, the lengths, and the one length to look for within a longer run of digits.
_RANGES = (
    (1001, 1999, (15,), 0),  # UATP, and early JCB
    (1946, 1946, _LONG, 0),  # GPN
    (2131, 2131, (15,), 0),  # Early JCB
    (2200, 2720, _LONG, 16),  # Mir, Mastercard
    (3000, 6999, _LONG, 16),  # JCB, Visa, Mastercard, Discover, UnionPay and most national schemes
    *((first, first + 99, (15,), 15) for first in (3400, 3700)),  # American Express
    *((first, first + 99, (14, 15), 14) for first in (3000, 3600, 3800, 3900)),  # Diners Club
    (4000, 4999, (13,), 16),  # Early Visa
    *((prefix, prefix, range(12, 16), 16) for prefix in _MAESTRO),
    (8100, 8299, _LONG, 0),  # UnionPay, RuPay
    *((prefix, prefix, _LONG, 0) for prefix in (8600, 9704, 9792, 9860)),  # Uzcard, Napas, Troy, Humo
)


@cache
def scheme_table() -> Array:
    """Returns, by a number's first four digits, a bit for each of the issued `LENGTHS`, and the `USUAL_LENGTH`."""
    table = np.zeros((2, 10_000), np.int32)
    for first, last, lengths, usual in _RANGES:
        table[LENGTHS, first : last + 1] |= sum(1 << length for length in lengths)
        table[USUAL_LENGTH, first : last + 1] = usual
    return table


def luhn_step(total: int, pending: int, digit: int) -> tuple[int, int]:
    """Adds a digit to Luhn's sum, from the left. Returns the sum if it is the last digit, and if one more follows."""
    return pending + digit, total + 2 * digit - 9 * (digit > 4)


def passes_luhn(digits: str) -> bool:
    total = pending = 0
    for digit in digits:
        total, pending = luhn_step(total, pending, int(digit))
    return total % 10 == 0
