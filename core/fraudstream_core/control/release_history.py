"""The releases so far, and what a rollback goes back to."""

from collections.abc import Iterable
from dataclasses import dataclass

from fraudstream_schemas.control import Release

KEPT_RELEASES, KEPT_PREDECESSORS = 50, 10


@dataclass(frozen=True)
class ReleaseHistory:
    # Oldest first.
    releases: tuple[Release, ...] = ()
    pinned: bool = False

    @property
    def live(self) -> Release | None:
        return self.releases[-1] if self.releases else None

    @property
    def predecessor(self) -> Release | None:
        """The last release of the model that the live one replaced."""
        lineage = _lineage(self.releases)
        return lineage[-2] if len(lineage) > 1 else None

    def retained(self) -> list[Release]:
        """The latest releases, and of the earlier ones those that a rollback may need."""
        earlier, latest = self.releases[:-KEPT_RELEASES], self.releases[-KEPT_RELEASES:]
        return [*_lineage(earlier)[-KEPT_PREDECESSORS:], *latest]


def _lineage(releases: Iterable[Release]) -> list[Release]:
    """The last release of each model that has been live and was not rolled back, oldest first."""
    lineage: list[Release] = []
    for release in releases:
        if release.model in (models := [each.model for each in lineage]):
            index = models.index(release.model)
            del lineage[index : None if release.rollback else index + 1]
        lineage.append(release)
    return lineage
