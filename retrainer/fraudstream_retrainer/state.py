"""What the retrainer must remember from one day to the next. The journal keeps it across a restart."""

from msgspec import Struct

from fraudstream_schemas.control import Thresholds
from fraudstream_schemas.time import DAY_MS


class ExcludedRange(Struct):
    """Days from a broken field to the time when the last window has forgotten it."""

    start_ms: int
    end_ms: int


class Probation(Struct):
    """A promoted model, and what to go back to should it prove worse."""

    model: str
    predecessor: str
    thresholds: Thresholds
    until_ms: int


class RetrainerState(Struct):
    closed_until_ms: int = 0
    attempted_at_ms: int = 0
    days_drifted: int = 0
    # Whether that is long enough for an alarm.
    inputs_drifted: bool = False
    broken_days: list[int] = []
    spoilt: list[ExcludedRange] = []
    labels_stopped_at_ms: int = 0
    fraud_changed_at_ms: int = 0
    fraud_change: str = ""
    # When the retrainings that answer the change are due.
    answers_due_ms: list[int] = []
    probation: Probation | None = None

    def rewind(self, time_ms: int) -> None:
        """Forgets whatever was concluded from days after this time."""
        self.closed_until_ms, self.attempted_at_ms = time_ms, min(self.attempted_at_ms, time_ms)
        self.broken_days = [day for day in self.broken_days if day + DAY_MS <= time_ms]
        self.spoilt = [span for span in self.spoilt if span.start_ms + DAY_MS <= time_ms]
        if self.labels_stopped_at_ms > time_ms:
            self.labels_stopped_at_ms = 0
        if self.fraud_changed_at_ms > time_ms:
            self.fraud_changed_at_ms, self.fraud_change, self.answers_due_ms = 0, "", []

    @property
    def repaired_at_ms(self) -> int:
        """The end of the last day with a broken field."""
        return max(self.broken_days, default=-DAY_MS) + DAY_MS

    @property
    def spoilt_until_ms(self) -> int:
        return max((span.end_ms for span in self.spoilt), default=0)
