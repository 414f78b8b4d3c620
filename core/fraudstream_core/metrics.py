"""How a role is doing."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class RoleHealth:
    """A role writes it, and the metrics and the health check read it."""

    # Why the role cannot work just now.
    trouble: str | None = "starting"
    counts: Counter[str] = field(default_factory=Counter)
    levels: dict[str, float] = field(default_factory=dict)
    watched: bool = False
    silent_seconds: int = 0

    def beat(self) -> None:
        """From now on, a long silence means that the role has hung."""
        self.silent_seconds, self.watched = 0, True

    def excuse(self) -> None:
        """What comes before the next beat may rightly take long."""
        self.watched = False

    @contextmanager
    def excused(self) -> Iterator[None]:
        self.excuse()
        try:
            yield
        finally:
            self.beat()
