"""The results as one SVG: rates on the left, p99 latencies on the right."""

import re

from benchmarks.streaming.contenders import BARE, COLUMNAR, DEFAULT, OURS, PEERS, RATE_PEERS
from benchmarks.streaming.latency import LOW_RATE
from benchmarks.streaming.loads import FEW, MILLION, SKEWED
from benchmarks.streaming.results import Pacing, Results
from fraudstream.evaluation.reports.charts import bar_chart

_WIDTH, _GAP = 480, 16


def svg(results: Results) -> str:
    rates = [
        bar_chart(
            {
                who.title: round(rate.per_second, -2)
                for who in (BARE, COLUMNAR, OURS, DEFAULT, *RATE_PEERS)
                if (rate := results.rate(who, load))
            },
            f"{load.title}: transactions a second (more is better)",
            width=_WIDTH,
        )
        for load in (FEW, MILLION, SKEWED)
    ]
    paces = {None: f"{LOW_RATE:,} a second"} | {peer: f"half the top rate of {peer.title}" for peer in PEERS}
    latencies = [
        bar_chart(
            {who.title: latency.p99 for who in (OURS, *PEERS) if (latency := results.latency(Pacing(who, peer)))},
            f"At {pace}: p99 in ms (less is better)",
            width=_WIDTH,
        )
        for peer, pace in paces.items()
    ]
    panels, top = [], 0
    for pair in zip(rates, latencies, strict=True):
        panels += [f'<g transform="translate({side * _WIDTH} {top})">{chart}</g>' for side, chart in enumerate(pair)]
        top += _GAP + max(int(re.findall(r' height="(\d+)"', chart)[0]) for chart in pair)
    return f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * _WIDTH}" height="{top}">{"".join(panels)}</svg>\n'
