"""The scorer as a Kafka processor."""

from fraudstream_scorer.model.releases import Releases


def compile_scorer(releases: Releases) -> None:
    """Loading a model has scored its check rows, which leaves the reasons."""
    if latest := releases.latest():
        latest.model.contributions(latest.model.check_matrix)
