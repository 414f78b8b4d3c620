"""Rehearses scenarios, and prints each policy's losses, alarms and retrainings. It can draw the docs' timeline."""

import argparse
import logging
import time
from pathlib import Path

from fraudstream.evaluation.rehearsal import RehearsalData, rehearse
from fraudstream.evaluation.reports.rehearsal import timeline_chart
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenarios import SCENARIOS
from fraudstream_schemas.time import DAY_MS, to_ms

_TIMELINE = Path(__file__).parents[1] / "docs" / "images" / "timeline.svg"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.rehearsal", description=__doc__)
    parser.add_argument("scenarios", nargs="+", choices=list(SCENARIOS))
    parser.add_argument("--policies", nargs="+", default=["auto"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--genuine-rows", type=int, help="a smaller training.max_genuine_rows, to save time")
    parser.add_argument("--timeline", action="store_true", help="draw the last run into the docs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    settings = Settings(training={"max_genuine_rows": arguments.genuine_rows} if arguments.genuine_rows else {})
    for name, seed in ((name, seed) for name in arguments.scenarios for seed in arguments.seeds):
        started, cpu_started = time.perf_counter(), time.process_time()
        data = RehearsalData.of(SCENARIOS[name].model_copy(update={"seed": seed}))
        results = rehearse(data, settings, arguments.policies)
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_started
        print(f"{name}, seed {seed}: {len(data.stream):,} transactions in {wall:.0f} s ({cpu:.0f} s of CPU)")
        origin_ms = data.onset_ms or data.start_ms
        for policy, result in results.items():
            events = [(each.window_end, f"{each.kind} ({each.detail})") for each in result.alarms()]
            events += [
                (each.trained_at, f"{'promoted' if each.promoted else 'refused'}: {each.trigger}")
                for each in result.models
            ]
            print(f"  {policy}: {result.figures()}")
            for when, event in sorted(events):
                print(f"    day {(to_ms(when) - origin_ms) / DAY_MS:g}: {event}", flush=True)
    if arguments.timeline:
        _TIMELINE.write_text(timeline_chart(data, results))


if __name__ == "__main__":
    main()
