"""Events as Arrow columns, the form in which every stage takes them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Array = NDArray[Any]

TIME = pa.timestamp("ms", "UTC")
ATTRIBUTES = pa.map_(pa.string(), pa.float64())
# Begins an attribute's name wherever it stands among fields, as in `attributes.V1`.
ATTRIBUTE_PREFIX = "attributes."
# The text fields that are compared without regard to case, unlike ids.
KEYWORD_FIELDS = ("category", "channel", "country", "currency")
TEXT_FIELDS = ("card_id", "merchant_id", *KEYWORD_FIELDS, "device_id")

TRANSACTIONS = pa.schema(
    [
        ("transaction_id", pa.string()),
        ("event_time", TIME),
        ("amount", pa.float64()),
        *((name, pa.string()) for name in TEXT_FIELDS),
        ("lat", pa.float64()),
        ("lon", pa.float64()),
        ("attributes", ATTRIBUTES),
    ]
)
LABELS = pa.schema(
    [
        ("transaction_id", pa.string()),
        ("is_fraud", pa.bool_()),
        ("reported_at", TIME),
        ("source", pa.string()),
    ]
)
# A row of a file: a transaction, and what became known about it later.
ROWS = TRANSACTIONS.append(LABELS.field("is_fraud")).append(LABELS.field("reported_at"))


def to_numpy(column: pa.Array | pa.ChunkedArray) -> Array:
    """The column in NumPy, with NaN for a missing number."""
    return column.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> Array:
    """Which texts contain a match of the regular expression. A null does not."""
    return to_numpy(pc.match_substring_regex(texts, pattern).fill_null(False))


def times_ms(rows: pa.RecordBatch | pa.Table, name: str = "event_time") -> Array:
    return to_numpy(rows[name]).view(np.int64)


def with_columns(batch: pa.RecordBatch, columns: Mapping[str, pa.Array | Array]) -> pa.RecordBatch:
    """Appends the columns."""
    return pa.RecordBatch.from_arrays([*batch.columns, *columns.values()], names=[*batch.schema.names, *columns])


def with_column(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    """Replaces the column of this name."""
    return batch.set_column(batch.schema.get_field_index(name), batch.schema.field(name), column)


def one_batch(table: pa.Table) -> pa.RecordBatch:
    arrays = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)


def batch_with_nulls(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """A batch of the schema, in which the columns not given are missing throughout."""
    length = len(next(iter(columns.values())))
    arrays = [columns.get(field.name, pa.nulls(length, field.type)) for field in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def slices(batch: pa.RecordBatch, rows: int) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def pack_attributes(columns: Mapping[str, Array], length: int) -> pa.Array:
    """Builds a map for each row from a column for each name, leaving out missing values."""
    if not columns:
        return pa.nulls(length, ATTRIBUTES)
    values = np.column_stack(list(columns.values())).astype(np.float64)
    rows, indices = np.nonzero(present := np.isfinite(values))
    return to_attributes(rows, pa.array(list(columns), pa.string()).take(indices), values[present], length)


def attribute_entries(attributes: pa.Array) -> tuple[Array, pa.Array, Array]:
    """Returns the row, name and value of every entry in a column of attributes."""
    offsets = to_numpy(attributes.offsets)
    entries = attributes.values.slice(offsets[0], offsets[-1] - offsets[0])
    rows = np.repeat(np.arange(len(attributes)), np.diff(offsets))
    return rows, entries.field(0), to_numpy(entries.field(1))


def to_attributes(rows: Array, names: pa.Array, values: Any, length: int, is_null: Any = None) -> pa.Array:
    """Builds `length` maps from entries in row order. It is the inverse of `attribute_entries`."""
    offsets = pa.array(np.searchsorted(rows, np.arange(length + 1)), pa.int32())
    return pa.MapArray.from_arrays(offsets, names, values, ATTRIBUTES, mask=is_null)


def unpack_attributes(attributes: pa.Array, names: Sequence[str]) -> Array:
    """Returns a matrix with a row for each name, matched without regard to case and punctuation."""
    rows, keys, values = attribute_entries(attributes)
    wanted = pa.array(names, pa.string())
    found = [pc.index_in(keys, wanted)]
    if found[0].null_count:
        distinct = keys.dictionary_encode()
        found.append(pc.index_in(_folded(distinct.dictionary), _folded(wanted)).take(distinct.indices))
    unpacked = np.full((len(names) + 1, len(attributes)), np.nan)
    # The exact spelling is written last, so that it wins.
    for positions in reversed(found):
        unpacked[to_numpy(positions.fill_null(len(names))), rows] = values
    return unpacked[:-1]


def _folded(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(names), r"[^\pL\pN]", "")
