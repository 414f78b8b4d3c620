"""Events as Arrow columns, the form in which every stage takes them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fraudstream_schemas.events import KINDS

Array = NDArray[Any]

TIME = pa.timestamp("ms", "UTC")
ATTRIBUTES = pa.map_(pa.string(), pa.float64())
TEXTS = pa.map_(pa.string(), pa.string())
# Begins an attribute's name wherever it stands among fields, as in `attributes.V1`.
ATTRIBUTE_PREFIX = "attributes."
# The text fields that are compared without regard to case, unlike ids.
KEYWORD_FIELDS = ("category", "channel", "country", "currency")
TEXT_FIELDS = ("card_id", "merchant_id", *KEYWORD_FIELDS, "device_id")
# The codes of `kind_codes`, in the order of `KINDS`.
PURCHASE, PREAUTHORISATION, REVERSAL, REFUND = range(len(KINDS))

TRANSACTIONS = pa.schema(
    [
        ("transaction_id", pa.string()),
        ("event_time", TIME),
        ("amount", pa.float64()),
        *((name, pa.string()) for name in TEXT_FIELDS),
        ("lat", pa.float64()),
        ("lon", pa.float64()),
        ("attributes", ATTRIBUTES),
        ("kind", pa.string()),
        ("outcome", pa.string()),
        ("original_id", pa.string()),
        ("bin", pa.string()),
        ("texts", TEXTS),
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


def with_new_fields(rows: pa.RecordBatch | pa.Table, known: Collection[str]) -> Any:
    """Adds as nulls the fields of a transaction that are not `known`, to rows that were stored before those existed."""
    for index, field in enumerate(TRANSACTIONS):
        if field.name not in known and index <= rows.num_columns:
            rows = rows.add_column(index, field, pa.nulls(len(rows), field.type))
    return rows


def kind_codes(batch: pa.RecordBatch) -> Array:
    """Returns each row's kind as an index into `KINDS`. No kind means a purchase, and a negative one is a refund."""
    codes = np.full(len(batch), PURCHASE, np.int8)
    if batch["kind"].null_count < len(batch):
        codes[:] = to_numpy(pc.index_in(batch["kind"], pa.array(KINDS)).fill_null(PURCHASE))
    codes[(codes == PURCHASE) & (to_numpy(batch["amount"]) < 0)] = REFUND
    return codes


def is_declined(batch: pa.RecordBatch) -> Array:
    """Returns which rows the issuer declined."""
    if batch["outcome"].null_count == len(batch):
        return np.zeros(len(batch), bool)
    return to_numpy(pc.equal(batch["outcome"], "declined").fill_null(False))


def slices(batch: pa.RecordBatch, rows: int) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def pack_attributes(columns: Mapping[str, Array], length: int) -> pa.Array:
    """Builds a map for each row from a column for each name, leaving out missing values."""
    if not columns:
        return pa.nulls(length, ATTRIBUTES)
    values = np.column_stack(list(columns.values())).astype(np.float64)
    rows, indices = np.nonzero(present := np.isfinite(values))
    return to_attributes(rows, pa.array(list(columns), pa.string()).take(indices), values[present], length)


def map_entries(maps: pa.Array) -> tuple[Array, pa.Array, pa.Array]:
    """Returns the row, name and value of every entry in a column of numeric or text attributes."""
    offsets = to_numpy(maps.offsets)
    entries = maps.values.slice(offsets[0], offsets[-1] - offsets[0])
    return np.repeat(np.arange(len(maps)), np.diff(offsets)), entries.field(0), entries.field(1)


def attribute_entries(attributes: pa.Array) -> tuple[Array, pa.Array, Array]:
    """Returns what `map_entries` does for numeric attributes, with their values in NumPy."""
    rows, names, values = map_entries(attributes)
    return rows, names, to_numpy(values)


def to_attributes(rows: Array, names: pa.Array, values: Any, length: int, is_null: Any = None) -> pa.Array:
    """Builds `length` maps from entries in row order, as `map_entries` gives them. An empty map of texts is null."""
    offsets = pa.array(np.searchsorted(rows, np.arange(length + 1)), pa.int32())
    if isinstance(values, pa.StringArray):
        return pa.MapArray.from_arrays(offsets, names, values, TEXTS, mask=pc.equal(offsets[1:], offsets[:-1]))
    return pa.MapArray.from_arrays(offsets, names, values, ATTRIBUTES, mask=is_null)


def pack_texts(columns: Mapping[str, pa.Array], length: int) -> pa.Array:
    """Builds a map for each row from a text column for each name, leaving out nulls."""
    if not (columns := {name: column for name, column in columns.items() if column.null_count < length}):
        return pa.nulls(length, TEXTS)
    present = np.column_stack([to_numpy(column.is_valid()) for column in columns.values()])
    rows, indices = np.nonzero(present)
    values = pa.concat_arrays(list(columns.values())).take(indices * length + rows)
    names = pa.array(list(columns), pa.string()).take(indices)
    return to_attributes(rows, names, values, length)


def unpack_attributes(attributes: pa.Array, names: Sequence[str]) -> Array:
    """Returns a matrix with a row for each name, matched without regard to case and punctuation."""
    rows, keys, values = attribute_entries(attributes)
    return _unpacked(rows, keys, values, names, np.full((len(names) + 1, len(attributes)), np.nan))


def unpack_texts(batch: pa.RecordBatch, names: Sequence[str]) -> list[pa.Array]:
    """Returns each named attribute as text, matched as in `unpack_attributes`. A number is spelt as `17` or `1.5`."""
    columns = [pa.nulls(len(batch), pa.string())] * len(names)
    if batch["texts"].null_count < len(batch):
        rows, keys, values = map_entries(batch["texts"])
        found = _unpacked(rows, keys, np.arange(len(rows)), names, np.full((len(names) + 1, len(batch)), -1))
        columns = [values.take(pa.array(entries, mask=entries < 0)) for entries in found]
    if batch["attributes"].null_count < len(batch) and any(column.null_count for column in columns):
        numbers = unpack_attributes(batch["attributes"], names)
        columns = [_or_numbers(*pair) for pair in zip(columns, numbers, strict=True)]
    return columns


def text_attribute(batch: pa.RecordBatch, name: str) -> pa.Array:
    return unpack_texts(batch, [name])[0]


def _or_numbers(texts: pa.Array, numbers: Array) -> pa.Array:
    if not (known := np.isfinite(numbers)).any():
        return texts
    whole = known & (np.abs(numbers) < 2.0**63) & (numbers == np.rint(numbers))
    integers = pa.array(np.where(whole, numbers, 0).astype(np.int64), mask=~whole)
    others = pa.array(numbers, mask=whole | ~known)
    return pc.coalesce(texts, integers.cast(pa.string()), others.cast(pa.string()))


def _unpacked(rows: Array, keys: pa.Array, values: Array, names: Sequence[str], matrix: Array) -> Array:
    """Writes each entry's value to its name's row of the matrix, whose last row takes those that are not wanted."""
    wanted = pa.array(names, pa.string())
    found = [pc.index_in(keys, wanted)]
    if found[0].null_count:
        distinct = keys.dictionary_encode()
        found.append(pc.index_in(_folded(distinct.dictionary), _folded(wanted)).take(distinct.indices))
    # The exact spelling is written last, so that it wins.
    for positions in reversed(found):
        matrix[to_numpy(positions.fill_null(len(names))), rows] = values
    return matrix[:-1]


def _folded(names: pa.Array) -> pa.Array:
    # The pattern is compiled at each call, which takes milliseconds if it has Unicode's classes.
    others = r"[^\pL\pN]" if pc.string_is_ascii(names).false_count else "[^a-z0-9]"
    return pc.replace_substring_regex(pc.utf8_lower(names), others, "")
