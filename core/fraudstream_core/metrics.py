"""A process's Prometheus metrics, and the health of each of its roles."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector, disable_created_metrics
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import wall_clock_ms

_COUNTERS = {
    "records": "Records handled from the role's topic.",
    "rebuilt_records": "Records applied again, without output, to rebuild state.",
    "repeats": "Identical repeats, which get no second decision.",
    "skipped_records": "Deletes and tombstones, which are no payments or labels.",
    "decisions": "Decisions made.",
    "alerts": "Decisions other than allow.",
    "dead_letters": "Records refused.",
    "archived_rows": "Transactions taken into the archive.",
    "labels": "Labels taken into the archive.",
    "promotions": "Models made live.",
    "day_close_errors": "Steps of a day's close that failed, such as a training.",
    "restarts": "Times that the role went back to its last commit.",
}
_GAUGES = {
    "healthy": "1 while the role can work.",
    "lag_records": "Records that wait in this worker's partitions.",
    "partitions": "Partitions that this worker holds.",
    "waiting_partitions": "Partitions that wait for a first model.",
    "cache_bytes": "Card history held in memory.",
    "entity_window_bytes": "Memory that the entity windows take.",
    "entity_windows_short": "1 while the entity windows do not fit in their memory.",
    "split_cards": "Cards that arrive on more than one partition.",
    "leading": "1 for the retrainer at work, 0 for one that stands by.",
    "closed_until_seconds": "The end of the last closed day, in event time since 1970.",
    "budget_overrun": "1 while the model's alerts overrun the budget.",
    "drift_alarm": "1 while the latest drift report is an alarm.",
}
_LATENCY_BUCKETS_MS = np.array([5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 60_000, 600_000, np.inf])


class Metrics(Collector):
    """Each metric has the label `role`. The latency histogram is collected here, as `Histogram` takes no arrays."""

    def __init__(self) -> None:
        disable_created_metrics()
        self.registry, self.roles = CollectorRegistry(), dict[str, RoleHealth]()
        labelled = (["role"], "fraudstream")
        self.counters = {
            name: Counter(name, text, *labelled, registry=self.registry) for name, text in _COUNTERS.items()
        }
        self.gauges = {name: Gauge(name, text, *labelled, registry=self.registry) for name, text in _GAUGES.items()}
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        text = "From the Kafka timestamp of the role's input to the commit of its decision."
        histogram = HistogramMetricFamily("fraudstream_decision_latency_seconds", text, labels=["role"])
        bounds = list(map(floatToGoString, _LATENCY_BUCKETS_MS / 1000))
        for role, health in self.roles.items():
            counts, total_ms = health.latencies
            histogram.add_metric([role], list(zip(bounds, counts.cumsum().tolist(), strict=True)), total_ms / 1000)
        yield histogram


class RoleHealth:
    """A role's health and counters, read by `/metrics`, `/health` and the watchdog if `metrics` is given."""

    def __init__(self, role: str = "", metrics: Metrics | None = None) -> None:
        self.role, self.metrics = role, metrics or Metrics()
        # Why the role cannot work just now.
        self.error: str | None = "starting"
        self.watched, self.silent_seconds = False, 0
        # The decisions in each bucket, and the sum of their latencies. Replaced whole, for the sake of a scrape.
        self.latencies = np.zeros(len(_LATENCY_BUCKETS_MS), np.int64), 0
        self.metrics.roles[role] = self
        self.metrics.gauges["healthy"].labels(role).set_function(lambda: self.error is None)
        self._counters = {name: counter.labels(role) for name, counter in self.metrics.counters.items()}

    def count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counters[name].inc(amount)

    def set_gauges(self, **values: float) -> None:
        for name, value in values.items():
            self.metrics.gauges[name].labels(self.role).set(value)

    def observe_latency(self, timestamps_ms: Array) -> None:
        """Records that the inputs with these Kafka timestamps have been decided."""
        latencies_ms, (counts, total_ms) = (wall_clock_ms() - timestamps_ms).clip(0), self.latencies
        added = np.bincount(_LATENCY_BUCKETS_MS.searchsorted(latencies_ms), minlength=len(counts))
        self.latencies = counts + added, total_ms + int(latencies_ms.sum())

    def heartbeat(self) -> None:
        """Resets the watchdog's timer, and arms it."""
        self.silent_seconds, self.watched = 0, True

    @contextmanager
    def suspend_watchdog(self) -> Iterator[None]:
        self.watched = False
        try:
            yield
        finally:
            self.heartbeat()
