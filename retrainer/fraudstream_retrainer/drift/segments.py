"""Splits traffic into segments, since a new kind of fraud stands out in its segment before it does overall."""

import numpy as np
import pyarrow as pa

from fraudstream_core.hashing import ABSENT, field_fingerprints
from fraudstream_schemas.columns import Array, times_ms, to_numpy
from fraudstream_schemas.time import DAY_MS, HOUR_MS

_TEXT_FIELDS = ("category", "channel", "country")
_BLOCK_HOURS = 4
NO_SEGMENT = 0


def segment_codes(rows: pa.Table) -> Array:
    """Returns each row's segment code in each dimension: category, channel, country, time of day and amount."""
    hashes = (field_fingerprints(rows, name) for name in _TEXT_FIELDS)
    texts = [np.where(each == ABSENT, NO_SEGMENT, each % 32_749 + 1) for each in hashes]
    return np.array([*texts, 1 + _hour_blocks(times_ms(rows)), 1 + _octaves(to_numpy(rows["amount"]))], np.int16)


def segment_names(row: pa.RecordBatch) -> list[str]:
    """Describes the segments of one row, in the order of `segment_codes`."""
    hour, octave = _BLOCK_HOURS * int(_hour_blocks(times_ms(row))[0]), int(_octaves(to_numpy(row["amount"]))[0])
    return [
        *(f"with the {name} {row[name][0].as_py()!r}" for name in _TEXT_FIELDS),
        f"from {hour:02}:00 to {hour + _BLOCK_HOURS:02}:00 UTC",
        f"for amounts from {2**octave // 2:,} to {2**octave:,}",
    ]


def _hour_blocks(times: Array) -> Array:
    return times % DAY_MS // (_BLOCK_HOURS * HOUR_MS)


def _octaves(amounts: Array) -> Array:
    return np.frexp(np.maximum(amounts, 0.5))[1]
