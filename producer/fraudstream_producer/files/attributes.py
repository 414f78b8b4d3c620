"""Reads a file's other columns as attributes, and notes those that hold nothing usable or that leak the label."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_core.mapping.cells import Cells, present
from fraudstream_core.mapping.label_leakage import LeakageScan
from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_core.mapping.numerals import NumberParser, read_attribute
from fraudstream_core.mapping.source import Block
from fraudstream_core.mapping.texts import read_text
from fraudstream_schemas.columns import Array, map_entries, matches, to_attributes, to_numpy, with_column


class AttributeColumn:
    """One column, which may give numbers, texts or both."""

    def __init__(self, index: int, name: str, as_number: bool, as_text: bool, parser: NumberParser) -> None:
        self.index, self.name, self.as_number, self.as_text, self._parser = index, name, as_number, as_text, parser
        self._numbers = self._invalid = self._texts = 0
        self._first_invalid, self._wrong_decimal_mark = "", False
        self.number_leakage, self.text_leakage = LeakageScan(), LeakageScan()

    def read(self, cells: Cells, block: Block, is_fraud: Array | None) -> tuple[Array, pa.Array]:
        values = self._read_numbers(cells, block) if self.as_number else np.full(len(block.rows), np.nan)
        texts = read_text(cells, values) if self.as_text else pa.nulls(len(values), pa.string())
        self._texts += len(texts) - texts.null_count
        if is_fraud is not None and self.as_number:
            self.number_leakage.add(values, is_fraud)
        if is_fraud is not None and self.text_leakage.is_open:
            either = np.where(present(texts), fingerprints(texts), values) if texts.null_count < len(texts) else values
            self.text_leakage.add(either, is_fraud)
        return values, texts

    def _read_numbers(self, cells: Cells, block: Block) -> Array:
        values, invalid = read_attribute(cells, block, self._parser)
        self._numbers += int(np.isfinite(values).sum())
        if invalid.any():
            self._first_invalid = self._first_invalid or cells.describe_first(invalid, "is not a number")
            self._wrong_decimal_mark |= bool(matches(cells.filled.filter(invalid)[:1], r"^-?\d+[.,]\d+$").any())
            self._invalid += int(invalid.sum())
        return values

    def why_left_out(self) -> str | None:
        if self.number_leakage.leaks() or (not self._numbers and self.text_leakage.leaks()):
            return LABEL_LEAKAGE
        return None if self._numbers or self._texts else "not a number" if self._invalid else "empty"

    def warning(self) -> str | None:
        """Describes the cells that were not numbers, unless the column is plainly one of text."""
        if not (self._invalid and (self._numbers or self._wrong_decimal_mark)):
            return None
        return (
            f"{self._first_invalid}. As numbers, such cells of the column count as missing ({self._invalid:,} in all); "
            f"--ignore {self.name} leaves it out."
        )


def drop_attributes(batch: pa.RecordBatch, column: str, unwanted: Sequence[str]) -> pa.RecordBatch:
    """Drops these names from `attributes` or `texts`."""
    if not unwanted:
        return batch
    rows, names, values = map_entries(batch[column])
    kept = ~to_numpy(pc.is_in(names, pa.array(unwanted)))
    return with_column(batch, column, to_attributes(rows[kept], names.filter(kept), values.filter(kept), len(batch)))
