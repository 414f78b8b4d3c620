"""Encodes a batch's rows as JSON events a column at a time, to the same bytes as `json.encode` gives."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_schemas.codecs.json import encode, iso_times, to_structs
from fraudstream_schemas.columns import TIME, to_numpy

# Below this many rows, an object for each costs less than the calls to Arrow do.
FEWEST_ROWS = 500
_TEXT = pa.large_string()


def encode_rows(kind: type[Any], batch: pa.RecordBatch) -> pa.Array | list[bytes]:
    """One event of the class `kind` for each row. Its fields must be texts, numbers or times, and have no defaults."""
    if len(batch) < FEWEST_ROWS:
        return encode(to_structs(kind, batch))
    pieces: list[str | pa.Array] = []
    for name in kind.__struct_fields__:
        pieces += ["," if pieces else "{", f'"{name}":', *_json_pieces(batch[name])]
    # What all rows share is joined once.
    runs = groupby([*pieces, "}"], lambda piece: isinstance(piece, str))
    parts = [part for shared, run in runs for part in (["".join(run)] if shared else run)]
    return _joined(*parts, rows=len(batch)).view(pa.large_binary())


def _json_pieces(column: pa.Array) -> Iterator[str | pa.Array]:
    """Yields texts and columns of text that, end to end, are each row's value in JSON."""
    if column.type == TIME:
        column = iso_times(column)
    if _is_constant(column):
        yield msgspec.json.encode(column[0].as_py()).decode()
    elif pa.types.is_primitive(column.type):
        values = column.to_pylist() if column.null_count else to_numpy(column).tolist()
        yield pc.split_pattern(pa.array([msgspec.json.encode(values)[1:-1]], _TEXT), ",").flatten()
    elif column.type != pa.string() or _needs_escapes(column):
        yield pa.array(encode(column.to_pylist()), _TEXT)
    elif column.null_count:
        yield _joined('"', column, '"', rows=len(column)).fill_null("null")
    else:
        yield from ('"', column, '"')


def _joined(*parts: str | pa.Array, rows: int) -> pa.Array:
    texts = [pa.scalar(part, _TEXT) if isinstance(part, str) else part.cast(_TEXT) for part in (*parts, "")]
    joined = pc.binary_join_element_wise(*texts)
    return pa.repeat(joined, rows) if isinstance(joined, pa.Scalar) else joined


def _is_constant(column: pa.Array) -> bool:
    if column.null_count:
        return column.null_count == len(column)
    # Floats are not compared, since 0.0 equals -0.0.
    return not pa.types.is_floating(column.type) and column[1:].equals(column[:-1])


def _needs_escapes(texts: pa.Array) -> bool:
    _, offsets, data = texts.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[texts.offset, texts.offset + len(texts)]]
    characters = np.frombuffer(data or b"", np.uint8)[start:stop]
    return bool(((characters < ord(" ")) | (characters == ord('"')) | (characters == ord("\\"))).any())
