"""Ids for a file that has none. They come from a row's content, never from its place or spelling."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_core.pan.card_numbers import holds_number
from fraudstream_producer.files.spool import Batches
from fraudstream_schemas.columns import TEXT_FIELDS, Array, attribute_entries, times_ms, to_numpy


def contents(rows: pa.RecordBatch) -> Array:
    """A fingerprint of each transaction. Attributes count only where no card tells two payments apart."""
    cardless = to_numpy(rows["card_id"].is_null())
    owners, names, values = attribute_entries(rows["attributes"].filter(cardless))
    # In single precision, which is how Parquet files often hold them, and summed, so in any order.
    with np.errstate(over="ignore"):
        entries = _combined(fingerprints(names), (values + 0.0).astype(np.float32).view(np.int32))
    signals = np.zeros(len(rows), np.int64)
    np.add.at(signals, np.flatnonzero(cardless)[owners], entries)
    thousandths = np.rint(to_numpy(rows["amount"]) * 1000).astype(np.int64)
    return _combined(times_ms(rows), thousandths, signals, *(fingerprints(rows[name]) for name in TEXT_FIELDS))


def naming(batches: Batches, prints: Array) -> Batches:
    """`prints` has the `contents` of every row. The second of two identical rows ends in `-2`."""
    copies = _copy_numbers(prints)

    def named() -> Iterator[pa.RecordBatch]:
        start = 0
        for rows in batches():
            here = slice(start, start := start + len(rows))
            digits = _binary(prints[here].astype(">i8").tobytes().hex().encode(), len(rows)).cast(pa.string())
            # One in many thousands looks like a card number by chance, and would be replaced as one.
            digits = pc.if_else(holds_number(digits), pc.binary_replace_slice(digits, 8, 8, "x"), digits)
            suffixes = pa.array(copies[here], mask=copies[here] == 1).cast(pa.string())
            ids = pc.binary_join_element_wise("tx", digits, suffixes, "-", null_handling="skip")
            yield rows.set_column(0, "transaction_id", ids)

    return named


def _copy_numbers(prints: Array) -> Array:
    order = np.argsort(prints, kind="stable")
    places = np.arange(len(order), dtype=np.int32)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.diff(prints[order]) != 0
    copies = np.empty_like(places)
    copies[order] = places - np.maximum.accumulate(places * is_first) + 1
    return copies


def _combined(*columns: Array) -> Array:
    table = np.column_stack(columns).astype("<i8")
    return fingerprints(_binary(table.tobytes(), len(table)))


def _binary(data: bytes, count: int) -> pa.Array:
    """The data in so many pieces of one length."""
    ends = np.arange(count + 1, dtype=np.int32) * (len(data) // max(count, 1))
    return pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(ends), pa.py_buffer(data)])
