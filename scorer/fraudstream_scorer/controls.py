"""What the scorer takes from the control topic: releases with their bundles, rules and lists."""

from collections.abc import Callable

from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_aggregator.features.entities import BUILT_IN
from fraudstream_core.control.handler import ControlHandler
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.control import Chunk, ControlRecord, Lists, Pin, Release, Rules
from fraudstream_scorer.model.releases import Releases
from fraudstream_scorer.rules.hashing import TextHasher
from fraudstream_scorer.rules.rulebook import Rulebook

_BUNDLE_PREFIXES = ("model/", "bundle/")


class ScorerControls(ControlHandler):
    BLOB_PREFIXES = (*_BUNDLE_PREFIXES, "lists")

    def __init__(self, features: FeaturePolicy, load_secret: Callable[[], bytes] | None = None) -> None:
        """Without a way to load the secret of hashed values, it follows only the releases."""
        super().__init__()
        self._follows_rules = load_secret is not None
        self.releases = Releases(FeatureSet(tuple(features.names), BUILT_IN))
        # Replaced whole, so that a batch sees one version.
        self.rulebook = Rulebook(features, TextHasher(load_secret or bytes))

    def prepare(self) -> None:
        self.releases.latest()

    def _apply(self, record: ControlRecord) -> None:
        if isinstance(record, Chunk) and record.blob.startswith(_BUNDLE_PREFIXES):
            # Compaction may have left only the end of an earlier copy.
            if record.index == record.count - 1 and 0 in self._chunks[record.blob]:
                self.releases.add_bundle(record.blob, self._take_blob(record.blob))
        elif isinstance(record, Release):
            self.releases.add(record)
        elif isinstance(record, Pin):
            self.releases.pinned = record.pinned
        elif isinstance(record, Rules) and self._follows_rules:
            self.rulebook = self.rulebook.with_rules(record.version, record.rules)
        elif isinstance(record, Lists) and self._follows_rules:
            self.rulebook = self.rulebook.with_entries(record.version, from_arrow(self._take_blob(record.blob)))

    def _remove(self, key: str) -> None:
        # The tombstone of any chunk of a bundle removes the whole bundle.
        self.releases.remove(key.rpartition("/")[0] if key.startswith(_BUNDLE_PREFIXES) else key)
