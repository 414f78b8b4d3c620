"""What a bad row of a file does: it ends the reading, unless the user asked to skip such rows."""

from collections.abc import Callable, Iterable

import numpy as np

from fraudstream_core.mapping.cells import RowErrors
from fraudstream_core.mapping.source import Block
from fraudstream_producer.stream import SkippedRows
from fraudstream_schemas.columns import Array
from fraudstream_schemas.errors import BadFile


class FileRowErrors(RowErrors):
    """Raises `BadFile` at a block's first bad row, or with `skipping` adds its bad rows to `skipped`."""

    def __init__(self, file: str, block: Block, skipped: SkippedRows, skipping: bool) -> None:
        super().__init__(len(block.rows))
        self._file, self._rows, self._skipped, self._skipping = file, block.rows, skipped, skipping
        if block.malformed:
            self._skip(len(block.malformed), (f"row {row:,}: {why}" for row, why in block.malformed), None, False)

    def reject(self, faulty: Array, why: Callable[[int], str], flag: str | None, always_skip: bool) -> None:
        if indices := np.flatnonzero(faulty & ~self.bad).tolist():
            self._skip(len(indices), (self.with_row(at, why(at)) for at in indices), flag, always_skip)
            self.bad |= faulty

    def with_row(self, at: int, text: str) -> str:
        return f"row {self._rows[at]:,}: {text}"

    def error(self, text: str) -> BadFile:
        return BadFile(f"{self._file}, {text}")

    def _skip(self, count: int, reasons: Iterable[str], flag: str | None, always_skip: bool) -> None:
        if not (self._skipping or always_skip):
            remedy = f"Settle it with {flag}, or" if flag else "Mend it, or"
            raise self.error(f"{next(iter(reasons))}. {remedy} set such rows aside with --skip-bad-rows.")
        self._skipped.add(count, reasons)
