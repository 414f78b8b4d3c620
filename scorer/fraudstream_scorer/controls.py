"""All that the fast path has learnt from the control topic."""

import logging
from collections import defaultdict

import pyarrow as pa

from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_aggregator.features.merchants import MerchantRisk
from fraudstream_core.control.index import key_of
from fraudstream_core.control.records import readable_control
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.control import (
    Chunk,
    ControlRecord,
    Lists,
    MerchantChanges,
    Pin,
    Release,
    Rules,
    joined,
)
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.releases import Releases
from fraudstream_scorer.rules.rulebook import Rulebook

log = logging.getLogger(__name__)

BUNDLE_PREFIXES = ("model/", "bundle/")


class Controls:
    """It depends only on the last record of each key, so compaction cannot set a restarted worker apart."""

    def __init__(self, features: FeaturePolicy) -> None:
        self.releases = Releases(features.names)
        self.merchants = MerchantRisk(features.of_merchants)
        # Replaced whole, so that a batch sees one version.
        self.rulebook = Rulebook(features.names)
        self._chunks: dict[str, dict[int, Chunk]] = defaultdict(dict)

    def apply(self, record: ControlRecord) -> None:
        try:
            if isinstance(record, Chunk):
                chunks = self._chunks[record.blob]
                chunks[record.index] = record
                # Compaction may have left only the end of an earlier copy.
                if record.blob.startswith(BUNDLE_PREFIXES) and record.index == record.count - 1 and 0 in chunks:
                    self.releases.add_bundle(record.blob, self._blob(record.blob))
            elif isinstance(record, Release):
                self.releases.add(record)
            elif isinstance(record, Pin):
                self.releases.pinned = record.pinned
            elif isinstance(record, MerchantChanges):
                self.merchants.add(record, from_arrow(self._blob(record.blob)))
            elif isinstance(record, Rules):
                self.rulebook = self.rulebook.with_rules(record.version, record.rules)
            elif isinstance(record, Lists):
                self.rulebook = self.rulebook.with_entries(record.version, from_arrow(self._blob(record.blob)))
        except (ValueError, KeyError, pa.ArrowException) as error:
            log.error("The control record %s is ignored: %s", record.key, error)

    def remove(self, key: str) -> None:
        """Follows a tombstone. That of any chunk of a bundle takes the whole bundle."""
        blob = key.rpartition("/")[0]
        if blob != Lists(0).blob:  # Its keys are used again, so these chunks may belong to the next version.
            self._chunks.pop(blob, None)
        self.releases.remove(blob if blob.startswith(BUNDLE_PREFIXES) else key)
        self.merchants.remove(key)

    def prepare(self) -> None:
        """Loads the newest model and merchant table, so that no transaction waits for them."""
        self.releases.latest()
        self.merchants.prepare()

    def _blob(self, name: str) -> bytes:
        return joined(self._chunks.pop(name, {}).values())


def read_bundle(kafka: Kafka, release: Release) -> Bundle:
    controls = Controls(kafka.settings.features)
    for message in kafka.read_all(kafka.topics.control):
        wanted = key_of(message).rpartition("/")[0] in (release.blob, release.own_blob)
        if wanted and (record := readable_control(message)):
            controls.apply(record)
    return Bundle.unzipped(release.model, controls.releases.zipped_bundle(release))
