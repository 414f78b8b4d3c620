"""The topics that an installation needs: which are ours to create, and how."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fraudstream_core.settings import BusPolicy, CoreSettings
from fraudstream_schemas.time import DAY_MS
from fraudstream_schemas.topics import Topics

FOREVER = -1
# The topics whose records can be large, and are cut to fit.
LARGE_RECORDS = ("alerts", "features", "history", "control", "dead_letters")


@dataclass(frozen=True)
class TopicPlan:
    # The setting that names it.
    setting: str
    name: str
    # Otherwise it is the bank's, which is never created: a misspelt name would give a topic that nobody uses.
    ours: bool
    partitions: int
    # None is the broker's default.
    retention_ms: int | None = None
    compacted: bool = False

    @property
    def config(self) -> dict[str, str]:
        retention = {} if self.retention_ms is None else {"retention.ms": str(self.retention_ms)}
        return retention | {"cleanup.policy": "compact" if self.compacted else "delete"}


def topic_plans(settings: CoreSettings) -> dict[str, TopicPlan]:
    topics, bus = settings.topics, settings.bus
    # Redis is rebuilt from the transactions, so they outlast the history that cards keep.
    many, history = bus.partitions, settings.state_retention_ms + 7 * DAY_MS

    def claimed(name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in bus.own_topics)

    def internal(field: str, partitions: int, retention_ms: int | None, compacted: bool = False) -> TopicPlan:
        return TopicPlan(f"topics.{field}", getattr(topics, field), True, partitions, retention_ms, compacted)

    def shared(field: str, partitions: int, retention_ms: int | None) -> TopicPlan:
        name = getattr(topics, field)
        ours = name in (getattr(Topics(), field), f"{bus.namespace}.{field}") or claimed(name)
        return TopicPlan(f"topics.{field}", name, ours, partitions, retention_ms)

    plans = {
        "transactions": (internal if settings.rekey_from else shared)("transactions", many, history),
        "labels": shared("labels", 1, FOREVER),
        "decisions": shared("decisions", many, None),
        "alerts": shared("alerts", many, history),
        "features": internal("features", many, history),
        "history": TopicPlan("topics.features", f"{topics.features}.history", True, many, history),
        "recovery": TopicPlan("topics.features", f"{topics.features}.recovery", True, 1, None, compacted=True),
        "drift": internal("drift", 1, FOREVER),
        "dead_letters": internal("dead_letters", 1, FOREVER),
        "control": internal("control", 1, None, compacted=True),
    }
    if source := settings.rekey_from:
        plans["rekey_from"] = TopicPlan("rekey_from", source, claimed(source), many)
    return plans


_REPLICAS, _IN_SYNC = 3, 2


def known_brokers(metadata: Any) -> int:
    """Counts the live brokers, and the offline ones that hold a replica visible to this user."""
    partitions = (partition for topic in metadata.topics.values() for partition in topic.partitions.values())
    return len(set(metadata.brokers).union(*(partition.replicas for partition in partitions)))


def least_replicas(bus: BusPolicy, brokers: int) -> int:
    return bus.replicas or max(min(_REPLICAS, brokers), bus.min_insync_replicas or 1)


def min_insync_replicas(bus: BusPolicy, replicas: int) -> int:
    """Returns `min.insync.replicas`. Under three replicas it defaults to 1, so that a broker can restart."""
    return bus.min_insync_replicas or (_IN_SYNC if replicas >= _REPLICAS else 1)


def replication_choices(bus: BusPolicy, brokers: int) -> list[tuple[int, dict[str, str]]]:
    """Replication factors with their topic settings, best first."""
    factors = range(bus.replicas or _REPLICAS, least_replicas(bus, brokers) - 1, -1)
    choices = [(factor, {"min.insync.replicas": str(min_insync_replicas(bus, factor))}) for factor in factors]
    # A managed service may not let a topic choose how many replicas are in sync.
    return choices if bus.min_insync_replicas else [*choices, (factors[-1], {})]


def candidate_partitions(source: int, count: int) -> list[int]:
    """Returns the partitions that may hold a source partition's batches: `source % n` for each n up to `count`."""
    return list(dict.fromkeys(source % earlier for earlier in range(1, count + 1)))
