"""Gives a worker's batches their entity windows, and replaces the follower when other features are requested."""

import logging
import time
from collections.abc import Mapping
from contextlib import closing
from typing import Self

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.follower.follower import Follower
from fraudstream_aggregator.recovery.card_moves import PartitionSlice
from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_aggregator.stage import EntityValues
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import InputBatch
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import Barrier
from fraudstream_schemas.validation import ValidatedBatch

log = logging.getLogger(__name__)

# How long live payments wait for newly requested windows. It is within the HTTP API's default deadline.
_NEW_FEATURES_SECONDS = 1.5
# After this long, the worker polls again, so that it stays in its group.
_WAIT_SECONDS = 1.0


class LiveWindows:
    """Entered once for each of a worker's sessions. The last follower serves until the next has caught up."""

    def __init__(self, kafka: Transport[AggregatorSettings]) -> None:
        self._kafka, self.keys = kafka, EntityKeys(checked_tokens(kafka).entity_secret)
        self._wanted = FeatureSet.of(())
        self._serving: Follower | None = None
        self._next: Follower | None = None
        self._consumed: dict[int, int] = {}
        # Payments wait for the next follower until then.
        self._wait_until = 0.0
        self._topic_id, self._history_ends = "", dict[int, int]()
        self._was_short = False
        self.listener: ControlListener | None = None

    def __enter__(self) -> Self:
        topic_id = self._kafka.topic_id(self._kafka.topics.transactions)
        if topic_id != self._topic_id or self._warmed_since():
            self._topic_id, self._wanted, self._serving, self._next = topic_id, FeatureSet.of(()), None, None
        for follower in self._followers:
            follower.start()
        return self

    def __exit__(self, *_: object) -> None:
        for follower in self._followers:
            follower.stop()

    @property
    def in_use(self) -> bool:
        return bool(self._followers)

    def gauges(self) -> dict[str, int]:
        windows = [follower.windows for follower in self._followers]
        if (short := any(each.out_of_memory for each in windows)) and not self._was_short:
            log.warning(
                "The entity windows need more than worker.entity_megabytes, so decisions are flagged as partial"
            )
        self._was_short = short
        return {"entity_window_bytes": sum(each.bytes_used for each in windows), "entity_windows_short": short}

    def use(self, features: FeatureSet) -> None:
        """Begins to compute the entity windows among these features, if they differ from those so far."""
        wanted = features.with_names(sorted(each.name for each in features.entity_features))
        if wanted.request() != self._wanted.request():
            self._follow(wanted, keep_serving=bool(wanted.names))
            self._wait_until = time.monotonic() + _NEW_FEATURES_SECONDS

    def await_rebuild(self) -> None:
        """Waits until the windows have reached the group's commits, so that no partition is held idle meanwhile."""
        while self._next and not self._next.wait_until_rebuilt(_WAIT_SECONDS):
            self.check()
        self._wait_until = np.inf

    def assign(self, committed: Mapping[int, int]) -> None:
        """Takes the worker's partitions with their committed offsets, and rebuilds if it lacks their results."""
        self._consumed = dict(committed)
        count = len(self._kafka.partitions(self._kafka.topics.transactions))
        for follower in self._followers:
            follower.assign(self._consumed)
        usable = all(each.partition_count == count and each.holds(committed) for each in self._followers)
        # A worker may learn of `warm` by nothing but the rebalance that the other workers' restarts cause.
        if not usable or self._warmed_since():
            self._follow(self._wanted, keep_serving=False)
            self._wait_until = np.inf

    def wait_for(self, ranges: Mapping[int, range], replay: bool = False) -> dict[int, int]:
        """Waits a while for these offsets' windows, and returns the first of each partition that must be read again.

        A `replay` waits for newly requested windows however long they take.
        """
        if following := self._next:
            seconds = 0 if self._complete else np.inf if replay else self._wait_until - time.monotonic()
            missing = following.wait_for(ranges, min(seconds, _WAIT_SECONDS))
            self.check()
            if not missing and (ranges or following.wait_until_rebuilt(0)):
                self._serve(following)
            elif seconds > _WAIT_SECONDS:
                return missing
        missing = self._serving.wait_for(ranges, _WAIT_SECONDS) if self._serving else {}
        self.check()
        return missing

    def decoded(self, batch: InputBatch) -> ValidatedBatch | None:
        """Returns the batch as the follower has decoded it, if that gave a row for every record."""
        pieces = self._serving.decoded(batch.offset_ranges()) if self._serving else []
        return ValidatedBatch.whole(pa.concat_batches(pieces)) if sum(map(len, pieces)) == len(batch) else None

    def values(self, spans: list[PartitionSlice], offsets: Array) -> EntityValues | None:
        """Returns the windows of rows that `wait_for` has passed. Without some that are wanted, rows are flagged."""
        if not self._followers:
            return None
        features = self._serving.windows.features if self._serving else []
        values, partial = np.full((len(features), len(offsets)), np.nan), np.ones(len(offsets), bool)
        for span in (span for span in spans if span.rows):
            rows = slice(span.rows.start, span.rows.stop)
            self._consumed[span.partition] = max(self._consumed[span.partition], int(offsets[rows][-1]) + 1)
            if self._serving:
                self._serving.read(span.partition, offsets[rows], values[:, rows], partial[rows])
        return EntityValues(features, values, partial | (not self._complete))

    def check(self) -> None:
        """Raises whatever has ended a follower's thread."""
        for follower in self._followers:
            if follower.failure:
                raise follower.failure

    @property
    def _followers(self) -> list[Follower]:
        return [each for each in (self._serving, self._next) if each]

    @property
    def _complete(self) -> bool:
        """Whether the serving follower computes all that is wanted."""
        if not (self._serving and self._next):
            return not self._next
        served, wanted = self._serving.features.request(), self._wanted.request()
        return set(wanted.names).issubset(served.names) and wanted.entities.items() <= served.entities.items()

    def _barrier(self) -> Barrier | None:
        return self.listener.barrier if self.listener else None

    def _warmed_since(self) -> bool:
        """Whether `warm` has sent history since the oldest follower began. Moved cards go to the same topic."""
        if not self._followers:
            return False
        topic = self._kafka.history_topic
        ends = self._kafka.offsets(topic, stable=True)
        with closing(self._kafka.read_batches(topic, dict.fromkeys(ends, 0) | self._history_ends)) as batches:
            if any(headers.SOURCE in batch.headers for batch in batches):
                return True
        self._history_ends = ends
        return False

    def _follow(self, wanted: FeatureSet, keep_serving: bool) -> None:
        following = Follower(self._kafka, wanted, self.keys, self._barrier) if wanted.names else None
        if following and not (keep_serving and self._serving):
            self._history_ends = self._kafka.offsets(self._kafka.history_topic, stable=True)
        if self._next:
            self._next.stop()
        if not keep_serving:
            self._serve(None)
        self._wanted, self._next = wanted, following
        if following:
            log.info("Computing %s over all partitions", ", ".join(wanted.names))
            following.assign(self._consumed)
            following.start()

    def _serve(self, follower: Follower | None) -> None:
        if self._serving:
            self._serving.stop()
        self._serving, self._next = follower, None
