"""Promotions, rollbacks and pins made by hand. Such a release applies to every record scored after it arrives."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import cache
from itertools import count

from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_core.control.index import ControlIndex
from fraudstream_core.control.records import control_records, read_index, tombstones
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import OutputBatch
from fraudstream_core.kafka.transport import Fenced, Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.fraud_history.snapshot import has_same_key
from fraudstream_schemas.control import (
    Chunk,
    ControlRecord,
    FraudReports,
    HistoryRecord,
    Pin,
    Release,
    Thresholds,
    to_chunks,
)
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.limits import CLOCK_SKEW_MS, MAX_AHEAD_MS
from fraudstream_schemas.time import to_ms, wall_clock_ms
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.model import Model
from fraudstream_scorer.model.releases import require_features
from fraudstream_scorer.service import read_bundle

log = logging.getLogger(__name__)

_ATTEMPTS = 10


class LiveModelChanged(BadBundle):
    pass


def release_lock(kafka: Transport) -> AbstractContextManager[Committer]:
    """A committer for changing releases or the pin. Take it, then read the topic, then commit with it.

    All share one transactional id, so taking it fences anyone who read earlier and has yet to commit.
    """
    return closing(Committer(kafka, kafka.group("releases")))


def release_history(kafka: Transport, registry: ModelRegistry) -> ReleaseHistory:
    index = read_index(kafka)
    return replace(index.history(), pinned=True) if _stored_pin(index, registry) else index.history()


def promote(kafka: Transport[AggregatorSettings], registry: ModelRegistry, version: str, why: str) -> ReleaseHistory:
    return _change(kafka, registry, _promotion(kafka, registry, version, why))


def roll_back(
    kafka: Transport[AggregatorSettings], registry: ModelRegistry, why: str, from_release: str | None = None
) -> ReleaseHistory:
    """Brings back the model that the live one replaced, with the thresholds that it last had.

    `from_release` is the id of the release that the person saw as live.
    """
    seen = read_index(kafka).history()
    if from_release is not None and not (seen.live and seen.live.id == from_release):
        raise LiveModelChanged("The live model has changed meanwhile. Look again before you roll back.")
    if (earlier := seen.predecessor) is None:
        raise BadBundle("No earlier model has been live, so there is none to roll back to")
    bundle = read_bundle(kafka, earlier)
    records = _release(kafka, bundle, earlier.thresholds, f"rolled back: {why}", rollback=True)
    return _change(kafka, registry, lambda index: records)


def pin(kafka: Transport[AggregatorSettings], registry: ModelRegistry, version: str | None, why: str) -> ReleaseHistory:
    """Keeps a model in place until it is unpinned: `version`, or else the one that is live as this begins."""
    live = read_index(kafka).history().live
    if not (pinned := version or (live and live.model)):
        raise BadBundle("No model is live, so name the one to pin; `fraudstream models` lists them")
    promotion = cache(lambda: _promotion(kafka, registry, pinned, why))

    def change(index: ControlIndex) -> list[ControlRecord]:
        now_live = index.history().live
        return [*([] if now_live and now_live.model == pinned else promotion()(index)), Pin(True)]

    return _change(kafka, registry, change)


def unpin(kafka: Transport[AggregatorSettings], registry: ModelRegistry) -> ReleaseHistory:
    return _change(kafka, registry, lambda index: [Pin(False)])


def tidy_releases(kafka: Transport[AggregatorSettings], registry: ModelRegistry) -> None:
    """Migrates a legacy pin file to the control topic, and tombstones the records that nothing needs."""
    _change(kafka, registry, lambda index: [])


def _promotion(
    kafka: Transport[AggregatorSettings], registry: ModelRegistry, version: str, why: str
) -> Callable[[ControlIndex], list[ControlRecord]]:
    released = {each.model: each for each in read_index(kafka).history().releases}
    if version in released and not registry.is_available(version):
        bundle, snapshot = read_bundle(kafka, released[version]), []
    else:
        bundle, snapshot = registry.bundle(version), registry.merchant_risk(version)
    records = _release(kafka, bundle, bundle.manifest.thresholds, why)
    # A model's seed has tokens, which must be the ones that the workers make.
    checked_tokens(kafka).check_key()
    if not has_same_key(snapshot, EntityKeys(checked_tokens(kafka).entity_secret)):
        log.warning("%s was trained under another card key, so its fraud history comes from the archive.", version)
        snapshot = []

    def change(index: ControlIndex) -> list[ControlRecord]:
        return [*newer_than_topic(snapshot, index, wall_clock_ms() + CLOCK_SKEW_MS), *records]

    return change


def _release(
    kafka: Transport[AggregatorSettings], bundle: Bundle, thresholds: Thresholds, why: str, rollback: bool = False
) -> list[ControlRecord]:
    require_features(model := Model(bundle), kafka.settings.feature_set)
    if to_ms(as_of := bundle.manifest.training.as_of) > wall_clock_ms() + MAX_AHEAD_MS:
        raise BadBundle(f"The model {bundle.version} was trained on payments dated {as_of:%Y-%m-%d}, in the future")
    release = Release(secrets.token_hex(4), bundle.version, thresholds, None, why, rollback, model.features.request())
    return [*to_chunks(release.blob, bundle.zipped()), release]


def _change(
    kafka: Transport[AggregatorSettings], registry: ModelRegistry, change: Callable[[ControlIndex], list[ControlRecord]]
) -> ReleaseHistory:
    """Commits a change, and tries again if the retrainer or another person comes between."""
    for attempt in count(1):
        try:
            with release_lock(kafka) as committer:
                index, output, now_ms = read_index(kafka), OutputBatch(), wall_clock_ms()
                keys = [*index.retired_keys(now_ms), *index.expired_keys(now_ms)]
                output.add(tombstones(kafka, keys))
                output.add(control_records(kafka, [*_stored_pin(index, registry), *change(index)]))
                if output:
                    committer.commit(output)
                    committer.wait()
            break
        except Fenced:
            if attempt == _ATTEMPTS:
                raise
            time.sleep(secrets.randbelow(200 * attempt) / 1000)
    registry.pin_file.unlink(missing_ok=True)
    history = read_index(kafka).history()
    copy_to_home(kafka, registry, history)
    return history


def copy_to_home(kafka: Transport, registry: ModelRegistry, history: ReleaseHistory) -> None:
    """Copies the live bundle and the releases to the registry, for commands like `score` that need no servers."""
    if history.live and not registry.has_bundle(history.live.model):
        with suppress(BadBundle):  # Whoever loads the release says that it is damaged.
            registry.save_if_missing(read_bundle(kafka, history.live))
    registry.cache_history(history)


def _stored_pin(index: ControlIndex, registry: ModelRegistry) -> list[Pin]:
    """The pin of version 0.1.0's pin file, which counts until the topic has a pin record."""
    return [record for record in [Pin(True)] if record.key not in index and registry.pin_file.exists()]


def newer_than_topic(snapshot: list[ControlRecord], index: ControlIndex, latest_ms: int) -> list[ControlRecord]:
    """Returns the snapshot's records, with their chunks, of which the topic has no version as new."""
    blobs = set()
    for record in snapshot:
        if isinstance(record, HistoryRecord):
            published = index.report_versions() if isinstance(record, FraudReports) else index.outcome_versions()
            newest_ms = to_ms(published[-1].effective_from) if published else -1
            if newest_ms < to_ms(record.effective_from) <= latest_ms:
                blobs.add(record.blob)
    return [each for each in snapshot if isinstance(each, Chunk | HistoryRecord) and each.blob in blobs]
