"""What a `read_committed` reader finds, and how it differs from an undisturbed run."""

import zlib
from collections import Counter

import msgspec
import numpy as np

from fraudstream_aggregator.features.definitions import DEFAULT_FEATURES
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.events import DeadLetter


class _Named(msgspec.Struct):
    transaction_id: str


def outputs_of(detector):
    """For each kind of output, every record's name and a checksum of its content."""
    kafka, topics, decode = detector.kafka, detector.topics, msgspec.json.Decoder(_Named).decode
    found = {
        kind: [(decode(each.value).transaction_id, zlib.crc32(each.value)) for each in kafka.read_all(topic)]
        for kind, topic in (("decisions", topics.decisions), ("alerts", topics.alerts))
    }
    letters = (msgspec.json.decode(each.value, type=DeadLetter) for each in kafka.read_all(topics.dead_letters))
    found["dead letters"] = [(letter.value, letter.cause) for letter in letters]
    found["features"] = []
    for batch in detector.scored_batches():
        rows = np.column_stack([to_numpy(batch[name]) for name in DEFAULT_FEATURES])
        found["features"] += zip(batch["transaction_id"].to_pylist(), map(zlib.crc32, rows), strict=True)
    return found


def differences(found, expected):
    """How many records of each kind are lost, repeated or changed. Empty if none are."""
    faults = Counter()
    for kind, records in found.items():
        right, times = dict(expected[kind]), Counter(name for name, _ in records)
        faults[f"{kind} lost"] = len(right.keys() - times.keys())
        faults[f"{kind} repeated"] = times.total() - len(times)
        faults[f"{kind} changed"] = sum(right.get(name) != content for name, content in records)
    return dict(+faults)
