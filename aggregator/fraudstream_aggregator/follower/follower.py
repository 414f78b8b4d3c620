"""Reads every partition of the transactions topic in a thread, and computes each record's entity windows.

The state follows from the log alone, so it needs no checkpoint, and no worker depends on another.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from itertools import pairwise

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.entity_windows.windows import EntityWindows
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.follower.merge import GRACE_MS, OFFSET, PARTITION, RESUME_BELOW, EventTimeMerge
from fraudstream_aggregator.follower.results import DecodedRows, PartitionResults
from fraudstream_aggregator.follower.starts import find_starts
from fraudstream_aggregator.recovery.backfill import history_before
from fraudstream_aggregator.recovery.clock_check import ClockCheck
from fraudstream_aggregator.recovery.log import RecoveryLog
from fraudstream_aggregator.settings import AggregatorSettings
from fraudstream_aggregator.state.layout import NEVER
from fraudstream_core.kafka.records import InputBatch, OutputBatch, TopicPartition
from fraudstream_core.kafka.transport import Reader, Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.columns import Array, times_ms
from fraudstream_schemas.control import Barrier

log = logging.getLogger(__name__)

# The most rows that wait to be merged, and the most that are computed ahead of the worker.
_MAX_QUEUED, _MAX_AHEAD = 600_000, 400_000
# Records that lie further ahead of the worker than this are not kept in decoded form.
_MAX_DECODED_BYTES = 256 * 2**20
# A lagging partition that gives nothing for this long is no longer waited for.
_STALLED_MS = 3_000
_POLL_MS, _TRIM_MS = 20, 1_000
# Less than a payment takes in the windows, so that a rebuild reads no fewer than they can hold.
_LEAST_EVENT_BYTES = 96
# A partition is known to be at its end only when a fetch finds it empty.
_OPTIONS = {"fetch.wait.max.ms": 10}


class Follower:
    """The windows of one set of features. They outlast `stop`, so that an outage needs no rebuild."""

    def __init__(
        self,
        kafka: Transport[AggregatorSettings],
        features: FeatureSet,
        keys: EntityKeys,
        barrier: Callable[[], Barrier | None],
    ) -> None:
        self._kafka, self._topic, self._keys, settings = kafka, kafka.topics.transactions, keys, kafka.settings
        self.features, self._max_bytes = features, settings.worker.entity_megabytes * 2**20
        self.windows = EntityWindows(features, settings.features.lateness.ms, self._max_bytes)
        committed = kafka.committed("aggregator", self._topic)
        self._firsts, ends = kafka.offsets(self._topic, end=False), kafka.offsets(self._topic)
        # A commit past the end would never be reached. The worker reports it once it is assigned that partition.
        self._results = {
            each: PartitionResults(max(first, min(committed.get(each, first), ends.get(each, first))))
            for each, first in self._firsts.items()
        }
        self._merge = EventTimeMerge(self._firsts, _MAX_QUEUED)
        self._positions: dict[int, int] = {}
        # The time spent in polls that emptied the client's queue. Waits are measured by it, so load cannot end one.
        self._waited_ms, self._barrier = 0.0, barrier
        self.partition_count = len(self._firsts)
        # For each of the worker's own partitions, the offset up to which it has used the results.
        self._consumed: Mapping[int, int] = {}
        self._decoded: dict[int, DecodedRows] = {}
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._thread: threading.Thread | None = None
        self.failure: Exception | None = None

    def start(self) -> None:
        self._stopping, self.failure = threading.Event(), None
        self._thread = threading.Thread(target=self._run, name="follower", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()

    def assign(self, consumed: Mapping[int, int]) -> None:
        """Takes the worker's partitions, with offsets that the worker goes on raising."""
        with self._changed:
            self._consumed, self._decoded = consumed, {each: DecodedRows() for each in consumed}

    def holds(self, starts: Mapping[int, int]) -> bool:
        """Whether it has, or will have, each partition's results from these offsets on."""
        return all(each in self._results and self._results[each].start <= start for each, start in starts.items())

    def wait_until_rebuilt(self, seconds: float) -> bool:
        """Returns whether it has reached the group's committed offsets, or come as near as it may for now."""
        committed = {each: range(results.start, results.start) for each, results in self._results.items()}
        return not self.wait_for(committed, seconds) or self._far_ahead()

    def wait_for(self, ranges: Mapping[int, range], seconds: float) -> dict[int, int]:
        """Waits for the results of these offsets, and returns the first of each partition that is still missing."""

        def missing() -> dict[int, int]:
            stops = {each: self._results[each].stop for each in ranges}
            return {each: max(stop, ranges[each].start) for each, stop in stops.items() if stop < ranges[each].stop}

        with self._changed:
            self._changed.wait_for(lambda: self.failure or not missing() or self._far_ahead(), seconds)
            return missing()

    def read(self, partition: int, offsets: Array, values: Array, partial: Array) -> None:
        with self._changed:
            self._results[partition].read(offsets, values, partial)

    def decoded(self, ranges: Mapping[int, range]) -> list[pa.RecordBatch]:
        """Returns those of the records at these offsets that it has decoded as transactions."""
        with self._changed:
            return [rows for partition, offsets in ranges.items() for rows in self._decoded[partition].take(offsets)]

    def _far_ahead(self) -> bool:
        consumed = self._consumed or dict.fromkeys(self._results, 0)
        return sum(self._results[each].rows_from(offset) for each, offset in consumed.items()) > _MAX_AHEAD

    def _run(self) -> None:
        try:
            if not self._positions:
                self._locate()
            clock_check = ClockCheck(RecoveryLog(self._kafka, self._kafka.topic_id(self._topic)))
            with closing(self._kafka.open_reader(_OPTIONS)) as reader:
                self._follow(reader, clock_check)
        except Exception as error:
            with self._changed:
                self.failure = error
                self._changed.notify_all()

    def _locate(self) -> None:
        """Sets the positions to read from, and queues what `warm` has sent if the log does not reach back enough."""
        reach_ms = max(each.window.ms for each in self.windows.features) + self._kafka.settings.features.lateness.ms
        committed = {each: results.start for each, results in self._results.items()}
        starts = find_starts(self._kafka, committed, reach_ms, self._max_bytes // _LEAST_EVENT_BYTES)
        self._merge, complete_from_ms = EventTimeMerge(committed, _MAX_QUEUED), NEVER
        for partition, start in starts.offsets.items():
            history = history_before(self._kafka, partition, start) if start == self._firsts[partition] else ()
            needed = (batch.filter(times_ms(batch) > starts.needed_from_ms) for batch in history)
            if rows := [self._rows(batch, partition, -1, 0) for batch in needed]:
                self._merge.add(partition, np.concatenate(rows))
            elif start:
                complete_from_ms = max(complete_from_ms, starts.times_ms.get(partition, NEVER))
        if complete_from_ms > NEVER:
            self.windows.complete_from_ms = complete_from_ms
        if records := sum(committed.values()) - sum(starts.offsets.values()):
            log.info("Rebuilding the entity windows from the last %s records", f"{records:,}")
        self._positions = starts.offsets

    def _follow(self, reader: Reader, clock_check: ClockCheck) -> None:
        limit, tps = self._kafka.settings.worker.batch_records, self._topic_partitions()
        heard_at, stalled, trimmed_at = dict.fromkeys(tps, self._waited_ms), set[int](), _now_ms()
        while not self._stopping.is_set():
            if _now_ms() - trimmed_at > _TRIM_MS:
                self._trim()
                trimmed_at = _now_ms()
            if self._far_ahead():
                self._stopping.wait(0.005)
                continue
            self._pause_and_resume(reader)
            polled_at, batch = _now_ms(), reader.poll(_POLL_MS / 1000, limit).get(self._topic)
            if not (backlog := len(batch or ()) > limit // 2):
                self._waited_ms += min(_now_ms() - polled_at, _POLL_MS)
            if batch:
                self._queue(batch.by_partition(), clock_check)
            for partition, tp in tps.items():
                position = reader.positions.get(tp)
                if position is None or position > self._positions[partition] or tp in reader.at_end:
                    self._positions[partition] = position or self._positions[partition]
                    heard_at[partition] = self._waited_ms
                    stalled.discard(partition)
                elif self._waited_ms - heard_at[partition] > _STALLED_MS and partition not in stalled:
                    log.warning("Partition %d gives no records, so entity windows are flagged as partial", partition)
                    stalled.add(partition)
            lagging = [each for each, tp in tps.items() if tp not in reader.at_end and each not in stalled]
            now_ms = int(self._waited_ms) + (GRACE_MS if self._at_barrier() else 0)
            self._compute(self._merge.take(lagging, now_ms, backlog), bool(stalled))

    def _at_barrier(self) -> bool:
        """Whether a replay is waiting, and all that it has sent has been read, so that no row needs to wait."""
        ends = barrier.transactions if (barrier := self._barrier()) else {}
        return bool(ends) and ends.items() <= self._positions.items()

    def _topic_partitions(self) -> dict[int, TopicPartition]:
        return {each: TopicPartition(self._topic, each) for each in self._positions}

    def _pause_and_resume(self, reader: Reader) -> None:
        """Stops reading a partition that is far ahead of the others in event time, until they have caught up."""
        for partition, tp in self._topic_partitions().items():
            if (fullness := self._merge.fullness(partition)) > 1:
                reader.unassign(tp)
            elif tp not in reader.positions and fullness < RESUME_BELOW:
                reader.assign({tp: self._positions[partition]})

    def _queue(self, batch: InputBatch, clock_check: ClockCheck) -> None:
        decoded = clock_check.reject_future(ingest_serde(self._kafka).transactions(batch), batch, OutputBatch())
        origins = (column[decoded.positions] for column in (batch.partitions, batch.offsets, batch.timestamps_ms))
        rows = self._rows(decoded.batch, *origins)
        most_ahead = _MAX_DECODED_BYTES * len(batch) // (1 + decoded.batch.get_total_buffer_size() * len(self._results))
        partitions, starts = np.unique(rows[:, PARTITION], return_index=True)
        for partition, (start, stop) in zip(partitions.tolist(), pairwise([*starts, len(rows)]), strict=True):
            self._merge.add(partition, rows[start:stop])
            with self._changed:
                if 0 <= rows[stop - 1, OFFSET] - self._consumed.get(partition, -NEVER) <= most_ahead:
                    self._decoded[partition].add(rows[start:stop, OFFSET].copy(), decoded.batch[start:stop])

    def _rows(self, batch: pa.RecordBatch, *origin: Array | int) -> Array:
        """Returns the batch's events, each followed by its partition, offset and timestamp, and when it was read."""
        columns = np.broadcast_arrays(*origin, np.full(len(batch), int(self._waited_ms)))
        return np.column_stack([self.windows.events(batch, self._keys), *columns])

    def _compute(self, rows: Array | None, short: bool) -> None:
        if rows is not None:
            values, partial = self.windows.apply(np.ascontiguousarray(rows[:, :PARTITION]))
        with self._changed:
            for partition, results in self._results.items():
                if rows is not None and len(own := np.flatnonzero(rows[:, PARTITION] == partition)):
                    results.add(rows[own, OFFSET], values[:, own], partial[own] | short)
                queued = self._merge.first_offset(partition)
                results.stop = self._positions[partition] if queued is None else queued
            self._changed.notify_all()

    def _trim(self) -> None:
        """Drops the results that the group has committed, and those of other workers that are far behind."""
        committed = self._kafka.committed("aggregator", self._topic)
        with self._changed:
            for partition, results in self._results.items():
                results.drop_before(committed.get(partition, 0))
                if partition in self._decoded:
                    self._decoded[partition].take(range(self._consumed[partition], 0))
                if self._consumed and partition not in self._consumed:
                    results.drop_before(results.stop - _MAX_AHEAD // len(self._results))


def _now_ms() -> float:
    return time.monotonic() * 1000
