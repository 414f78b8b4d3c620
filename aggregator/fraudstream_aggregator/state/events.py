"""Encodes a batch of transactions as the integers that the window kernel takes."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.state import layout
from fraudstream_core.hashing import ABSENT, field_fingerprints, fingerprints, mix, read_only
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import Array, attribute_entries, times_ms, to_numpy

# The first five are in the order of their rows in `narrow`. The currency only goes into the record's fingerprint.
_TEXT_FIELDS = ("merchant_id", "category", "channel", "country", "device_id", "currency")


class Events(NamedTuple):
    """A batch's `wide` and `narrow` arrays, as `layout` defines them, and its merchants' 64-bit fingerprints."""

    wide: Array
    narrow: Array
    merchants: Array

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "Events":
        wide = np.empty((layout.WIDE_FIELDS, len(batch)), np.int64)
        wide[layout.TIME] = times_ms(batch)
        wide[layout.AMOUNT] = np.rint(to_numpy(batch["amount"]) * layout.AMOUNT_SCALE)
        wide[layout.ID] = fingerprints(batch["transaction_id"])
        texts = np.stack([field_fingerprints(batch, name) for name in _TEXT_FIELDS])
        coordinates = np.stack([to_numpy(batch["lat"]), to_numpy(batch["lon"])])
        return cls(wide, _narrow(wide, texts, coordinates, _attribute_fingerprints(batch)), texts[0])


def _attribute_fingerprints(batch: pa.RecordBatch) -> Array:
    if batch["attributes"].null_count == len(batch):
        return np.zeros(len(batch), np.int64)
    rows, names, values = attribute_entries(batch["attributes"])
    return _sum_entries(rows, fingerprints(names), read_only(values), len(batch))


@kernel
def _sum_entries(rows: Array, names: Array, values: Array, length: int) -> Array:
    """Returns each row's sum of its attributes' hashes, in which their order does not matter."""
    sums, bits = np.zeros(length, np.int64), values.view(np.int64)
    for entry, row in enumerate(rows):
        if not np.isnan(values[entry]):
            sums[row] += mix(names[entry] ^ bits[entry])
    return sums


@kernel
def _narrow(wide: Array, texts: Array, coordinates: Array, attributes: Array) -> Array:
    narrow = np.empty((layout.NARROW_FIELDS, wide.shape[1]), np.int32)
    for row in range(wide.shape[1]):
        located = not (np.isnan(coordinates[0, row]) or np.isnan(coordinates[1, row]))
        for axis in range(2):
            degrees = round(coordinates[axis, row] * layout.DEGREE_SCALE) if located else layout.NO_COORDINATE
            narrow[layout.LAT + axis, row] = degrees
        for field in range(layout.MERCHANT, layout.LAT):
            text = texts[field - layout.MERCHANT, row]
            narrow[field, row] = ABSENT if text == ABSENT else (text >> 32) or 1

        content = mix(attributes[row] + wide[layout.TIME, row])
        content = mix(content + wide[layout.AMOUNT, row])
        content = mix(content + (narrow[layout.LAT, row] << 32) + narrow[layout.LON, row])
        for text in texts[:, row]:
            content = mix(content + text)
        narrow[layout.CONTENT, row] = content >> 32
    return narrow
