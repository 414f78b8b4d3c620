import numpy as np

from fraudstream_core import metrics


def test_the_latency_histogram_counts_every_decision(monkeypatch):
    monkeypatch.setattr(metrics, "wall_clock_ms", lambda: 1_000_000)
    health = metrics.RoleHealth("scorer")
    health.observe_latency(1_000_000 - np.array([-50, 5, 6]))
    health.observe_latency(1_000_000 - np.array([900, 700_000]))

    def sample(suffix, **labels):
        name = f"fraudstream_decision_latency_seconds_{suffix}"
        return health.metrics.registry.get_sample_value(name, {"role": "scorer"} | labels)

    assert [sample("bucket", le=bound) for bound in ("0.005", "0.01", "0.5", "1.0", "600.0")] == [2, 3, 3, 4, 4]
    assert (sample("count"), sample("sum")) == (5, 700.911)
