"""Makes transaction ids for a file that has none, from each row's content and not its position or formatting."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_core.pan.card_numbers import holds_number
from fraudstream_producer.files.spool import Batches
from fraudstream_schemas.columns import TEXT_FIELDS, Array, attribute_entries, times_ms, to_numpy


def content_hashes(rows: pa.RecordBatch) -> Array:
    """Hashes each transaction. Attributes count only in rows without a card to tell two payments apart."""
    cardless = to_numpy(rows["card_id"].is_null())
    entry_rows, names, values = attribute_entries(rows["attributes"].filter(cardless))
    # In single precision, which is how Parquet files often hold them, and summed, so in any order.
    with np.errstate(over="ignore"):
        entries = _hash_rows(fingerprints(names), (values + 0.0).astype(np.float32).view(np.int32))
    attribute_sums = np.zeros(len(rows), np.int64)
    np.add.at(attribute_sums, np.flatnonzero(cardless)[entry_rows], entries)
    thousandths = np.rint(to_numpy(rows["amount"]) * 1000).astype(np.int64)
    return _hash_rows(times_ms(rows), thousandths, attribute_sums, *(fingerprints(rows[name]) for name in TEXT_FIELDS))


def with_ids(batches: Batches, hashes: Array) -> Batches:
    """Gives each row an id from its entry in `hashes`. The second of two identical rows ends in `-2`."""
    copies = _occurrence_numbers(hashes)

    def identified() -> Iterator[pa.RecordBatch]:
        start = 0
        for rows in batches():
            here = slice(start, start := start + len(rows))
            digits = _split_evenly(hashes[here].astype(">i8").tobytes().hex().encode(), len(rows)).cast(pa.string())
            # One in many thousands looks like a card number by chance, and would be replaced as one.
            digits = pc.if_else(holds_number(digits), pc.binary_replace_slice(digits, 8, 8, "x"), digits)
            suffixes = pa.array(copies[here], mask=copies[here] == 1).cast(pa.string())
            ids = pc.binary_join_element_wise("tx", digits, suffixes, "-", null_handling="skip")
            yield rows.set_column(0, "transaction_id", ids)

    return identified


def _occurrence_numbers(hashes: Array) -> Array:
    order = np.argsort(hashes, kind="stable")
    indices = np.arange(len(order), dtype=np.int32)
    is_first = np.ones(len(order), bool)
    is_first[1:] = np.diff(hashes[order]) != 0
    copies = np.empty_like(indices)
    copies[order] = indices - np.maximum.accumulate(indices * is_first) + 1
    return copies


def _hash_rows(*columns: Array) -> Array:
    table = np.column_stack(columns).astype("<i8")
    return fingerprints(_split_evenly(table.tobytes(), len(table)))


def _split_evenly(data: bytes, count: int) -> pa.Array:
    ends = np.arange(count + 1, dtype=np.int32) * (len(data) // max(count, 1))
    return pa.Array.from_buffers(pa.binary(), count, [None, pa.py_buffer(ends), pa.py_buffer(data)])
