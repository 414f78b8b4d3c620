"""Decides which cells are text attributes, and keeps a payment's text attributes within their limits."""

from collections.abc import Iterable
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import text_buffers
from fraudstream_core.mapping.cells import Cells, RowErrors, present, raw_bytes, read_texts
from fraudstream_schemas.columns import Array, map_entries, matches, to_attributes, to_numpy
from fraudstream_schemas.limits import MAX_TEXT_BYTES, MAX_TEXT_LENGTH, MAX_TEXTS

# A whole number of twelve digits is rounded as a numeric attribute, in case it is a card's, so it is also kept as text.
LONG_NUMBER = 1e11
TEXT_LIMITS = f"{MAX_TEXTS} text attributes, of {MAX_TEXT_LENGTH} characters each and {MAX_TEXT_BYTES:,} bytes in all"
# The smallest whole number with each count of digits.
_SMALLEST = np.array([0, 0, *10.0 ** np.arange(1, 12)])
_ONLY_A_NUMBER = r"(?i)^(-?(0|[1-9]\d{0,10})([.,]0*)?|-?\d([.,]\d+)?e[-+]?\d+|true|false)$"


def read_text(cells: Cells, numbers: Array, names: pa.Array | None = None) -> pa.Array:
    """Returns each cell as text, or null where its value in `numbers` already says all that the cell does.

    So `007`, `NO` and a number of twenty digits are kept as text, and `7`, `7.0` and `true` are not. `names` has
    each cell's name, if they are not one column's.
    """
    kind, length = cells.values.type, len(cells.values)
    if pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return pa.nulls(length, pa.string())
    chosen = _may_be_text(cells, numbers)
    if not chosen.any():
        return pa.nulls(length, pa.string())
    some = Cells(cells.header, 0, cells.values.filter(chosen), RowErrors(int(chosen.sum())))
    texts = read_texts(some, is_id=False)
    if not raw_bytes(texts).all():
        # Fixed-width exports pad with NUL.
        texts = pc.replace_substring(texts, "\0", "")
    kept = present(some.filled) & to_numpy(pc.not_equal(texts, "").fill_null(False))
    if not kept.all():
        # `NA` is a missing value, except where it is Namibia.
        of_country = (
            "country" in cells.header.lower() if names is None else matches(names.filter(chosen), "(?i)country")
        )
        kept |= to_numpy(pc.equal(texts, "NA").fill_null(False)) & of_country
    if some.is_number:
        kept &= ~some.errors.bad & np.isfinite(to_numpy(some.values.cast(pa.float64(), safe=False)))
    elif (is_number := np.isfinite(numbers[chosen])).any():
        kept[is_number] &= ~matches(texts.filter(is_number), _ONLY_A_NUMBER)
    chosen[chosen] = kept
    return texts.filter(kept).take(pa.array(np.cumsum(chosen) - 1, mask=~chosen))


def _may_be_text(cells: Cells, numbers: Array) -> Array:
    """Rules out most numbers without a regular expression: fractions, and whole numbers that are just digits."""
    sizes, whole = np.abs(numbers), numbers == np.rint(numbers)
    if cells.is_number or pa.types.is_boolean(cells.values.type):
        return (whole & (sizes >= LONG_NUMBER)) | (np.isnan(numbers) & present(cells.values))
    ends, data = text_buffers(cells.values if pa.types.is_string(cells.values.type) else cells.texts)
    written = np.diff(ends)
    chosen = (written > 0) & ~np.isfinite(numbers)
    if len(rows := np.flatnonzero(whole & (written > 1))):
        # A data frame writes 17 as `17.0`.
        as_float = (data[ends[rows + 1] - 2] == ord(".")) & (data[ends[rows + 1] - 1] == ord("0"))
        digits = (written[rows] - 2 * as_float - (numbers[rows] < 0)).clip(0, len(_SMALLEST) - 1)
        chosen[rows] |= (sizes[rows] < _SMALLEST[digits]) | (sizes[rows] >= LONG_NUMBER)
    return chosen


def limit_texts(texts: pa.Array) -> tuple[pa.Array, Array, list[str]]:
    """Cuts long values, and drops the entries past a row's limits. Also returns the rows and names that it changed."""
    if texts.null_count == len(texts):
        return texts, np.empty(0, np.int64), []
    rows, names, values = map_entries(texts)
    if (cut := to_numpy(pc.binary_length(values)) > MAX_TEXT_LENGTH).any():
        cut = to_numpy(pc.utf8_length(values)) > MAX_TEXT_LENGTH
        # Digits at the cut go too, since a part of a card number would no longer be recognised.
        short = pc.utf8_slice_codeunits(values.filter(cut), 0, MAX_TEXT_LENGTH)
        values = pc.replace_with_mask(values, pa.array(cut), pc.replace_substring_regex(short, r"(\d\PL*){7,}$", ""))
    sizes = to_numpy(pc.add(pc.binary_length(names), pc.binary_length(values)))
    totals, firsts = np.cumsum(sizes), np.searchsorted(rows, np.arange(len(texts)))[rows]
    dropped = (np.arange(len(rows)) - firsts >= MAX_TEXTS) | (totals - (totals - sizes)[firsts] > MAX_TEXT_BYTES)
    if (changed := cut | dropped).any():
        texts = to_attributes(rows[~dropped], names.filter(~dropped), values.filter(~dropped), len(texts))
    return texts, np.unique(rows[changed]), names.filter(changed).unique().to_pylist()


def describe_cut(names: Iterable[str]) -> str:
    listed = ", ".join(repr(name[:40]) for name in islice(names, 5))
    return f"Some text of {listed} was cut short or left out, since a payment may have {TEXT_LIMITS}."
