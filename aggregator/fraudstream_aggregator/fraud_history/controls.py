"""What the aggregator takes from the control topic: the fraud history of each entity."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import FeatureSet, WindowedFeature
from fraudstream_aggregator.features.entities import Entity, EntityKeys
from fraudstream_aggregator.fraud_history.outcomes import DailyOutcomes
from fraudstream_aggregator.fraud_history.reports import ReportedFrauds
from fraudstream_core.control.handler import ControlHandler
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import ControlRecord, FraudReports, OutcomeChanges, ReportWindow


class FraudHistory(ControlHandler):
    """Computes the features that come from labels. One thread may apply records while another looks rows up."""

    BLOB_PREFIXES = ("tallies/", "reports/")

    def __init__(self, keys: EntityKeys) -> None:
        super().__init__()
        self._keys, self._outcomes, self._reports = keys, DailyOutcomes(), ReportedFrauds()
        self._windows: dict[ReportWindow, dict[int, WindowedFeature]] = {}
        self._entities: set[Entity] = set()

    def use(self, features: FeatureSet) -> None:
        """Computes the set's `label_features` from now on."""
        daily = defaultdict[Entity, dict[int, WindowedFeature]](dict)
        self._windows = defaultdict(dict)
        for position, feature in enumerate(features.label_features):
            if feature.is_daily:
                daily[features.entities[feature.entity]][position] = feature
            else:
                self._windows[features.report_window(feature)][position] = feature
        self._entities = {features.entities[feature.entity] for feature in features.label_features}
        self._outcomes.use(daily)
        self._outcomes.prepare()

    def prepare(self) -> None:
        self._outcomes.prepare()
        self._reports.prepare()

    def look_up(
        self, batch: pa.RecordBatch, times: Array, known_keys: dict[Entity, Array], values: Array
    ) -> tuple[Array, pa.Array]:
        """Fills in `values[feature, row]`, and leaves a row's alone if its entity's history has yet to arrive.

        Returns those rows, and the version of the daily outcomes that each row was given.
        """
        others = self._entities.difference(known_keys)
        keys_of = known_keys | self._keys.of_entities(others, batch) if others else known_keys
        lacking = np.zeros(len(times), bool)
        versions = self._outcomes.look_up(keys_of, times, values, lacking)
        if self._windows:
            lacking |= self._reports.look_up(self._windows, keys_of, times, values)
        return lacking, versions

    def _apply(self, record: ControlRecord) -> None:
        if isinstance(record, OutcomeChanges):
            self._outcomes.add(record, from_arrow(self._take_blob(record.blob)))
        elif isinstance(record, FraudReports):
            self._reports.add(record, self._take_blob(record.blob))

    def _remove(self, key: str) -> None:
        self._outcomes.remove(key)
        self._reports.remove(key)
