"""All that a run has measured."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from statistics import median
from typing import Generic, NamedTuple, TypeVar

from benchmarks.streaming.contenders import Contender, Tuning
from benchmarks.streaming.latency import Latency
from benchmarks.streaming.loads import FEW, Load
from benchmarks.streaming.rates import Rate
from benchmarks.streaming.trees import TreeTiming

Figures = TypeVar("Figures", Rate, Latency)


class Pacing(NamedTuple):
    """A latency run: at half the top rate of a peer, or with none at the low rate."""

    contender: Contender
    half_of: Contender | None = None
    swapping: bool = False


class Repeats(Generic[Figures]):
    """The runs of one measurement. Those of the tuning with the lowest cost count."""

    def __init__(self, combine: Callable[[list[Figures]], Figures], cost: Callable[[Figures], float]) -> None:
        self._combine: Callable[[list[Figures]], Figures] = combine
        self._cost: Callable[[Figures], float] = cost
        self._by_tuning: dict[Tuning | None, list[Figures]] = {}

    def add(self, tuning: Tuning | None, figures: Figures) -> None:
        self._by_tuning.setdefault(tuning, []).append(figures)

    @property
    def tuning(self) -> Tuning | None:
        return min(self._by_tuning, key=lambda tuning: self._cost(self._combine(self._by_tuning[tuning])))

    @property
    def runs(self) -> list[Figures]:
        return self._by_tuning[self.tuning]

    @property
    def overall(self) -> Figures:
        return self._combine(self.runs)


@dataclass
class Results:
    rates: dict[tuple[Load, Contender], Repeats[Rate]] = field(default_factory=dict)
    latencies: dict[Pacing, Repeats[Latency]] = field(default_factory=dict)
    trees: dict[int, TreeTiming] = field(default_factory=dict)
    score_gaps: dict[Contender, float] = field(default_factory=dict)

    def add_rate(self, contender: Contender, load: Load, tuning: Tuning | None, rate: Rate) -> None:
        self.rates.setdefault((load, contender), Repeats(_medians, lambda each: -each.per_second)).add(tuning, rate)

    def add_latency(self, pacing: Pacing, tuning: Tuning | None, latency: Latency) -> None:
        self.latencies.setdefault(pacing, Repeats(Latency.pooled, lambda each: each.p99)).add(tuning, latency)

    def rate(self, contender: Contender, load: Load = FEW) -> Rate | None:
        return self.rates[load, contender].overall if (load, contender) in self.rates else None

    def latency(self, pacing: Pacing) -> Latency | None:
        return self.latencies[pacing].overall if pacing in self.latencies else None

    def half_rate(self, peer: Contender) -> int | None:
        top = self.rate(peer)
        return int(round(top.per_second / 2, -2)) if top else None


def _medians(runs: list[Rate]) -> Rate:
    return Rate(*map(median, zip(*map(astuple, runs), strict=True)))
