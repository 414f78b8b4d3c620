"""Reads a file's other columns as attributes, and notes those that hold no numbers or that leak the label."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells
from fraudstream_core.mapping.label_leakage import LeakageScan
from fraudstream_core.mapping.numerals import NumberParser, read_attribute
from fraudstream_core.mapping.source import Block
from fraudstream_schemas.columns import Array, attribute_entries, matches, to_attributes, to_numpy, with_column


class AttributeColumn:
    def __init__(self, name: str, parser: NumberParser) -> None:
        self._name, self._parser = name, parser
        self._numbers = self._invalid = 0
        self._first_invalid, self._wrong_decimal_mark = "", False
        self.leakage = LeakageScan()

    def read(self, cells: Cells, block: Block) -> Array:
        values, invalid = read_attribute(cells, block, self._parser)
        self._numbers += int(np.isfinite(values).sum())
        if invalid.any():
            self._first_invalid = self._first_invalid or cells.describe_first(invalid, "is not a number")
            self._wrong_decimal_mark |= bool(matches(cells.filled.filter(invalid)[:1], r"^-?\d+[.,]\d+$").any())
            self._invalid += int(invalid.sum())
        return values

    def why_empty(self) -> str | None:
        return None if self._numbers else "not a number" if self._invalid else "empty"

    def warning(self) -> str | None:
        """Describes the cells that were not numbers, unless the column is plainly one of text."""
        if not (self._invalid and (self._numbers or self._wrong_decimal_mark)):
            return None
        return (
            f"{self._first_invalid}. Such cells of the column count as missing ({self._invalid:,} in all); "
            f"--ignore {self._name} leaves it out."
        )


def drop_attributes(batch: pa.RecordBatch, unwanted: Sequence[str]) -> pa.RecordBatch:
    if not unwanted:
        return batch
    rows, names, values = attribute_entries(batch["attributes"])
    kept = ~to_numpy(pc.is_in(names, pa.array(unwanted)))
    attributes = to_attributes(rows[kept], names.filter(kept), values[kept], len(batch))
    return with_column(batch, "attributes", attributes)
