"""A file's other columns as attributes. Each cell is judged alone, so a row reads the same in any file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, matches, present
from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_core.mapping.numerals import Numerals
from fraudstream_core.mapping.source import Block
from fraudstream_schemas.columns import ATTRIBUTES, Array, attribute_entries, to_numpy

_NO_AND_YES = ("false", "true", "no", "yes")
_MIN_FRAUDS, _MIN_GENUINE = 5, 100


@dataclass
class _Tally:
    numbers: int = 0
    strays: int = 0
    first_stray: str = ""
    wrong_mark: bool = False
    # The one value of all genuine rows so far, while there is just one.
    usual: float | None = None
    varies: bool = False


class Attributes:
    def __init__(self, names: Sequence[str], numerals: Numerals) -> None:
        self._numerals = numerals
        self._tallies = {name: _Tally() for name in names}
        self._of_frauds: dict[str, list[Array]] = {name: [] for name in names}
        self._genuine = 0

    def read(self, name: str, cells: Cells, block: Block) -> Array:
        values, strays = self._numerals.read(cells, block)
        if strays.any():
            answers = pc.index_in(pc.ascii_lower(cells.filled), pa.array(_NO_AND_YES))
            values = np.where(present(answers), to_numpy(answers.fill_null(0)) % 2, values)
            strays = strays & ~present(answers)
        tally = self._tallies[name]
        tally.numbers += int(np.isfinite(values).sum())
        if (strays := strays | np.isinf(values)).any():
            tally.first_stray = tally.first_stray or cells.first(strays, "is not a number")
            tally.wrong_mark |= bool(matches(cells.filled.filter(strays)[:1], r"^-?\d+[.,]\d+$").any())
            tally.strays += int(strays.sum())
        return values

    def compare(self, columns: Mapping[str, Array], is_fraud: Array) -> None:
        self._genuine += int((~is_fraud).sum())
        for name, column in columns.items():
            if (tally := self._tallies[name]).varies:
                continue
            values = np.where(np.isfinite(column), column, np.inf)
            if len(genuine := values[~is_fraud]):
                tally.usual = genuine[0] if tally.usual is None else tally.usual
                tally.varies = bool((genuine != tally.usual).any())
            self._of_frauds[name].append(values[is_fraud])

    def give_aways(self) -> list[str]:
        """Filled in after the fact: one value on every genuine row, and another on nearly every fraud."""
        if self._genuine < _MIN_GENUINE:
            return []
        steady = ((name, tally.usual) for name, tally in self._tallies.items() if not tally.varies)
        unusual = {name: np.concatenate(self._of_frauds[name]) != usual for name, usual in steady}
        return [name for name, frauds in unusual.items() if len(frauds) >= _MIN_FRAUDS and frauds.mean() >= 0.9]

    def left_out(self) -> dict[str, str]:
        empty = {name: tally for name, tally in self._tallies.items() if not tally.numbers}
        whys = {name: "not a number" if tally.strays else "empty" for name, tally in empty.items()}
        return whys | dict.fromkeys(self.give_aways(), LABEL_LEAKAGE)

    def notes(self) -> list[str]:
        return [
            f"{tally.first_stray}. Such cells of the column count as missing ({tally.strays:,} in all); "
            f"--ignore {name} leaves it out."
            for name, tally in self._tallies.items()
            if tally.strays and (tally.numbers or tally.wrong_mark)
        ]


def without(rows: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    if not names:
        return rows
    owners, keys, values = attribute_entries(rows["attributes"])
    kept = ~to_numpy(pc.is_in(keys, pa.array(names)))
    offsets = np.searchsorted(owners[kept], np.arange(len(rows) + 1)).astype(np.int32)
    attributes = pa.MapArray.from_arrays(offsets, keys.filter(kept), values[kept], type=ATTRIBUTES)
    return rows.set_column(rows.schema.get_field_index("attributes"), "attributes", attributes)
