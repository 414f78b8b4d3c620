"""The results as Markdown. A row whose runs were not made is left out."""

from collections.abc import Iterable, Iterator

from benchmarks.streaming.contenders import BARE, OURS, PEERS
from benchmarks.streaming.latency import LOW_RATE
from benchmarks.streaming.loads import FEW, MILLION, SKEWED
from benchmarks.streaming.results import Pacing, Results

Row = tuple[str, ...]


def markdown(results: Results) -> str:
    rate_columns = "Transactions/s | Range | CPU s a million | Broker's CPU s | Peak MB | Without Redis | Alerts"
    tables = (
        _table("Beside the peers", "Measure | fraudstream over the peer", _ratios(results)),
        _table("Rates", f"Load | Contender | {rate_columns}", _rates(results)),
        _table("Latency", "Sent a second | Contender | p50 ms | p99 ms | p99.9 ms", _latencies(results)),
        _table("Trees", "Rows a call | fraudstream µs | XGBoost µs | Largest score gap", _trees(results)),
        _table("Agreement", "Contender | Features | Largest score gap from XGBoost", _agreement(results)),
    )
    return "\n".join(filter(None, tables))


def _table(title: str, header: str, rows: Iterable[Row]) -> str:
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return body and f"### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}\n{body}"


def _ratios(results: Results) -> Iterator[Row]:
    """Yields fraudstream's rate and p99 latency on the common job, as multiples of each peer's."""
    for peer in PEERS:
        for load in (FEW, MILLION, SKEWED):
            if (ours := results.rate(OURS, load)) and (other := results.rate(peer, load)):
                ratio = ours.per_second / other.per_second
                yield f"Rate against {peer.title}, {load.title.lower()}", f"{ratio:.2f} times"
    for peer in PEERS:
        for half_of, when in ((None, f"{LOW_RATE:,} a second"), (peer, "half its top rate")):
            if (ours := results.latency(Pacing(OURS, half_of))) and (other := results.latency(Pacing(peer, half_of))):
                yield f"p99 against {peer.title}, at {when}", f"{ours.p99 / other.p99:.2f} times"


def _rates(results: Results) -> Iterator[Row]:
    for (load, contender), repeats in results.rates.items():
        rate, each = repeats.medians, [run.per_second for run in repeats.runs]
        yield (
            load.title,
            contender.named(repeats.tuning),
            _rounded(rate.per_second),
            f"{_rounded(min(each))} to {_rounded(max(each))}" if len(each) > 1 else "one run",
            f"{rate.cpu_seconds:.1f}",
            f"{rate.broker_cpu_seconds:.1f}",
            f"{rate.peak_megabytes:,.0f}",
            "" if contender in (BARE, *PEERS) else f"{rate.worker_megabytes:,.0f}",
            format(rate.alert_share, ".1%" if rate.alert_share < 0.1 else ".0%") if contender.alert_share else "",
        )


def _latencies(results: Results) -> Iterator[Row]:
    for pacing, repeats in results.latencies.items():
        latency = repeats.medians
        yield (
            f"{results.half_rate(pacing.half_of) if pacing.half_of else LOW_RATE:,}",
            pacing.contender.named(repeats.tuning) + (", a new model each second" if pacing.swapping else ""),
            *(f"{wait:,.1f}" for wait in (latency.p50, latency.p99, latency.p999)),
        )


def _trees(results: Results) -> Iterator[Row]:
    for size, timing in results.trees.items():
        yield f"{size:,}", f"{timing.ours:,.1f}", f"{timing.xgboost:,.1f}", f"{timing.score_gap:.1e}"


def _agreement(results: Results) -> Iterator[Row]:
    return ((contender.title, "identical", f"{gap:.1e}") for contender, gap in results.score_gaps.items())


def _rounded(rate: float) -> str:
    return f"{round(rate, -2):,.0f}"
