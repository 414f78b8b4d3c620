"""The population stability index, over quantile bins and a bin for missing values."""

import numpy as np

from fraudstream_schemas.columns import Array
from fraudstream_scorer.model.bundle import Histogram

SCORE = "score"
_BINS = 10
# Stands in for an empty bin, which would make the index infinite.
_FLOOR = 1e-4


def reference_histogram(values: Array) -> Histogram:
    present = np.sort(values[~np.isnan(values)])
    edges = np.empty(0)
    if len(present):
        quantiles = present[np.arange(1, _BINS) * (len(present) - 1) // _BINS]
        # An edge just under the lowest quantile as well, so that a constant's fall is seen like its rise.
        edges = np.unique(np.r_[quantiles, np.nextafter(quantiles[0], quantiles.dtype.type(-np.inf))])
    return Histogram(edges.tolist(), (bin_counts(values, edges.tolist()) / len(values)).tolist())


def bin_counts(values: Array, edges: list[float]) -> Array:
    """A value on an edge is in the bin below it. Sorting is several times faster than a search for each value."""
    ends = np.searchsorted(np.sort(values), [*edges, np.inf], side="right")
    return np.diff(np.concatenate([[0], ends, [len(values)]]))


def psi(reference: Histogram, counts: Array) -> float:
    expected, actual = np.maximum(reference.shares, _FLOOR), np.maximum(counts / counts.sum(), _FLOOR)
    return float(np.sum((actual - expected) * np.log(actual / expected)))
