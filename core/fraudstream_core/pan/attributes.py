"""Removes card numbers, security codes and PINs from the attributes of transactions."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.pan.card_numbers import LONG_DIGIT_RUN, MAX_DIGITS, MIN_DIGITS
from fraudstream_core.pan.card_secrets import is_card_secret, may_be_card_secret
from fraudstream_core.pan.masking import without_secrets
from fraudstream_schemas.columns import Array, attribute_entries, map_entries, matches, to_attributes, to_numpy
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

_SMALLEST_NUMBER, _LARGEST_NUMBER = 10.0 ** (MIN_DIGITS - 1), 10.0**MAX_DIGITS
_TRACK = r"\d{12}(=\d{4}|\^[^^]*\^\d{4})|^;?\d{12,19}[Dd]\d{7,}[Ff?]*$"
# Twelve digits in a row, in base64, as an Avro field of bytes comes.
_DROPPED = rf"{_TRACK}|([MNO][DTjz][AEIMQUYcgk][w-z0-5]){{4}}"
# The chip's data and ISO 8583's tracks and PIN block, whose encodings hide a number from any search.
_CHIP_DATA = re.compile(r"(?i)((emv|icc|chip|tlv)[\W_]?(data|tags|tlv)|(de|field|bit)[\W_]?0?(35|36|45|52|55))$")
_LIKE_A_CODE = r"\d{3}|[[:xdigit:]]{16}"
# Finds quickly the few texts that may name a secret and give its digits.
_NAMED_CODE = r"(?i)(cv|cav|csc|cid|dbc|pvv|pin|code|security|verification|track|stripe).{0,40}\d{3}"

Scrub = Callable[[pa.Array, Array], pa.Array]


def scrub_attributes(attributes: pa.Array, scrub_names: Scrub | None) -> tuple[pa.Array, list[str]]:
    """Returns the attributes without security codes and PINs, or the same array if nothing changes, and their names.

    With `scrub_names`, which takes the names and their rows, card numbers go too. A value as long as one is rounded to
    float32, whose seven digits are all that a model sees of it.
    """
    distinct, largest = _names_and_largest_value(attributes)
    suspects = list(filter(may_be_card_secret, distinct))
    may_hold_numbers = scrub_names and (largest >= _SMALLEST_NUMBER or LONG_DIGIT_RUN.search("x".join(distinct)))
    if not (suspects or may_hold_numbers):
        return attributes, distinct
    rows, names, values = attribute_entries(attributes)
    sizes, kept, safe_names, safe_values = np.abs(values), np.ones(len(names), bool), names, values.copy()
    for name in suspects:
        kept &= ~(to_numpy(pc.equal(names, name)) & (is_card_secret(name) | (sizes > 1)))
    if scrub_names and may_hold_numbers:
        long = (sizes >= _SMALLEST_NUMBER) & (sizes <= _LARGEST_NUMBER)
        safe_values[long] = values[long].astype(np.float32)
        safe_names = scrub_names(names, rows)
    if safe_names is names and kept.all() and np.array_equal(values, safe_values, equal_nan=True):
        return attributes, distinct
    entries = rows[kept], safe_names.filter(kept), pa.array(safe_values[kept], from_pandas=True)
    return to_attributes(*entries, len(attributes), is_null=attributes.is_null()), distinct


def scrub_texts(texts: pa.Array, scrub_names: Scrub | None, scrub_values: Scrub | None) -> tuple[pa.Array, list[str]]:
    """Does for text attributes what `scrub_attributes` does for numeric ones, and drops those that hold a track.

    `scrub_names` and `scrub_values` hide card numbers. Each takes the texts and their rows.
    """
    rows, names, values = map_entries(texts)
    distinct, dropped, safe_names = names.unique().to_pylist(), np.zeros(len(rows), bool), names
    for name in filter(may_be_card_secret, distinct):
        dropped |= to_numpy(pc.equal(names, name)) & (is_card_secret(name) or matches(values, _LIKE_A_CODE))
    if chip_data := list(filter(_CHIP_DATA.search, distinct)):
        dropped |= to_numpy(pc.is_in(names, pa.array(chip_data)))
    if (safe_values := without_secret_values(values)).null_count:
        dropped |= to_numpy(safe_values.is_null())
    if scrub_values:
        safe_values = scrub_values(safe_values, rows)
    if scrub_names and LONG_DIGIT_RUN.search("x".join(distinct)):
        safe_names = scrub_names(names, rows)
    if safe_names is names and safe_values is values and not dropped.any():
        return texts, distinct
    return to_attributes(
        rows[~dropped], safe_names.filter(~dropped), safe_values.filter(~dropped), len(texts)
    ), distinct


def without_secret_values(texts: pa.Array) -> pa.Array:
    """Returns the texts with the secrets that they name masked, and null for a track. Without any, returns `texts`."""
    if not (suspects := matches(texts, f"{_DROPPED}|{_NAMED_CODE}")).any():
        return texts
    some = texts.filter(suspects)
    hidden = [without_secrets(text)[:MAX_TEXT_LENGTH] for text in some.to_pylist()]
    safe = pa.array(hidden, pa.string(), mask=matches(some, _DROPPED))
    return texts if safe.equals(some) else pc.replace_with_mask(texts, pa.array(suspects), safe)


def _names_and_largest_value(attributes: pa.Array) -> tuple[list[str], float]:
    first, last = to_numpy(attributes.offsets)[[0, -1]]
    names, values = attributes.values[first:last].flatten()
    (ends, data), period, values = text_buffers(names), len(names) // len(attributes), to_numpy(values)
    data, size = data[ends[0] : ends[-1]], ends[period] - ends[0]
    # Most batches name the same attributes in every row, which is far quicker to confirm than to find.
    repeating = size and (ends[period:] - ends[:-period] == size).all() and (data[size:] == data[:-size]).all()
    largest = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return (names[:period] if repeating else names.unique()).to_pylist(), largest
