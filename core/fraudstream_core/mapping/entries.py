"""Reads the loose values of a topic's records as numeric and text attributes, by the rules for a file's cells."""

import logging
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_core.mapping.cells import Cells, RowErrors, present
from fraudstream_core.mapping.numerals import NumberParser, read_attribute
from fraudstream_core.mapping.source import NO_BLOCK, format_value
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
        if not len(kept := np.flatnonzero(self.chosen)):
            return pa.nulls(length, pa.map_(pa.string(), self.values.type))
        kept = kept[np.argsort(self.rows[kept], kind="stable")]
        return to_attributes(self.rows[kept], self.names.take(kept), self.values.take(kept), length)


def read_entries(
    rows: Array, names: pa.Array, cells: list[Any], parser: NumberParser, only_text: Array | None = None
) -> tuple[Entries, Entries]:
    """Returns the cells as numbers and as texts. Those that are `only_text` give no number, and keep any text."""
    exact = [
        each if type(each) in (float, bool) or (type(each) is int and abs(each) < 2**53) else np.nan for each in cells
    ]
    numbers = np.array(exact, np.float64)
    only_text = np.zeros(len(cells), bool) if only_text is None else only_text
    # A number that is an id, or is long, is also read as its digits.
    spelt = np.flatnonzero(~(np.abs(numbers) < LONG_NUMBER) | only_text)
    written = pa.array([_written(cells[at]) for at in spelt.tolist()], pa.string())
    texts = pa.nulls(len(cells), pa.string())
    if written.null_count < len(written):
        strings = Cells("", 0, written, RowErrors(len(written)))
        parsed = np.where(np.isnan(numbers[spelt]), read_attribute(strings, NO_BLOCK, parser)[0], numbers[spelt])
        numbers[spelt] = parsed = np.where(only_text[spelt], np.nan, parsed)
        if (found := read_text(strings, parsed, names.take(spelt))).null_count < len(found):
            positions = np.full(len(cells), -1)
            positions[spelt] = np.arange(len(spelt))
            texts = found.take(pa.array(positions, mask=positions < 0))
    known = np.isfinite(numbers) & ~only_text
    return Entries(rows, names, pa.array(numbers, mask=~known), known), Entries(rows, names, texts, present(texts))


def _written(cell: Any) -> str | None:
    if type(cell) is float:
        return format_value(cell) if abs(cell) <= 2**53 else None
    return None if cell is None else str(cell)


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", masked(message))
