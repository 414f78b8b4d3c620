"""Reads the loose values of a topic's records as numeric and text attributes, by the rules for a file's cells."""

import logging
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, RowErrors, present
from fraudstream_core.mapping.numerals import NumberParser, read_attribute
from fraudstream_core.mapping.source import NO_BLOCK
from fraudstream_core.mapping.texts import LONG_NUMBER, read_text
from fraudstream_core.pan.masking import masked
from fraudstream_schemas.columns import Array, to_attributes

log = logging.getLogger(__name__)


class Entries(NamedTuple):
    """Named values in any order, each with its row. Only those that are `chosen` become attributes."""

    rows: Array
    names: pa.Array
    values: pa.Array
    chosen: Array

    def packed(self, length: int) -> pa.Array:
        kept = np.flatnonzero(self.chosen)
        kept = kept[np.argsort(self.rows[kept], kind="stable")]
        return to_attributes(self.rows[kept], self.names.take(kept), self.values.take(kept), length)


def read_entries(
    rows: Array, names: pa.Array, cells: list[Any], parser: NumberParser, only_text: Array | None = None
) -> tuple[Entries, Entries]:
    """Returns the cells as numbers and as texts. Those that are `only_text` give no number, and keep any text."""
    numbers = np.array([cell if type(cell) in (float, bool) else np.nan for cell in cells], np.float64)
    only_text = np.zeros(len(cells), bool) if only_text is None else only_text
    written = [str(cell) if type(cell) is int else cell if type(cell) is str else None for cell in cells]
    strings = Cells("", 0, pa.array(written, pa.string()), RowErrors(len(cells)))
    floats = Cells("", 0, pa.array(numbers, mask=~(only_text | (np.abs(numbers) >= LONG_NUMBER))), strings.errors)
    if (is_written := present(strings.values) & ~only_text).any():
        some = Cells("", 0, strings.values.filter(is_written), strings.errors)
        numbers[is_written] = read_attribute(some, NO_BLOCK, parser)[0]
    numbers[only_text] = np.nan
    texts = read_text(strings, numbers, names)
    if floats.values.null_count < len(cells):
        texts = pc.coalesce(texts, read_text(floats, numbers, names))
    known = np.isfinite(numbers)
    return Entries(rows, names, pa.array(numbers, mask=~known), known), Entries(rows, names, texts, present(texts))


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", masked(message))
