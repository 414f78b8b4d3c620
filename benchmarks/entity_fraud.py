"""Rehearses card testing and a device farm, with the default features alone and with those that training finds."""

import argparse
import logging

from fraudstream.evaluation.rehearsal import RehearsalData, rehearse
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenarios import SCENARIOS
from fraudstream_schemas.time import DAY_MS, to_ms

_SCENARIOS = ["card-testing", "device-farm"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.entity_fraud", description=__doc__)
    parser.add_argument("--scenarios", nargs="+", choices=_SCENARIOS, default=_SCENARIOS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--cards", type=int, default=1_000)
    parser.add_argument("--genuine-rows", type=int, default=30_000, help="training.max_genuine_rows")
    parser.add_argument("--policy", default="auto")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for name, seed in ((name, seed) for name in arguments.scenarios for seed in arguments.seeds):
        data = RehearsalData.of(SCENARIOS[name].model_copy(update={"seed": seed, "cards": arguments.cards}))
        losses = []
        for discover in (False, True):
            settings = Settings(training={"max_genuine_rows": arguments.genuine_rows, "discover": discover})
            (result,) = rehearse(data, settings, [arguments.policy]).values()
            losses.append(result.lost[result.planted].sum())
            days = [(to_ms(each.trained_at) - data.start_ms) // DAY_MS for each in result.models if each.promoted]
            print(f"{name}, seed {seed}, discover {discover}: {result.figures()}; promoted after {days} days")
        attempted = result.outcomes.amounts[result.planted].sum()
        print(f"| {name} | {seed} | {attempted:,.0f} | {losses[0]:,.0f} | {losses[1]:,.0f} |", end=" ")
        print(f"{1 - losses[1] / losses[0]:.0%} |", flush=True)


if __name__ == "__main__":
    main()
