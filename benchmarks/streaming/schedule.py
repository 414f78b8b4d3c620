"""Which runs are made, and in what order."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.streaming.agreement import check_agreement
from benchmarks.streaming.contenders import CONTENDERS, DEFAULT, OURS, PEERS, RATE_PEERS, Contender
from benchmarks.streaming.harness import Harness
from benchmarks.streaming.latency import LOW_RATE, measure_latency
from benchmarks.streaming.loads import BANK, FEW, MILLION, SKEWED, Load
from benchmarks.streaming.rates import measure_rate
from benchmarks.streaming.results import Pacing, Results

log = logging.getLogger(__name__)

Run = TypeVar("Run")

_COMMON_JOB = (OURS, *PEERS)
_RATE_RUNS = (
    *((FEW, contender) for contender in CONTENDERS),
    *((load, contender) for load in (MILLION, SKEWED) for contender in (OURS, *RATE_PEERS)),
    (BANK, DEFAULT),
)
_LATENCY_RUNS = (
    *(Pacing(contender) for contender in (*_COMMON_JOB, DEFAULT)),
    Pacing(DEFAULT, swapping=True),
    *(Pacing(contender, peer) for peer in PEERS for contender in (OURS, peer)),
)


@dataclass(frozen=True)
class Schedule:
    contenders: Sequence[Contender]
    loads: Sequence[Load]
    rounds: int
    # How long each run is measured for.
    seconds: float
    # Every load has this many times fewer cards.
    shrink: int

    def check(self, harness: Harness, results: Results) -> None:
        for contender in _COMMON_JOB:
            if contender in self.contenders:
                results.score_gaps[contender] = check_agreement(harness, contender)
                log.info("%s gives the same features and scores", contender.title)

    def rates(self, harness: Harness, results: Results) -> None:
        runs = [(load, who) for load, who in _RATE_RUNS if load in self.loads and who in self.contenders]
        for number, (load, contender) in self._alternating(runs):
            # The longest load is there for its memory, which one run shows.
            for tuning in contender.for_rate if load != BANK or number == 0 else ():
                rate = measure_rate(harness, contender, load.shrunk(self.shrink), tuning, self.seconds)
                results.add_rate(contender, load, tuning, rate)
                log.info("%s, %s: %.0f a second", load.title, contender.named(tuning), rate.per_second)

    def latency(self, harness: Harness, results: Results) -> None:
        load = FEW.shrunk(self.shrink)
        # Not counted: it lets the broker's JIT compile the path of small transactions.
        measure_latency(harness, OURS, load, None, LOW_RATE, self.seconds, swapping=False)
        for _, pacing in self._alternating([run for run in _LATENCY_RUNS if run.contender in self.contenders]):
            contender, peer, swapping = pacing
            if not (rate := results.half_rate(peer) if peer else LOW_RATE):
                continue
            for tuning in contender.for_high_rate if peer else contender.for_low_rate:
                latency = measure_latency(harness, contender, load, tuning, rate, self.seconds, swapping)
                results.add_latency(pacing, tuning, latency)
                log.info("%s, at %d a second: p99 %.1f ms", contender.named(tuning), rate, latency.p99)

    def _alternating(self, runs: list[Run]) -> Iterator[tuple[int, Run]]:
        """Every other round goes backwards, so that a drift of the machine favours nobody."""
        for number in range(self.rounds):
            for run in reversed(runs) if number % 2 else runs:
                yield number, run
