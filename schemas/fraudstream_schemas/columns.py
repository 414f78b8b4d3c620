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
# Unlike an id, a keyword means the same in capitals.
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


def times_ms(rows: pa.RecordBatch | pa.Table, name: str = "event_time") -> Array:
    return to_numpy(rows[name]).view(np.int64)


def with_columns(batch: pa.RecordBatch, columns: Mapping[str, pa.Array | Array]) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays([*batch.columns, *columns.values()], names=[*batch.schema.names, *columns])


def one_batch(table: pa.Table) -> pa.RecordBatch:
    return pa.RecordBatch.from_arrays(
        [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns],
        schema=table.schema,
    )


def batch_with_nulls(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.RecordBatch:
    """A batch of the schema, in which the columns not given are missing throughout."""
    length = len(next(iter(columns.values())))
    arrays = [columns.get(field.name, pa.nulls(length, field.type)) for field in schema]
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


def slices(batch: pa.RecordBatch, rows: int) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def pack_attributes(columns: Mapping[str, Array], length: int) -> pa.Array:
    """One map a row, without the values that are missing."""
    if not columns:
        return pa.nulls(length, ATTRIBUTES)
    values = np.column_stack(list(columns.values())).astype(np.float64)
    present = np.isfinite(values)
    offsets = np.concatenate([[0], np.cumsum(present.sum(axis=1))]).astype(np.int32)
    keys = pa.array(list(columns), pa.string()).take(np.nonzero(present)[1])
    return pa.MapArray.from_arrays(offsets, keys, values[present], type=ATTRIBUTES)


def attribute_entries(attributes: pa.Array) -> tuple[Array, pa.Array, Array]:
    """The row, name and value of every entry."""
    offsets = to_numpy(attributes.offsets)
    entries = attributes.values.slice(offsets[0], offsets[-1] - offsets[0])
    rows = np.repeat(np.arange(len(attributes)), np.diff(offsets))
    return rows, entries.field(0), to_numpy(entries.field(1))


def unpack_attributes(attributes: pa.Array, names: Sequence[str]) -> Array:
    """A row of values for each name, however its case and punctuation are written."""
    rows, keys, values = attribute_entries(attributes)
    wanted = pa.array(names, pa.string())
    matches = [pc.index_in(keys, wanted)]
    if matches[0].null_count:
        distinct = keys.dictionary_encode()
        matches.append(pc.index_in(_folded(distinct.dictionary), _folded(wanted)).take(distinct.indices))
    unpacked = np.full((len(names) + 1, len(attributes)), np.nan)
    # The exact spelling is written last, so that it wins.
    for positions in reversed(matches):
        unpacked[to_numpy(positions.fill_null(len(names))), rows] = values
    return unpacked[:-1]


def _folded(names: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(pc.utf8_lower(names), r"[^\pL\pN]", "")


ATTRIBUTE_PREFIX = "attributes."
