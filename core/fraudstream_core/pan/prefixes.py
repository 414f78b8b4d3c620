"""Finds the issuer prefix of each payment: the first digits of its card's number, which a token does not show.

A token shows the last four digits. Beside those, PCI DSS allows the first six, or eight of a number of 16 or more.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.pan.card_numbers import MIN_DIGITS, CardNumbers
from fraudstream_schemas.columns import Array, to_numpy

DIGITS, MAX_DIGITS = 6, 8
_GAP = r"[\s'-]"
_MASKED = r"^\d{6,8}[*xX#•]{2,9}\d{2,4}(?:\D|$)"
# The first byte of each character that hides a digit.
_HIDING = b"*xX#" + "•".encode()[:1]
_HIDES = np.isin(np.arange(256), list(_HIDING))
_DIVISORS = np.uint64(10) ** np.arange(-DIGITS, 20 - DIGITS).clip(0).astype(np.uint64)


def of_numbers(numbers: CardNumbers) -> pa.Array:
    first = numbers.values // _DIVISORS[numbers.lengths]
    texts = pa.array(first, mask=None if numbers.lengths.all() else numbers.lengths == 0).cast(pa.string())
    return pc.ascii_lpad(texts, DIGITS, "0") if first.min() < 10 ** (DIGITS - 1) else texts


def of_masked(card_ids: pa.Array, raw: bytes) -> tuple[pa.Array, Array] | None:
    """Returns the prefix and length of each id such as `536518******2108`, if any is. `raw` has the ids' bytes."""
    if not any(map(raw.__contains__, _HIDING)):
        return None
    ends, data = text_buffers(card_ids.fill_null("") if card_ids.null_count else card_ids)
    starts = ends[:-1][np.diff(ends) >= MIN_DIGITS]
    starts = starts[data[starts] - np.uint8(ord("0")) < 10]
    if not any(_HIDES[data[starts + at]].any() for at in range(DIGITS, MIN_DIGITS - 1)):
        return None
    compact = pc.replace_substring_regex(card_ids, _GAP, "")
    masked = pc.if_else(pc.match_substring_regex(compact, _MASKED), compact, None)
    return pc.utf8_slice_codeunits(masked, 0, DIGITS), to_numpy(pc.utf8_length(masked).fill_null(0))


def are_short(given: pa.Array) -> bool:
    """Whether each prefix that is given has just the six digits that any card allows."""
    return not pc.ascii_is_decimal(given).false_count and pc.binary_length(given).unique().drop_null().to_pylist() == [
        DIGITS
    ]


def truncated(given: pa.Array, lengths: Array) -> pa.Array:
    """Returns the bank's own prefixes, cut to what cards of these lengths allow. What is no prefix becomes null."""
    compact = pc.replace_substring_regex(given, _GAP, "")
    whole = pc.match_substring_regex(compact, r"^\d{6,11}$")
    valid = pc.or_(whole, pc.match_substring_regex(compact, rf"^\d{{12,19}}$|{_MASKED}"))
    long = pc.and_(whole, pa.array((lengths == 0) | (lengths >= 16)))
    cut = pc.if_else(long, *(pc.utf8_slice_codeunits(compact, 0, size) for size in (MAX_DIGITS, DIGITS)))
    return pc.if_else(valid, cut, None)
