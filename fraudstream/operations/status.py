"""Reports the state of a detector from what Kafka holds."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from fraudstream.consumer_groups import input_topics, is_fused
from fraudstream.operations.dead_letters import dead_letters
from fraudstream_core.control.records import read_index
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.time import to_datetime

_DRIFT_FIELDS = ("window_end", "model", "status", "score_psi", "drifted", "budget_overrun", "errors")


def status(kafka: Kafka, seconds: float) -> dict[str, Any]:
    """Returns the live model, the last drift report, and each role's lag and its rate over `seconds`."""
    topics = kafka.topics
    reads = input_topics(kafka) | {"retrainer": topics.features}
    # Raises at once if Kafka or the topics are missing.
    kafka.partitions(topics.transactions)
    workers = {role: kafka.members(role) for role in reads}
    if not workers["scorer"] and is_fused(kafka):
        reads["scorer"] = topics.transactions
    before = {role: (time.monotonic(), kafka.committed(role, topic)) for role, topic in reads.items()}
    time.sleep(seconds)

    roles: dict[str, dict[str, Any]] = {}
    for role, topic in reads.items():
        if role == "scorer" and topic == topics.transactions:
            roles[role] = roles["aggregator"] | {"state": roles["aggregator"]["state"] + ", fused"}
            continue
        (started, earlier), committed = before[role], kafka.committed(role, topic)
        firsts = kafka.offsets(topic, end=False)
        handled = sum(offset - earlier.get(partition, firsts[partition]) for partition, offset in committed.items())
        roles[role] = {
            "state": "running" if workers[role] else "stopped",
            "workers": workers[role],
            "reads": topic,
            "per_second": round(handled / (time.monotonic() - started), 1),
            "lag": kafka.lag(role, topic),
        }
    index = read_index(kafka)
    history, closed_until_ms = index.history(), index.watermark_ms()
    return {
        "live_model": history.live and history.live.model,
        "pinned": history.pinned,
        "thresholds": history.live and msgspec.to_builtins(history.live.thresholds),
        "closed_until": to_datetime(closed_until_ms) if closed_until_ms else None,
        "drift": _last_drift(kafka),
        "dead_letters": sum(1 for _ in dead_letters(kafka)),
        "roles": roles,
    }


def _last_drift(kafka: Kafka) -> dict[str, Any] | None:
    for record in reversed(list(kafka.read_all(kafka.topics.drift))):
        with suppress(msgspec.DecodeError, ValueError, RecursionError):
            report = msgspec.to_builtins(msgspec.json.decode(record.value or b"", type=DriftReport))
            return {name: report[name] for name in _DRIFT_FIELDS}
    return None
