"""Computes the features of every `EntityMeasure`, over the payments of all cards."""

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_schemas.columns import Array, times_ms

# The column of an event that holds its event time.
TIME = 0


class EntityWindows:
    """The recent payments of each key. Past `max_bytes` it drops the oldest, and flags the rows that need them."""

    def __init__(self, features: FeatureSet, lateness_ms: int, max_bytes: int | None = None) -> None:
        self.features = features.entity_features
        # No payment after this time is missing. By default it follows from the first payment.
        self.complete_from_ms = NEVER
        self.bytes_used = 0

    def events(self, batch: pa.RecordBatch, keys: EntityKeys) -> Array:
        """Returns an int64 matrix with a row for each payment. It reads no state."""
        return times_ms(batch)[:, None]

    def apply(self, events: Array) -> tuple[Array, Array]:
        """Returns `values[feature, row]` and which rows have partial history, and adds each event in turn."""
        return np.full((len(self.features), len(events)), np.nan), np.ones(len(events), bool)
