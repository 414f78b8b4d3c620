"""Finds the offsets from which the transactions topic must be read to fill the entity windows."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from fraudstream_aggregator.state.layout import NEVER
from fraudstream_core.kafka.records import TopicPartition
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, Reader, Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import wall_clock_ms

# An offset's event time is the median of so many records from it, so that a wrong date does not count.
_SAMPLE_RECORDS = 31
_FIRST_STEP = 4_096


@dataclass(frozen=True)
class Starts:
    """Where to begin in each partition, and the event time there. The windows need all after `needed_from_ms`."""

    offsets: dict[int, int]
    times_ms: dict[int, int]
    needed_from_ms: int


def find_starts(kafka: Transport, committed: Mapping[int, int], reach_ms: int, max_records: int) -> Starts:
    """Steps back from the committed offsets, doubling each step, until event time has gone back by `reach_ms`."""
    topic = kafka.topics.transactions
    firsts, ends = kafka.offsets(topic, end=False), kafka.offsets(topic, stable=True)
    with closing(kafka.open_reader({"fetch.wait.max.ms": 10, "max.partition.fetch.bytes": 65_536})) as reader:
        offsets = {each: max(firsts[each], min(committed[each], ends[each] - _SAMPLE_RECORDS)) for each in committed}
        times = _times_at(kafka, reader, offsets)
        # The next payment to decide is the oldest of the backlog, or else about as new as the newest.
        waiting = [time for each, time in times.items() if committed[each] + 1 < ends[each]]
        needed_from_ms, step = min(waiting, default=max(times.values(), default=0)) - reach_ms, _FIRST_STEP
        limits = {each: max(firsts[each], committed[each] - max_records // len(committed)) for each in committed}
        while short := [
            each for each in offsets if offsets[each] > limits[each] and times.get(each, -NEVER) > needed_from_ms
        ]:
            offsets |= {each: max(limits[each], committed[each] - step) for each in short}
            times |= _times_at(kafka, reader, {each: offsets[each] for each in short})
            step *= 2
    return Starts(offsets, times, needed_from_ms)


def _times_at(kafka: Transport, reader: Reader, offsets: Mapping[int, int]) -> dict[int, int]:
    """Returns the event time at each offset, or at most the present, except where no payment follows it."""
    topic, found = kafka.topics.transactions, dict[int, int]()
    reader.assign({TopicPartition(topic, each): offset for each, offset in offsets.items()})
    while reader.positions:
        if not (polled := reader.poll(TIMEOUT_SECONDS)):
            raise Unreachable(f"Kafka at {kafka.settings.kafka} stopped answering")
        batch = polled[topic]
        for tp in list(reader.positions):
            sample = batch.take(np.flatnonzero(batch.partitions == tp.partition)[:_SAMPLE_RECORDS])
            if len(sample) and len(times := times_ms(ingest_serde(kafka).transactions(sample).batch)):
                found[tp.partition] = min(int(np.median(times)), wall_clock_ms())
            if tp.partition in found or tp in reader.at_end:
                reader.unassign(tp)
    return found
