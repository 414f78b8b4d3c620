"""Refuses payments that are too far ahead of the worker's clock, whatever their Kafka timestamps say.

The clock's reading is committed with each such refusal, so a rebuild refuses the same records at any later time.
"""

from collections import defaultdict

import numpy as np

from fraudstream_aggregator.recovery.log import ClockReading, RecoveryLog
from fraudstream_core.kafka.records import InputBatch, OutputBatch
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.limits import MAX_AHEAD_MS
from fraudstream_schemas.time import MINUTE_MS, wall_clock_ms
from fraudstream_schemas.validation import ValidatedBatch, reject_future_times


class ClockCheck:
    def __init__(self, recovery: RecoveryLog) -> None:
        self._recovery = recovery
        self._earlier = defaultdict[int, list[ClockReading]](list)
        for reading in recovery.records(ClockReading):
            self._earlier[reading.partition].append(reading)
        self._own: dict[int, ClockReading] = {}

    def reject_future(self, rows: ValidatedBatch, batch: InputBatch, output: OutputBatch) -> ValidatedBatch:
        """Rejects the rows of this batch that are ahead of the clock, or that were when they were first read."""
        partitions, offsets = batch.partitions, batch.offsets
        for partition, readings in self._earlier.items():
            if not len(read := offsets[partitions == partition]):
                continue
            first, last = int(read.min()), int(read.max())
            readings[:] = [reading for reading in readings if reading.stop > first]
            for reading in (reading for reading in readings if reading.start <= last):
                covered = (partitions == partition) & (offsets >= reading.start) & (offsets < reading.stop)
                rows = reject_future_times(rows, np.where(covered[rows.positions], reading.present_ms, 2**62))
        # By the minute, so that a producer with a wrong clock costs one reading a minute after compaction.
        minute_ms = wall_clock_ms() // MINUTE_MS * MINUTE_MS
        if not len(ahead := rows.positions[times_ms(rows.batch) > minute_ms + MAX_AHEAD_MS]):
            return rows
        for partition in np.unique(partitions[ahead]).tolist():
            refused, last_reading = offsets[ahead[partitions[ahead] == partition]], self._own.get(partition)
            start = last_reading.start if last_reading and last_reading.present_ms == minute_ms else int(refused.min())
            stop = int(refused.max()) + 1
            reading = ClockReading(partition, start, stop, minute_ms, topic_id=self._recovery.topic_id)
            self._own[partition] = reading
            self._earlier[partition].append(reading)
            self._recovery.add(reading, output)
        return reject_future_times(rows, minute_ms)
