"""Counts trainings that killed the process, so that one which always does cannot stop the day from closing."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fraudstream_core.atomic import write_atomically
from fraudstream_retrainer.training.dataset import CannotTrain

# More than one, since a deployment or a lost machine may end a healthy training too.
MAX_ATTEMPTS = 3


@contextmanager
def counted_attempt(count_file: Path) -> Iterator[None]:
    """Counts the attempt in a file that only a crash leaves behind. Raises `CannotTrain` after `MAX_ATTEMPTS`."""
    unfinished = int(count_file.read_bytes()) if count_file.exists() else 0
    try:
        if unfinished >= MAX_ATTEMPTS:
            raise CannotTrain(
                f"The retrainer ended {unfinished} times in a row while it trained, perhaps for lack of memory. "
                "Give it more, or lower training.max_genuine_rows."
            )
        write_atomically(count_file, b"%d" % (unfinished + 1))
        yield
    finally:
        count_file.unlink(missing_ok=True)
