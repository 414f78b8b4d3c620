"""The results as Markdown. A row whose runs were not made is left out."""

from collections.abc import Callable, Iterable, Iterator

from benchmarks.streaming.contenders import BARE, COLUMNAR, DEFAULT, OURS, PEERS, RATE_PEERS, WITHOUT_REDIS
from benchmarks.streaming.latency import LOW_RATE
from benchmarks.streaming.loads import FEW, MILLION, SKEWED
from benchmarks.streaming.results import Pacing, Results

Row = tuple[str, ...]


def markdown(results: Results) -> str:
    rate_columns = "Transactions/s | Range | CPU s a million | Broker's CPU s | Peak MB | Without Redis | Alerts"
    tables = (
        _table("Beside the peers", "Measure | fraudstream over the peer", _ratios(results)),
        _table("Beside the loops", "Contender | Of the bare loop's rate | Of the columnar loop's", _shares(results)),
        _table("Rates", f"Load | Contender | {rate_columns}", _rates(results)),
        _table("Latency", "Sent a second | Contender | p50 ms | p99 ms | Range of p99 | p99.9 ms", _latencies(results)),
        _table("Trees", "Rows a call | fraudstream µs | XGBoost µs | Largest score gap", _trees(results)),
        _table("Agreement", "Contender | Features | Largest score gap from XGBoost", _agreement(results)),
    )
    return "\n".join(filter(None, tables))


def _table(title: str, header: str, rows: Iterable[Row]) -> str:
    body = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return body and f"### {title}\n\n| {header} |\n|{'---|' * (header.count('|') + 1)}\n{body}"


def _ratios(results: Results) -> Iterator[Row]:
    """Yields fraudstream's rate and p99 latency on the common job, as multiples of each peer's."""
    for peer in RATE_PEERS:
        for load in (FEW, MILLION, SKEWED):
            if (ours := results.rate(OURS, load)) and (other := results.rate(peer, load)):
                ratio = ours.per_second / other.per_second
                yield f"Rate against {peer.title}, {load.title.lower()}", f"{ratio:.2f} times"
    for peer in PEERS:
        for half_of, when in ((None, f"{LOW_RATE:,} a second"), (peer, "half its top rate")):
            if (ours := results.latency(Pacing(OURS, half_of))) and (other := results.latency(Pacing(peer, half_of))):
                yield f"p99 against {peer.title}, at {when}", f"{ours.p99 / other.p99:.2f} times"


def _shares(results: Results) -> Iterator[Row]:
    for contender in (OURS, DEFAULT):
        if (ours := results.rate(contender)) and any(loops := [results.rate(BARE), results.rate(COLUMNAR)]):
            yield contender.title, *(f"{ours.per_second / loop.per_second:.0%}" if loop else "" for loop in loops)


def _rates(results: Results) -> Iterator[Row]:
    for (load, contender), repeats in results.rates.items():
        rate = repeats.overall
        yield (
            load.title,
            contender.named(repeats.tuning),
            _rounded(rate.per_second),
            _range([run.per_second for run in repeats.runs], _rounded),
            f"{rate.cpu_seconds:.1f}",
            f"{rate.broker_cpu_seconds:.1f}",
            f"{rate.peak_megabytes:,.0f}",
            "" if contender in WITHOUT_REDIS else f"{rate.worker_megabytes:,.0f}",
            format(rate.alert_share, ".1%" if rate.alert_share < 0.1 else ".0%") if contender.alert_share else "",
        )


def _latencies(results: Results) -> Iterator[Row]:
    for pacing, repeats in results.latencies.items():
        latency = repeats.overall
        yield (
            f"{results.half_rate(pacing.half_of) if pacing.half_of else LOW_RATE:,}",
            pacing.contender.named(repeats.tuning) + (", a new model each second" if pacing.swapping else ""),
            _tenths(latency.p50),
            _tenths(latency.p99),
            _range([run.p99 for run in repeats.runs], _tenths),
            _tenths(latency.p999),
        )


def _trees(results: Results) -> Iterator[Row]:
    for size, timing in results.trees.items():
        yield f"{size:,}", f"{timing.ours:,.1f}", f"{timing.xgboost:,.1f}", f"{timing.score_gap:.1e}"


def _agreement(results: Results) -> Iterator[Row]:
    return ((contender.title, "identical", f"{gap:.1e}") for contender, gap in results.score_gaps.items())


def _range(figures: list[float], written: Callable[[float], str]) -> str:
    return f"{written(min(figures))} to {written(max(figures))}" if len(figures) > 1 else "one run"


def _tenths(figure: float) -> str:
    return f"{figure:,.1f}"


def _rounded(rate: float) -> str:
    return f"{round(rate, -2):,.0f}"
