"""Checks each server and role, and says what is down, what follows from it and what to do."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from threading import Lock
from typing import Literal

from sqlalchemy import select

from fraudstream.console.db.database import Database
from fraudstream.console.db.tables import positions
from fraudstream.consumer_groups import input_topics, is_fused
from fraudstream.settings import Settings
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.redis_client import connect_redis
from fraudstream_retrainer.deployment.manual import release_history
from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_schemas.errors import BadSetting, Unreachable
from fraudstream_schemas.time import MINUTE_MS, to_datetime, wall_clock_ms

# Longer than Kafka takes to give a dead worker's partitions to another, and to abort its transaction.
STALL_SECONDS = 30
_NO_DECISIONS = "no payment is decided"
_WHEN_STOPPED = {"retrainer": "nothing is archived, drift is not checked and no model is trained"}

State = Literal["up", "down", "waiting", "stalled", "behind", "unknown"]


@dataclass(frozen=True)
class Part:
    """A server or a role. `problem` is empty if it is well, or if another part's problem explains its state."""

    name: str
    state: State
    detail: str = ""
    problem: str = ""
    lag: int | None = None


@dataclass(frozen=True)
class Checked:
    """`releases` is None if Kafka does not answer."""

    parts: dict[str, Part] = field(default_factory=dict)
    releases: ReleaseHistory | None = None


class HealthChecks:
    def __init__(self, kafka: Kafka[Settings], database: Database, registry: ModelRegistry) -> None:
        self._kafka, self._database, self._registry = kafka, database, registry
        self._lock, self._last, self._ended_at = Lock(), Checked(), 0.0
        # For each role, when each of its unprocessed partitions was first seen at its committed offset.
        self._waiting_since: dict[str, dict[tuple[int, int], float]] = {}

    def run(self) -> Checked:
        """Checks everything. Those who ask while a check is under way share its result."""
        asked_at = time.monotonic()
        with self._lock:
            if self._ended_at <= asked_at:
                self._last = self._check()
                self._ended_at = time.monotonic()
            return self._last

    def _check(self) -> Checked:
        reads = input_topics(self._kafka) | {"retrainer": self._kafka.topics.features}
        with ThreadPoolExecutor(1, "health") as pool:
            redis = pool.submit(self._redis)
            try:
                brokers = len(self._kafka.metadata(self._kafka.topics.transactions).brokers)
                kafka = Part("Kafka", "up", _counted(brokers, "broker"))
                releases, console = release_history(self._kafka, self._registry), self._console()
                roles = self._roles(reads, redis.result().state == "up", releases)
            except Unreachable as error:
                problem = f"Kafka does not answer, so {_NO_DECISIONS}. Cases can still be worked."
                kafka, releases, console = Part("Kafka", "down", str(error), problem), None, Part("console", "up")
                roles = [Part(role, "unknown", "Only Kafka can tell.") for role in reads]
        # Whoever asks has just been authenticated by the database.
        parts = (kafka, redis.result(), Part("database", "up"), *roles, console)
        return Checked({part.name: part for part in parts}, releases)

    def _redis(self) -> Part:
        try:
            connect_redis(self._kafka.settings).close()
        except (Unreachable, BadSetting) as error:
            problem = f"Redis does not answer, so {_NO_DECISIONS}. The workers go on by themselves when it is back."
            return Part("Redis", "down", str(error), problem)
        return Part("Redis", "up")

    def _roles(self, reads: dict[str, str], has_redis: bool, releases: ReleaseHistory) -> list[Part]:
        kafka, parts = self._kafka, dict[str, Part]()
        workers = {role: kafka.members(role) for role in reads}
        # A worker that waits for Redis before its first commit has left no sign of whether it is fused.
        may_be_fused = not (has_redis or workers["aggregator"] or kafka.committed("aggregator", reads["aggregator"]))
        fused = not workers["scorer"] and (may_be_fused or is_fused(kafka))
        # With neither running, one command starts both.
        stopped = [role for role in ("aggregator", "scorer") if not workers["aggregator" if fused else role]]
        for role, topic in reads.items():
            if role == "scorer" and fused:
                aggregator = parts["aggregator"]
                parts[role] = Part(role, aggregator.state, "Fused with the aggregator", lag=aggregator.lag)
                continue
            lag, running = kafka.lag(role, topic), _counted(workers[role], "worker")
            # The retrainer commits only now and then.
            is_stalled = role != "retrainer" and self._is_stalled(role, topic, bool(lag and workers[role]))
            if role == "aggregator" and not has_redis:
                # A worker leaves its group while it waits, so it cannot be told from one that has stopped.
                parts[role] = Part(role, "waiting", "It needs Redis.", lag=lag)
            elif not workers[role]:
                names = stopped if role in stopped and has_redis else [role]
                effect = _WHEN_STOPPED.get(role, _NO_DECISIONS)
                problem = f"No {' or '.join(names)} is running, so {effect}. Run `fraudstream run {' '.join(names)}`."
                parts[role] = Part(role, "down", running, problem if role == names[0] else "", lag)
            elif not releases.live and role == ("aggregator" if fused else "scorer"):
                problem = f"No model is live, so {_NO_DECISIONS}. Run `fraudstream train FILE --promote`."
                parts[role] = Part(role, "waiting", "It needs a model.", problem, lag)
            elif is_stalled:
                problem = f"The {role} is running, but has not moved on for {STALL_SECONDS} seconds. See its log."
                parts[role] = Part(role, "stalled", running, problem, lag)
            else:
                parts[role] = Part(role, "up", running, lag=lag)
        return list(parts.values())

    def _is_stalled(self, role: str, topic: str, has_work: bool) -> bool:
        """Whether some partition has had unprocessed records, and the same committed offset, for too long."""
        now, before = time.monotonic(), self._waiting_since.get(role, {})
        committed = self._kafka.offsets(topic, end=False) | self._kafka.committed(role, topic) if has_work else {}
        ends = self._kafka.offsets(topic) if has_work else {}
        waiting = [(partition, offset) for partition, offset in committed.items() if offset < ends[partition]]
        self._waiting_since[role] = since = {each: before.get(each, now) for each in waiting}
        return now - min(since.values(), default=now) > STALL_SECONDS

    def _console(self) -> Part:
        """Checks that the database has the decisions that Kafka has, since the figures are counted from it."""
        topic = self._kafka.topics.features
        stored = select(positions.c.partition, positions.c.next_offset)
        stored = stored.where(positions.c.topic_id == self._kafka.topic_id(topic))
        with self._database.reading() as connection:
            starts = {partition: max(offset, 0) for partition, offset in connection.execute(stored)}
        with closing(self._kafka.read_all(topic, starts or None)) as unread:
            first = next(unread, None)
        if not first or first.timestamp_ms > wall_clock_ms() - MINUTE_MS:
            return Part("console", "up")
        since = f"{to_datetime(first.timestamp_ms):%d %b %H:%M} UTC"
        problem = f"The console has yet to read decisions made since {since}, so the queue and these figures lack them."
        return Part("console", "behind", f"Since {since}", problem)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
