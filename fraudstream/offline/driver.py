"""Runs the aggregator, scorer and retrainer stages over a stream in one process, without Kafka or Redis."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from fraudstream.settings import Settings
from fraudstream_aggregator.entity_windows.windows import EntityWindows
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.features.requests import FeatureRequests
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_aggregator.stage import Aggregator, EntityValues
from fraudstream_aggregator.state.cache import CardCache
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import Boundary, Labels, Step
from fraudstream_retrainer.deployment.registry import ModelRecord, ModelRegistry
from fraudstream_retrainer.fraud_history.reports import FraudReporter
from fraudstream_retrainer.stage import Retrainer
from fraudstream_retrainer.state import RetrainerState
from fraudstream_retrainer.store.history import History
from fraudstream_retrainer.training.recompute import archived_payments
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.control import ControlRecord
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import DAY_MS, Duration
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.stage import Scored, score

log = logging.getLogger(__name__)

# Called with the size of each batch that has been handled, to show progress.
OnRows = Callable[[int], None]

_SPILL_BYTES = 900 * 2**20
_LOGGED_ROWS_PER_CAUSE = 5


def settings_for_stream(stream: Stream, settings: Settings) -> Settings:
    """Returns the settings in the file's time zone if they name none, and without a delay that is too long for it."""
    if stream.time_zone != "UTC" and not settings.feature_set.time_zone:
        features = settings.features.model_copy(update={"time_zone": stream.time_zone})
        settings = settings.model_copy(update={"features": features})
    too_short = stream.labelled and stream.span_ms < 3 * settings.label_delay.ms
    # With no delay, the reports that a user has asked for would come sooner than any does in life.
    if not too_short or "label_delay" in settings.model_fields_set or settings.feature_set.report_features:
        return settings
    message = "%s is too short for a label delay of %s, so it uses none, and no features built from labels."
    log.info(message, stream.name, settings.label_delay)
    of_labels = {feature.name for feature in settings.feature_set.label_features}
    names = [name for name in settings.features.names if name not in of_labels]
    features = settings.features.with_features(names)
    return settings.model_copy(update={"label_delay": Duration("0s"), "features": features})


class FastPath:
    """The aggregator and scorer stages, on one partition whose cards are all in memory."""

    def __init__(self, settings: Settings, precise: bool = False, keyed: bool = True) -> None:
        """A run that stores none of its hashes need not be `keyed`, and then makes no card key for them."""

        def load_secret() -> bytes:
            return CardTokens(settings.cards, settings.home).entity_secret() if keyed else bytes(32)

        self.controls = ScorerControls(settings.features, load_secret)
        self.keys = EntityKeys(load_secret)
        self.fraud_history = FraudHistory(self.keys)
        self.set_aside: Counter[str] = Counter()
        self._aggregator = Aggregator(settings.features, self.fraud_history, precise)
        self._cards, self._offset = CardCache(self._aggregator.plan), 0
        self.requests = FeatureRequests(settings.feature_set)
        self._entity_windows: EntityWindows | None = None

    def publish(self, records: Iterable[ControlRecord]) -> None:
        """Applies control records, as if they had come from the control topic."""
        for record in records:
            self.requests.apply(record)
            self.controls.apply(record)
            self.fraud_history.apply(record)
        self.fraud_history.prepare()

    def features(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        offsets = np.arange(self._offset, self._offset + len(batch))
        self._offset += len(batch)
        if self._aggregator.features is not self.requests.current:
            self._aggregator.use(self.requests.current)
        spans, entities = [(self._cards, range(len(batch)))], self._entity_values(batch)
        rows = self._aggregator.aggregate(ValidatedBatch.whole(batch), offsets, spans, entities=entities)
        self._log_rejections(batch, rows)
        return rows.batch

    def start_windows(self, earlier: Callable[[FeatureSet], Iterable[pa.RecordBatch]] = lambda features: ()) -> None:
        """Starts the entity windows again from the `earlier` payments, if they lack a requested feature."""
        features, windows = self.requests.current, self._entity_windows
        if not set(features.entity_features).issubset(windows.features if windows else ()):
            windows = self._entity_windows = EntityWindows(features, self._aggregator.policy.lateness.ms)
            for batch in earlier(features):
                windows.apply(windows.events(batch, self.keys))

    def _entity_values(self, batch: pa.RecordBatch) -> EntityValues | None:
        self.start_windows()
        if not ((windows := self._entity_windows) and self._aggregator.features.entity_features):
            self._entity_windows = None
            return None
        return EntityValues(windows.features, *windows.apply(windows.events(batch, self.keys)))

    def decide(self, features: pa.RecordBatch, explain: bool = True) -> Scored:
        """Scores the rows. While there is no model, it returns them without decisions."""
        rows = ValidatedBatch.whole(features)
        scored = score(rows, self.controls, explain) if self.controls.releases.latest() else Scored(rows, {})
        self._log_rejections(features, scored.rows)
        return scored

    def _log_rejections(self, batch: pa.RecordBatch, rows: ValidatedBatch) -> None:
        for rejection in rows.rejections:
            self.set_aside[rejection.cause] += 1
            if self.set_aside[rejection.cause] <= _LOGGED_ROWS_PER_CAUSE:
                log.warning("Set aside %s: %s", batch["transaction_id"][rejection.position], rejection.detail)


class Driver:
    """The fast path and the retrainer together. Until a model is published, rows get features but no decisions."""

    def __init__(
        self,
        settings: Settings,
        folder: Path,
        precise: bool = False,
        parent: "Driver | None" = None,
        keyed: bool = True,
    ) -> None:
        """With a `parent`, continues from a copy of that driver's state, under these settings."""
        self.fast_path: FastPath = deepcopy(parent.fast_path) if parent else FastPath(settings, precise, keyed)
        self.history = History(folder, settings.label_delay.ms)
        self.settings = settings
        self.trainer = Trainer(
            self.history, settings.feature_set, settings.training, settings.budget, self.fast_path.keys
        )
        self.registry: ModelRegistry = parent.registry if parent else ModelRegistry(folder / "models")
        state = deepcopy(parent.retrainer.state) if parent else RetrainerState()
        requests, keys = self.fast_path.requests, self.fast_path.keys
        self.retrainer: Retrainer = Retrainer(
            self.trainer, self.registry, settings.retrain, settings.drift, state, requests, keys
        )
        self._reporter = FraudReporter((), keys)
        self.drift_reports: list[DriftReport] = list(parent.drift_reports) if parent else []
        self.models: list[ModelRecord] = list(parent.models) if parent else []
        # None archives every column.
        self.archived_columns: list[str] | None = None
        self._flushes = 0
        if parent:
            for day in parent.history.labels.days():
                self.history.labels.add(parent.history.labels.read(day))
            for day in parent.history.transactions.days():
                self._archive(parent.history.transactions.read(day))

    def run(self, steps: Iterable[Step], on_rows: OnRows = lambda rows: None, explain: bool = True) -> Iterator[Scored]:
        """Yields each batch once it has its features, and its decisions if there is a model."""
        for step in steps:
            if isinstance(step, Boundary):
                close = self.retrainer.close_day(step.time_ms, self.fast_path.controls.releases.latest())
                self.fast_path.publish(close.control)
                self.drift_reports += close.drift
                self.models += close.models
            elif isinstance(step, Labels):
                self.history.labels.add(step.batch)
                self._reporter.add_labels(step.batch)
            else:
                self.fast_path.start_windows(
                    partial(archived_payments, self.history, from_ms=times_ms(step.batch)[0] - DAY_MS)
                )
                for batch in step.pieces() if self.fast_path.requests.current.report_windows else [step.batch]:
                    self._publish_history()
                    if len(features := self.fast_path.features(batch)):
                        scored = self.fast_path.decide(features, explain)
                        self._archive(scored.rows.batch)
                        self._reporter.add_payments(scored.rows.batch)
                        yield scored
                on_rows(len(step.batch))

    def _publish_history(self) -> None:
        """Publishes the new fraud reports, and all the history of an entity that has just been requested."""
        windows, now_ms = self.fast_path.requests.current.report_windows, self.retrainer.state.closed_until_ms
        if windows != self._reporter.windows:
            self._reporter = FraudReporter(windows, self.fast_path.keys)
            self._reporter.add_history(self.history, now_ms)
        if records := self.retrainer.report_new_entities().control + self._reporter.report(now_ms):
            self.fast_path.publish(records)

    def flush(self) -> None:
        self._flushes += 1
        self.history.flush(self._flushes)

    def _archive(self, rows: pa.RecordBatch | pa.Table) -> None:
        if self.archived_columns:
            names = [name for name in self.archived_columns if name in rows.schema.names]
            # A copy, since a batch's features share one buffer, which a column would keep alive.
            rows = rows.select(names).take(np.arange(len(rows)))
        self.history.transactions.add(rows)
        if self.history.transactions.buffered_bytes > _SPILL_BYTES:
            self.flush()
