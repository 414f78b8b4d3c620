"""Writes results as CSV or Parquet, according to the file's extension."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from fraudstream_core.atomic import atomic_path
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.errors import BadFile
from fraudstream_scorer.stage import Scored

DECISIONS = pa.schema(
    {"transaction_id": pa.string(), "score": pa.float64(), "decision": pa.string(), "reasons": pa.string()}
)
# What a spreadsheet would run, at the start of a text or where another separator would start a cell.
_FORMULA = r"(^|[;\t\r\n])([ \"]*[-+=@\x{ff0b}\x{ff0d}\x{ff1d}\x{ff20}])"
_PLAIN_NUMBER = r"^[-+]?[0-9.]*$"


def decision_rows(scored: Scored, tokens: CardTokens | None = None) -> pa.RecordBatch:
    """Returns a batch of `DECISIONS`. `tokens` restores each id as it was sent, so use it only for rows not stored."""
    batch = scored.rows.batch
    ids = tokens.decrypt_ids(batch["transaction_id"]) if tokens else batch["transaction_id"]
    reasons = np.full(len(batch), None)
    for row, top in scored.reasons.items():
        reasons[row] = "; ".join(reason.text for reason in top)
    columns = [ids, batch["score"], batch["decision"], pa.array(reasons, pa.string())]
    return pa.RecordBatch.from_arrays(columns, schema=DECISIONS)


class _CsvWriter(pyarrow.csv.CSVWriter):  # type: ignore[misc]
    """A CSV writer whose cells and headers cannot run as formulas in a spreadsheet."""

    def __init__(self, path: str, schema: pa.Schema) -> None:
        super().__init__(path, _escape_formulas(pa.RecordBatch.from_pylist([], schema)).schema)

    def write_batch(self, batch: pa.RecordBatch) -> None:
        super().write_batch(_escape_formulas(batch))


def _escape_formulas(batch: pa.RecordBatch) -> pa.RecordBatch:
    columns = [column if pa.types.is_primitive(column.type) else _escaped(column) for column in batch.columns]
    return pa.RecordBatch.from_arrays(columns, names=_escaped(pa.array(batch.schema.names)).to_pylist())


def _escaped(column: pa.Array) -> pa.Array:
    """Returns the column as text with an apostrophe before each formula, so that a spreadsheet shows it as text."""
    texts = column.cast(pa.string())
    if not pc.match_substring_regex(texts, _FORMULA).true_count:
        return texts
    guarded = pc.replace_substring_regex(texts, _FORMULA, r"\1'\2")
    return pc.if_else(pc.match_substring_regex(texts, _PLAIN_NUMBER), texts, guarded)


@contextmanager
def open_writer(path: Path, schema: pa.Schema) -> Iterator[Any]:
    """Yields a writer with `write_batch`. The file appears only once it is complete."""
    writers = {".csv": _CsvWriter, ".parquet": pyarrow.parquet.ParquetWriter}
    if path.suffix.lower() not in writers:
        raise BadFile(f"Cannot write {path}: its name must end in .csv or .parquet")
    if path.is_dir():
        raise BadFile(f"Cannot write {path}: it is a folder")
    with atomic_path(path) as draft, writers[path.suffix.lower()](str(draft), schema) as writer:
        yield writer
