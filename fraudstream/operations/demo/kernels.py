"""Fills Numba's cache from a second process, while the demo's own is busy with its imports and the features."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, Popen


@contextmanager
def compile_in_background() -> Iterator[Popen[bytes]]:
    with Popen([sys.executable, "-m", __name__], stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


def compile_kernels() -> None:
    """Compiles the searches for card numbers, and the kernels that score and explain trees."""
    import numpy as np

    from fraudstream_core.pan.card_numbers import compile_searches
    from fraudstream_scorer.inference.ensembles import Boosted
    from fraudstream_scorer.inference.trees import LEAF, Trees

    compile_searches()
    roots, left, feature = (np.array(values, np.int32) for values in ([0, 1], [LEAF], [0]))
    one_leaf = Boosted(Trees(roots, left, feature, np.zeros(1, np.float32), np.zeros(1, np.uint8), np.ones(1), 0.0), 1)
    # Small and large batches have a kernel each.
    for rows in (1, 1_000):
        one_leaf.margins(np.zeros((1, rows), np.float32))
    one_leaf.contributions(np.zeros((1, 1), np.float32))


if __name__ == "__main__":
    compile_kernels()
