"""Splits traffic into segments, since a new kind of fraud stands out in its segment before it does overall."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.entities import Entity, field_values
from fraudstream_core.hashing import ABSENT, field_fingerprints, fingerprints
from fraudstream_schemas.columns import TEXT_FIELDS, Array, one_batch, times_ms, to_numpy
from fraudstream_schemas.time import DAY_MS, HOUR_MS

_TEXT_FIELDS = ("category", "channel", "country")
_BLOCK_HOURS = 4
NO_SEGMENT = 0
# Each further segment is another chance of a false alarm, and a field with many values may name a person.
_MAX_CATEGORIES, _MAX_VALUES, _MIN_ROWS_PER_VALUE = 3, 50, 20


def categories(entities: Iterable[Entity], traffic: pa.RecordBatch) -> tuple[str, ...]:
    """Returns those of the entities' attributes that have the fewest values, such as an entry mode."""
    fields = {field for each in entities for field in each.fields}.difference(TEXT_FIELDS)
    values = {name: field_values(traffic, name).drop_null() for name in sorted(fields)}
    sizes = {name: len(each.unique()) for name, each in values.items()}
    few = [
        name for name, size in sizes.items() if 1 < size <= min(_MAX_VALUES, len(values[name]) / _MIN_ROWS_PER_VALUE)
    ]
    return tuple(sorted(few, key=sizes.__getitem__)[:_MAX_CATEGORIES])


def segment_codes(rows: pa.Table, categories: tuple[str, ...]) -> Array:
    """Returns each row's segment code in each dimension: each text field and category, time of day and amount."""
    hashes = [field_fingerprints(rows, name) for name in _TEXT_FIELDS]
    if categories:
        batch = one_batch(rows.select(["attributes", "texts", "bin", "kind", "outcome"]))
        hashes += [fingerprints(field_values(batch, name)) for name in categories]
    texts = [np.where(each == ABSENT, NO_SEGMENT, each % 32_749 + 1) for each in hashes]
    return np.array([*texts, 1 + _hour_blocks(times_ms(rows)), 1 + _octaves(to_numpy(rows["amount"]))], np.int16)


def segment_names(row: pa.RecordBatch, categories: tuple[str, ...]) -> list[str]:
    """Describes the segments of one row, in the order of `segment_codes`."""
    hour, octave = _BLOCK_HOURS * int(_hour_blocks(times_ms(row))[0]), int(_octaves(to_numpy(row["amount"]))[0])
    return [
        *(f"with the {name} {row[name][0].as_py()!r}" for name in _TEXT_FIELDS),
        *(f"with the {name} {field_values(row, name)[0].as_py()!r}" for name in categories),
        f"from {hour:02}:00 to {hour + _BLOCK_HOURS:02}:00 UTC",
        f"for amounts from {2**octave // 2:,} to {2**octave:,}",
    ]


def _hour_blocks(times: Array) -> Array:
    return times % DAY_MS // (_BLOCK_HOURS * HOUR_MS)


def _octaves(amounts: Array) -> Array:
    return np.frexp(np.maximum(amounts, 0.5))[1]
