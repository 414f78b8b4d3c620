"""Rows with a known signal, for the models' tests."""

import numpy as np

from fraudstream_retrainer.training.dataset import Dataset


def drawn(count, seed, noise=3, shuffled=False):
    """Frauds are high in `up` and low in `down`, and more often lack `gappy`. The other inputs say nothing."""
    rng = np.random.default_rng(seed)
    names = ["up", "down", "gappy", *(f"noise{number}" for number in range(noise))]
    is_fraud, matrix = rng.random(count) < 0.04, rng.normal(size=(len(names), count))
    matrix[0] = 100 + 30 * (matrix[0] + 2.5 * is_fraud)
    matrix[1] -= 2.5 * is_fraud
    matrix[2, rng.random(count) < np.where(is_fraud, 0.4, 0.1)] = np.nan
    labels = rng.permutation(is_fraud) if shuffled else is_fraud
    return Dataset(names, matrix.astype(np.float32), labels, np.ones(count), np.arange(count) * 1_000)
