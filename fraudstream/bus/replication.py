"""How many replicas our topics get."""

from typing import Any

from fraudstream.settings import BusPolicy

_REPLICAS, _IN_SYNC = 3, 2


def known_brokers(metadata: Any) -> int:
    """Those that are up, and those that are down but hold a replica that this user may see."""
    partitions = (partition for topic in metadata.topics.values() for partition in topic.partitions.values())
    return len(set(metadata.brokers).union(*(partition.replicas for partition in partitions)))


def least_replicas(bus: BusPolicy, brokers: int) -> int:
    return bus.replicas or max(min(_REPLICAS, brokers), bus.min_insync_replicas or 1)


def min_insync_replicas(bus: BusPolicy, replicas: int) -> int:
    """With two replicas, two in sync would stop all decisions whenever one broker restarts."""
    return bus.min_insync_replicas or (_IN_SYNC if replicas >= _REPLICAS else 1)


def replication_choices(bus: BusPolicy, brokers: int) -> list[tuple[int, dict[str, str]]]:
    """Replication factors with their topic settings, best first."""
    factors = range(bus.replicas or _REPLICAS, least_replicas(bus, brokers) - 1, -1)
    choices = [(factor, {"min.insync.replicas": str(min_insync_replicas(bus, factor))}) for factor in factors]
    # A managed service may not let a topic choose how many replicas are in sync.
    return choices if bus.min_insync_replicas else [*choices, (factors[-1], {})]
