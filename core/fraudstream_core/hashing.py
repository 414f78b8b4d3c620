"""Stable 64-bit fingerprints of text columns. They are stored, so they can never change."""

import numpy as np
import pyarrow as pa

from fraudstream_core.kernels import inlined, kernel
from fraudstream_schemas.columns import KEYWORD_FIELDS, Array

ABSENT = 0

_SAME_CASE, _LOWER_CASE = (np.frombuffer(each, np.uint8) for each in (bytes(range(256)), bytes(range(256)).lower()))


def field_fingerprints(rows: pa.RecordBatch | pa.Table, field: str) -> Array:
    return fingerprints(rows[field], any_case=field in KEYWORD_FIELDS)


def fingerprints(texts: pa.Array | pa.ChunkedArray, any_case: bool = False) -> Array:
    """Hashes each text to an int64, which is `ABSENT` where the text is missing or empty."""
    if texts.null_count == len(texts):
        return np.zeros(len(texts), np.int64)
    if isinstance(texts, pa.ChunkedArray):
        return np.concatenate([fingerprints(chunk, any_case) for chunk in texts.chunks])
    if texts.null_count:
        texts = texts.fill_null("")
    return _fingerprint(*text_buffers(texts), _LOWER_CASE if any_case else _SAME_CASE)


def text_buffers(texts: pa.Array) -> tuple[Array, Array]:
    """Returns a text column's offsets, one more than it has rows, and its bytes, for a kernel to read."""
    _, offsets, data = texts.buffers()
    # An empty array need have no buffers.
    ends = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset) if len(texts) else np.zeros(1, np.int32)
    return read_only(ends), read_only(np.frombuffer(data or b"", np.uint8))


def read_only(array: Array) -> Array:
    """Returns a read-only view, since Numba would compile a kernel again for a writable array."""
    view = array.view()
    view.flags.writeable = False
    return view


@inlined
def mix(value: int | np.uint64) -> int:
    """The SplitMix64 finaliser: every bit of the input reaches every bit of the output."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64(bits ^ (bits >> np.uint64(31)))  # type: ignore[return-value]


@kernel
def _fingerprint(ends: Array, data: Array, byte_map: Array) -> Array:
    result = np.zeros(len(ends) - 1, np.int64)
    for row in range(len(result)):
        if ends[row + 1] > ends[row]:
            state = np.uint64(0xCBF29CE484222325)  # FNV-1a
            for at in range(np.uint64(ends[row]), np.uint64(ends[row + 1])):
                state = (state ^ np.uint64(byte_map[data[at]])) * np.uint64(0x100000001B3)
            result[row] = mix(state)
    return result


@inlined
def index_in(table: Array, fingerprint: int) -> int:
    """Returns the slot that holds a fingerprint, or would, in an open-addressed table whose size is a power of two."""
    mask = len(table) - 1
    index = fingerprint & mask
    while table[index] != ABSENT and table[index] != fingerprint:
        index = (index + 1) & mask
    return index
