"""Commits new offsets for a consumer group whose own have expired."""

from contextlib import closing

from fraudstream.consumer_groups import input_topics
from fraudstream.run.lost_offsets import LostOffsets, offsets_are_lost, processed_offsets
from fraudstream_aggregator.service import UNSCORED
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.admin import set_offsets
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.records import Commit


def restore_offsets(kafka: Kafka, from_start: bool) -> dict[str, dict[int, int]]:
    """Returns the offsets that it has committed, by role. A group that still has its own is left alone."""
    restored = {}
    for role, topic in input_topics(kafka).items():
        if not offsets_are_lost(kafka, role):
            continue
        if kafka.members(role):
            raise LostOffsets(f"Stop every {role} first: the group {kafka.group(role)} still has members")
        offsets = restored[role] = kafka.offsets(topic, end=False) if from_start else _after_outputs(kafka, role, topic)
        # A fused worker then scores whatever an aggregator left unscored.
        metadata = UNSCORED if role == "aggregator" and _has_unscored_batches(kafka) else ""
        set_offsets(kafka, role, topic, {partition: Commit(offset, metadata) for partition, offset in offsets.items()})
    return restored


def _after_outputs(kafka: Kafka, role: str, topic: str) -> dict[int, int]:
    """Returns each partition's first offset that the role's outputs do not cover."""
    offsets: dict[int, int] = {}
    for partition, offset in processed_offsets(kafka, role):
        offsets[partition] = max(offset, offsets.get(partition, 0))
    firsts, ends = kafka.offsets(topic, end=False), kafka.offsets(topic)
    for partition, offset in offsets.items():
        # The group had also passed the commit markers that follow. An offset before the log stays, as it is a gap.
        if offset >= firsts[partition]:
            with closing(kafka.read_all(topic, {partition: offset}, await_open=True)) as following:
                offsets[partition] = next((each.offset for each in following), ends[partition])
    return dict(sorted(offsets.items()))


def _has_unscored_batches(kafka: Kafka) -> bool:
    with closing(kafka.read_all(kafka.topics.features)) as records:
        return any(headers.numbers(record).get(headers.SCORED) == 0 for record in records)
