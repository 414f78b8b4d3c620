"""Ways to cut the traffic into segments. A new kind of fraud stands out in its segment before it does in the whole."""

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT, field_fingerprints
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.time import DAY_MS, HOUR_MS

_TEXTS = ("category", "channel", "country")
_BLOCK_HOURS = 4
NO_SEGMENT = 0


def segment_codes(rows: pa.Table) -> Array:
    """For each way to cut, a small number that the rows of one segment share."""
    prints = (field_fingerprints(rows, name) for name in _TEXTS)
    texts = [np.where(each == ABSENT, NO_SEGMENT, each % 32_749 + 1) for each in prints]
    return np.array([*texts, 1 + _blocks(times_ms(rows)), 1 + _octaves(to_numpy(rows["amount"]))], np.int16)


def segment_names(row: pa.RecordBatch) -> list[str]:
    """The segments of one row, in the order of their codes."""
    hour, octave = _BLOCK_HOURS * int(_blocks(times_ms(row))[0]), int(_octaves(to_numpy(row["amount"]))[0])
    return [
        *(f"with the {name} {row[name][0].as_py()!r}" for name in _TEXTS),
        f"from {hour:02}:00 to {hour + _BLOCK_HOURS:02}:00 UTC",
        f"for amounts from {2**octave // 2:,} to {2**octave:,}",
    ]


def _blocks(times: Array) -> Array:
    return times % DAY_MS // (_BLOCK_HOURS * HOUR_MS)


def _octaves(amounts: Array) -> Array:
    return np.frexp(np.maximum(amounts, 0.5))[1]
