"""Tracks which release (a model with its thresholds) is in force at each event time."""

import hashlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import FeatureRequest, Release, Thresholds
from fraudstream_schemas.errors import BadBundle, FraudstreamError
from fraudstream_schemas.time import to_datetime, to_ms
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model

log = logging.getLogger(__name__)


def new_release(
    model: str,
    thresholds: Thresholds,
    effective_from_ms: int | None,
    why: str,
    rollback: bool = False,
    features: FeatureRequest | None = None,
) -> Release:
    """Returns a release whose id is a hash of its contents, so that a repeated run gives the same id."""
    digest = hashlib.sha256(repr((model, thresholds, effective_from_ms, why)).encode()).hexdigest()
    effective_from = None if effective_from_ms is None else to_datetime(effective_from_ms)
    return Release(digest[:8], model, thresholds, effective_from, why, rollback, features)


@dataclass(frozen=True)
class LoadedRelease:
    release: Release
    model: Model
    pinned: bool = False


class Releases:
    """The releases and bundles from the control topic. One thread may change them while another reads.

    A release whose bundle cannot be loaded is skipped, so the one before it stays in force.
    """

    def __init__(self, configured: FeatureSet) -> None:
        self.pinned = False
        self._configured = configured
        self._releases: tuple[Release, ...] = ()
        self._bundles: dict[str, bytes] = {}
        self._cached_model = lru_cache(maxsize=4)(self._load_model)

    def add(self, release: Release) -> None:
        self._releases = (*(each for each in self._releases if each.id != release.id), release)

    def add_bundle(self, blob: str, zipped: bytes) -> None:
        # Equal copies share their memory.
        self._bundles[blob] = next((known for known in self._bundles.values() if known == zipped), zipped)

    def remove(self, name: str) -> None:
        """Forgets the release with this key, or the bundle in this blob."""
        self._releases = tuple(each for each in self._releases if each.key != name)
        self._bundles.pop(name, None)

    def zipped_bundle(self, release: Release) -> bytes:
        return self._bundles.get(release.own_blob) or self._bundles.get(release.blob, b"")

    def latest(self) -> LoadedRelease | None:
        return next(filter(None, map(self._with_model, reversed(self._releases))), None)

    def in_force(self, times: Array) -> Iterator[tuple[LoadedRelease, Array]]:
        """Yields each release in force at these times, with its row indices. The first covers all earlier times."""
        releases, remaining = self._releases, np.arange(len(times))
        for release in reversed(releases):
            start = release.effective_from
            covered = times[remaining] >= to_ms(start) if start else np.ones(len(remaining), bool)
            if covered.any() and (candidate := self._with_model(release)):
                yield candidate, remaining[covered]
                if covered.all():
                    return
                remaining = remaining[~covered]
        if len(remaining):
            yield next(filter(None, map(self._with_model, releases))), remaining

    def _with_model(self, release: Release) -> LoadedRelease | None:
        model = self._cached_model(release.model, self.zipped_bundle(release))
        return LoadedRelease(release, model, self.pinned) if model else None

    def _load_model(self, version: str, zipped_bundle: bytes) -> Model | None:
        try:
            model = Model(Bundle.unzipped(version, zipped_bundle))
            require_features(model, self._configured)
        except FraudstreamError as error:
            log.error("%s. The release of %s is ignored.", str(error).rstrip("."), version)
            return None
        return model


def require_features(model: Model, configured: FeatureSet) -> None:
    """Raises `BadBundle` unless workers with these settings can compute what the model takes."""
    if too_long := [each.name for each in model.features.card_features if each.reach_ms > configured.horizon_ms]:
        raise BadBundle(
            f"The model {model.version} needs more of a card's history than is kept. "
            f"Add to features.extra: {', '.join(too_long)}"
        )
    for name, entity in model.features.entities.items():
        if (declared := configured.entities.get(name, entity)) != entity:
            raise BadBundle(
                f"The model {model.version} was trained with the entity {name} as {'+'.join(entity.fields)}, "
                f"and the settings declare it as {'+'.join(declared.fields)}"
            )
