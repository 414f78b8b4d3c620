"""Removes card numbers, security codes and PINs from the attributes of transactions."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.pan.card_numbers import LONG_DIGIT_RUN, MAX_DIGITS, MIN_DIGITS
from fraudstream_core.pan.card_secrets import is_card_secret, may_be_card_secret
from fraudstream_schemas.columns import Array, attribute_entries, to_attributes, to_numpy

_SMALLEST_NUMBER, _LARGEST_NUMBER = 10.0 ** (MIN_DIGITS - 1), 10.0**MAX_DIGITS


def scrub_attributes(attributes: pa.Array, scrub_names: Callable[[pa.Array, Array], pa.Array] | None) -> pa.Array:
    """Returns the attributes without security codes and PINs, or the same array if nothing changes.

    With `scrub_names`, which takes the names and their rows, card numbers go too. A value as long as one is rounded to
    float32, whose seven digits are all that a model sees of it.
    """
    distinct, largest = _names_and_largest_value(attributes)
    suspects = list(filter(may_be_card_secret, distinct))
    may_hold_numbers = scrub_names and (largest >= _SMALLEST_NUMBER or LONG_DIGIT_RUN.search("x".join(distinct)))
    if not (suspects or may_hold_numbers):
        return attributes
    rows, names, values = attribute_entries(attributes)
    sizes, kept, safe_names, safe_values = np.abs(values), np.ones(len(names), bool), names, values.copy()
    for name in suspects:
        kept &= ~(to_numpy(pc.equal(names, name)) & (is_card_secret(name) | (sizes > 1)))
    if scrub_names and may_hold_numbers:
        long = (sizes >= _SMALLEST_NUMBER) & (sizes <= _LARGEST_NUMBER)
        safe_values[long] = values[long].astype(np.float32)
        safe_names = scrub_names(names, rows)
    if safe_names is names and kept.all() and np.array_equal(values, safe_values, equal_nan=True):
        return attributes
    entries = rows[kept], safe_names.filter(kept), pa.array(safe_values[kept], from_pandas=True)
    return to_attributes(*entries, len(attributes), is_null=attributes.is_null())


def _names_and_largest_value(attributes: pa.Array) -> tuple[list[str], float]:
    first, last = to_numpy(attributes.offsets)[[0, -1]]
    names, values = attributes.values[first:last].flatten()
    (ends, data), period, values = text_buffers(names), len(names) // len(attributes), to_numpy(values)
    data, size = data[ends[0] : ends[-1]], ends[period] - ends[0]
    # Most batches name the same attributes in every row, which is far quicker to confirm than to find.
    repeating = size and (ends[period:] - ends[:-period] == size).all() and (data[size:] == data[:-size]).all()
    largest = max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0))
    return (names[:period] if repeating else names.unique()).to_pylist(), largest
