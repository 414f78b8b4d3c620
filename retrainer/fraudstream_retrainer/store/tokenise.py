"""Keeps card numbers and security codes out of the archive, and removes them from one that holds some."""

from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fraudstream_core.atomic import write_atomically
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.archive import upgraded, write_parquet
from fraudstream_retrainer.store.history import LABEL_ID
from fraudstream_schemas.columns import one_batch, with_columns

# Raise this when more is tokenised, so that existing archives are rewritten once more.
_VERSION = 2


class ArchiveTokeniser:
    """Tokenises rows for the archive. Until a card key exists, labels lose only numbers that a scheme could issue."""

    def __init__(self, tokens: CardTokens) -> None:
        self._tokens = tokens
        self.fingerprint = tokens.fingerprint()

    def transactions(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = self._tokens.tokenise(batch)
        if not self.fingerprint or LABEL_ID in batch.schema.names:
            return batch
        ids = batch["transaction_id"]
        label_ids = self._tokens.label_ids(ids)
        if label_ids is ids:
            return batch
        return with_columns(batch, {LABEL_ID: pc.if_else(pc.equal(label_ids, ids), None, label_ids)})

    def labels(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for name in ("transaction_id", "source"):
            safe = (
                self._tokens.label_ids(batch[name])
                if self.fingerprint
                else self._tokens.tokenise_column(name, batch[name])
            )
            batch = batch.set_column(batch.schema.get_field_index(name), name, safe)
        return batch

    def tokenise_folder(self, folder: Path) -> None:
        """Tokenises a stored archive or import, once for each key. Files change atomically, so a crash is safe."""
        marker = folder / "sealed"
        if marker.exists() and marker.read_text() == f"{_VERSION} {self.fingerprint}":
            return
        _rewrite(folder, "transactions", self.transactions)
        # The first card number creates the key, and then the files before it need another pass.
        if (fingerprint := self._tokens.fingerprint()) != self.fingerprint:
            self.fingerprint = fingerprint
            _rewrite(folder, "transactions", self.transactions)
        _rewrite(folder, "labels", self.labels)
        write_atomically(marker, f"{_VERSION} {self.fingerprint}".encode())


def _rewrite(folder: Path, kind: str, tokenise: Callable[[pa.RecordBatch], pa.RecordBatch]) -> None:
    for part in folder.glob(f"**/{kind}/*/[0-9]*.parquet"):
        try:
            table = upgraded(pq.ParquetFile(part).read())
        except pa.ArrowInvalid:
            continue  # The archive names a damaged file when it needs it.
        before = one_batch(table)
        if (after := tokenise(before)) is before:
            continue
        texts = [field.name for field in before.schema if not pa.types.is_floating(field.type)]
        # Without the features, since a missing one is NaN and so never equal.
        if after.num_columns != before.num_columns or not after.select(texts).equals(before.select(texts)):
            write_parquet(part, pa.table(after).replace_schema_metadata(table.schema.metadata))
