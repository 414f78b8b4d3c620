"""Reads a pandas DataFrame as a file is read, and puts decisions back in the order of its rows."""

import logging
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa

from fraudstream.offline.output import DECISIONS
from fraudstream.settings import Settings
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.reader import read_table
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, to_numpy, unpack_attributes
from fraudstream_schemas.errors import BadFile

log = logging.getLogger(__name__)

_POSITION = "fraudstream position"


class FrameInput:
    def __init__(self, name: str, frame: pd.DataFrame, settings: Settings, now_ms: int, use_labels: bool) -> None:
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"{name} must be a pandas DataFrame, not {type(frame).__name__}")
        self._name, self._settings, self._now_ms, self._use_labels = name, settings, now_ms, use_labels
        self._index, self._table = frame.index, _as_table(frame)
        self._tokens = CardTokens(settings.cards, settings.home)
        self.stream = self._read(self._table)
        for line in (*self.stream.notes, *(f"Set aside {name}, {row}" for row in self.stream.skipped.reasons)):
            log.warning("%s", line)
        if not len(self.stream):
            raise BadFile(f"{name} has no usable rows")

    def align(self, decisions: Iterable[pa.RecordBatch]) -> pd.DataFrame:
        """Returns the decisions with the frame's own index and order. A row that got none has missing values."""
        ids = pa.chunked_array(rows["transaction_id"] for rows in self.stream.batches())
        read = pd.DataFrame({"transaction_id": ids.to_pandas()})
        decided = pa.Table.from_batches(decisions, DECISIONS).to_pandas()
        # A repeated id has no decision of its own, and must not be given the first one's.
        read, decided = (each.assign(repeat=each.groupby("transaction_id").cumcount()) for each in (read, decided))
        joined = read.merge(decided, how="left").drop(columns="repeat")
        joined["transaction_id"] = self._tokens.decrypt_ids(ids.combine_chunks()).to_pandas()
        return joined.set_axis(self._positions()).reindex(range(len(self._index))).set_axis(self._index)

    def _positions(self) -> pd.Index:
        """Returns each stream row's position in the frame. The reader sorts, so it reads the rows again, numbered."""
        empty = np.all([to_numpy(column.is_null()) for column in self._table.columns], axis=0)
        numbers = pa.array(np.arange(len(empty)), mask=empty)
        numbered = self._read(self._table.append_column(ATTRIBUTE_PREFIX + _POSITION, numbers))
        positions = [unpack_attributes(rows["attributes"], [_POSITION])[0] for rows in numbered.batches()]
        return pd.Index(np.concatenate(positions).astype(np.int64))

    def _read(self, table: pa.Table) -> Stream:
        return read_table(self._name, table, self._now_ms, self._use_labels, self._settings.files, self._tokens)


def _as_table(frame: pd.DataFrame) -> pa.Table:
    """Converts a frame to Arrow, with each named level of its index as a column."""
    columns = list(frame.items())
    columns += [(name, frame.index.get_level_values(name)) for name in frame.index.names if name and name not in frame]
    return pa.table([_as_column(values) for _, values in columns], names=[str(name) for name, _ in columns])


def _as_column(values: pd.Series | pd.Index) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # Values of mixed types are read as the text that a CSV file would hold.
        return pa.array(values.astype("string"), pa.string())
