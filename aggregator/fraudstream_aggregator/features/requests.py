"""Works out which features the settings, the models and the rules name between them."""

import logging
from dataclasses import replace

from fraudstream_aggregator.features.definitions import FeatureSet, respelt
from fraudstream_core.control.handler import ControlHandler
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_schemas.control import ControlRecord, FeatureRequest, Release, Rules

log = logging.getLogger(__name__)


class FeatureRequests(ControlHandler):
    """Follows the control topic. One thread may apply records while another reads `current`."""

    BLOB_PREFIXES = ()

    def __init__(self, configured: FeatureSet) -> None:
        super().__init__()
        self.current = self._configured = configured
        self._releases: dict[str, Release] = {}
        self._of_rules: list[FeatureRequest | None] = []

    def prepare(self) -> None:
        pass

    def _apply(self, record: ControlRecord) -> None:
        if isinstance(record, Release):
            self._releases.pop(record.key, None)
            self._releases[record.key] = record
        elif isinstance(record, Rules):
            self._of_rules = [rule.features for rule in record.rules]
        else:
            return
        self._update()

    def _remove(self, key: str) -> None:
        if self._releases.pop(key, None):
            self._update()

    def _update(self) -> None:
        # The live model's predecessor still scores late payments, and may come back in a rollback.
        history, wanted = ReleaseHistory(tuple(self._releases.values())), self._configured
        # A release without a request is from when a model could take only what the settings named.
        unstated = FeatureRequest(tuple(respelt(wanted.names).values()))
        of_models = [release.features or unstated for release in (history.live, history.predecessor) if release]
        for request in filter(None, [*of_models[:1], *self._of_rules, *of_models[1:]]):
            try:
                wanted |= (requested := FeatureSet.of(request.names, request.entities, request.time_zone))
                # The settings may have redefined an entity since the live model was trained with it.
                if of_models and request is of_models[0]:
                    wanted = replace(wanted, entities=wanted.entities | requested.entities)
            except ValueError as error:
                log.error("A model or a rule names features that cannot be computed: %s", error)
        if wanted != self.current:
            self.current = wanted
