"""`make bench`: fraudstream beside its peers. The method is in docs/benchmarks.md."""

import argparse
import logging
import re
import sys
from pathlib import Path

from benchmarks.streaming import peers
from benchmarks.streaming.contenders import CONTENDERS, QUIX, QUIX_PAIR, STREAMS
from benchmarks.streaming.harness import open_harness
from benchmarks.streaming.loads import LOADS
from benchmarks.streaming.models import Models
from benchmarks.streaming.plot import svg
from benchmarks.streaming.results import Results
from benchmarks.streaming.schedule import Schedule
from benchmarks.streaming.tables import markdown
from benchmarks.streaming.trees import measure_trees
from fraudstream_schemas.errors import FraudstreamError

log = logging.getLogger("benchmarks")

_DOCS = Path(__file__).parents[1] / "docs"
_PLOT = "![Rates and p99 latencies](images/benchmark.svg)"
_SECTIONS = ("check", "rates", "latency", "trees")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description="A whole run rewrites docs/benchmarks.md.")
    names = [*_SECTIONS, *(each.name for each in (*CONTENDERS, *LOADS))]
    only = f"sections, contenders and loads; a kind that is not named runs whole: {', '.join(names)}"
    parser.add_argument("--only", nargs="+", choices=names, default=[], metavar="NAME", help=only)
    parser.add_argument("--quick", action="store_true", help="one short round, on a quarter of the cards")
    parser.add_argument("--rounds", type=int, choices=range(1, 21), metavar="N", help="5 in a whole run, else 2")
    parser.add_argument("--retrain", action="store_true", help="a partial run otherwise reuses the last models")
    return parser.parse_args()


def _measure(sections: list[str], schedule: Schedule, models: Models, results: Results) -> None:
    if "trees" in sections:
        results.trees = measure_trees(models.common)
    steps = {"check": schedule.check, "rates": schedule.rates, "latency": schedule.latency}
    if not (chosen := [step for section, step in steps.items() if section in sections]):
        return
    for peer, build in ((QUIX, peers.quix_command), (QUIX_PAIR, peers.quix_command), (STREAMS, peers.streams_command)):
        if peer in schedule.contenders:
            build()
    with open_harness(models) as harness:
        for step in chosen:
            step(harness, results)


def _rewrite_docs(results: Results) -> None:
    page = _DOCS / "benchmarks.md"
    between_markers = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    page.write_text(between_markers.sub(lambda _: f"\n{_PLOT}\n\n{markdown(results)}\n", page.read_text()))
    (_DOCS / "images").mkdir(exist_ok=True)
    (_DOCS / "images" / "benchmark.svg").write_text(svg(results))


def main() -> None:
    arguments = _arguments()
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    only, quick = arguments.only, arguments.quick
    whole = not only and not quick
    schedule = Schedule(
        [contender for contender in CONTENDERS if contender.name in only] or CONTENDERS,
        [load for load in LOADS if load.name in only] or LOADS,
        rounds=arguments.rounds or (5 if whole else 1 if quick else 2),
        # Five rounds give each latency figure a minute.
        seconds=12 if whole else 3 if quick else 5,
        shrink=4 if quick else 1,
    )
    sections, results = [section for section in _SECTIONS if section in only] or list(_SECTIONS), Results()
    try:
        _measure(sections, schedule, Models.cached(whole or arguments.retrain), results)
    except FraudstreamError as error:
        sys.exit(str(error))
    finally:
        print(markdown(results))
    if whole:
        _rewrite_docs(results)


if __name__ == "__main__":
    main()
