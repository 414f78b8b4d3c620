"""What the retrainer remembers from one day to the next, and across a restart."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from fraudstream_core.atomic import write_atomically
from fraudstream_retrainer.training.dataset import CannotTrain
from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.time import DAY_MS

# Trainings in a row that may kill the process. More than one, as a deployment or a lost machine can do that too.
MAX_ATTEMPTS = 3


class ExcludedRange(Struct):
    """Days left out of training: from a broken field until the longest feature window no longer includes it."""

    start_ms: int
    end_ms: int


class Probation(Struct):
    """A newly promoted model, and the release to roll back to if it proves worse before `until_ms`."""

    model: str
    predecessor: str
    thresholds: Thresholds
    until_ms: int


class RetrainerState(Struct, rename={"excluded_ranges": "spoilt", "retrain_due_ms": "answers_due_ms"}):
    closed_until_ms: int = 0
    attempted_at_ms: int = 0
    days_drifted: int = 0
    # Whether `days_drifted` is enough for an alarm.
    inputs_drifted: bool = False
    broken_days: list[int] = []
    excluded_ranges: list[ExcludedRange] = []
    labels_stopped_at_ms: int = 0
    fraud_changed_at_ms: int = 0
    fraud_change: str = ""
    # When the retrainings that follow a change in fraud are due.
    retrain_due_ms: list[int] = []
    probation: Probation | None = None

    def rewind(self, time_ms: int) -> None:
        """Forgets whatever was concluded from days after this time."""
        self.closed_until_ms, self.attempted_at_ms = time_ms, min(self.attempted_at_ms, time_ms)
        self.broken_days = [day for day in self.broken_days if day + DAY_MS <= time_ms]
        self.excluded_ranges = [span for span in self.excluded_ranges if span.start_ms + DAY_MS <= time_ms]
        if self.labels_stopped_at_ms > time_ms:
            self.labels_stopped_at_ms = 0
        if self.fraud_changed_at_ms > time_ms:
            self.fraud_changed_at_ms, self.fraud_change, self.retrain_due_ms = 0, "", []

    @property
    def repaired_at_ms(self) -> int:
        """The end of the last day with a broken field."""
        return max(self.broken_days, default=-DAY_MS) + DAY_MS

    @property
    def excluded_until_ms(self) -> int:
        return max((span.end_ms for span in self.excluded_ranges), default=0)


@contextmanager
def crash_loop_guard(count_file: Path) -> Iterator[None]:
    """Guards training against a crash loop: raises `CannotTrain` after `MAX_ATTEMPTS` crashes in a row."""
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
