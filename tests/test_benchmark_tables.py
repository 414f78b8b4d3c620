from xml.etree import ElementTree

import numpy as np

from benchmarks.streaming.contenders import OURS, QUIX, STREAMS, Tuning
from benchmarks.streaming.latency import Latency
from benchmarks.streaming.loads import FEW
from benchmarks.streaming.plot import svg
from benchmarks.streaming.rates import Rate
from benchmarks.streaming.results import Pacing, Results
from benchmarks.streaming.tables import markdown


def with_rates(*runs):
    results = Results()
    for contender, tuning, per_second in runs:
        results.add_rate(contender, FEW, tuning, Rate(per_second, 1, 1, 1, 1, 0))
    return results


def test_our_median_is_set_against_the_peers_best_tuning():
    results = with_rates(
        *((OURS, None, rate) for rate in (100_000, 300_000, 900_000)),
        (STREAMS, Tuning(1_000), 200_000),
        (STREAMS, Tuning(1_000, threads=2), 100_000),
    )
    assert "Kafka Streams, 5,000 cards | 1.50 times |" in markdown(results)
    assert results.half_rate(STREAMS) == 100_000


def test_a_peers_lowest_p99_counts():
    results = Results()
    results.add_latency(Pacing(OURS), None, Latency(np.full(9, 10)))
    results.add_latency(Pacing(QUIX), Tuning(5), Latency(np.array([5, 80, 80])))
    results.add_latency(Pacing(QUIX), Tuning(20), Latency(np.array([30, 40, 40])))
    assert "Quix Streams, at 1,000 a second | 0.25 times |" in markdown(results)
    assert "Kafka Streams" not in markdown(results)


def test_one_bad_round_counts_in_the_p99_and_shows_in_its_range():
    results = Results()
    for wait in (10, 10, 10, 10, 90):
        results.add_latency(Pacing(OURS), None, Latency(np.full(100, wait)))
    assert "| fraudstream | 10.0 | 90.0 | 10.0 to 90.0 | 90.0 |" in markdown(results)


def test_the_plot_is_one_svg_with_the_rates():
    plot = ElementTree.fromstring(svg(with_rates((OURS, None, 123_456))))
    assert "123,500" in plot.itertext()
