"""Compares the `auto` policy with `psi` and `daily` on each kind of new fraud. The method is in docs/results.md."""

import argparse
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from fraudstream.evaluation.rehearsal import RehearsalData, RehearsalRun, with_policy
from fraudstream.settings import Settings
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_producer.stream import Stream
from fraudstream_schemas.time import DAY_MS, day_start

KINDS = {
    "gift-cards": {"pattern": "gift-cards"},
    "just-under": {"pattern": "just-under"},
    "gradual-night-shift": {"pattern": "night-shift", "ramp_days": 14},
    # The policy's settings were chosen on the three above, with other seeds. These played no part.
    "split-purchase": {"pattern": "split-purchase"},
    "account-takeover": {"pattern": "account-takeover"},
    # These were written after the policy was fixed.
    "recurring-fuel-runs": {
        "pattern": {"payments": 4, "gap": "3h", "amount": 2.5, "amount_spread": 0.2, "category": "fuel"},
        "days": 8,
        "every_days": 14,
    },
    "evening-sprees": {"pattern": {"payments": 5, "gap": "25m", "hours": (19, 23), "amount": 1.5, "amount_of": "card"}},
}
_BUDGETS = (0.01, 0.02)
_LIVE_FROM_DAY, _FIRST_ONSET_DAY, _DAYS_BETWEEN_ONSETS, _DAYS_AFTER = 50, 65, 3, 31
_GENUINE_ROWS = 5_000


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.drift", description=__doc__)
    parser.add_argument("--file", type=Path, help="a labelled file of 125 days or more, instead of the simulator")
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10))
    parser.add_argument("--policies", nargs="+", default=["psi", "auto", "daily"])
    parser.add_argument("--incidents", type=float, default=25, help="a day, for every 10,000 cards")
    parser.add_argument("--log", type=Path, help="keeps each result, so that a run can be continued")
    return parser.parse_args()


def _trials(seed: int, kinds: list[str], from_file: Stream | None, arguments: argparse.Namespace) -> Iterator[dict]:
    """Yields each policy's losses. All policies act as `psi` until the first label of the new fraud can come."""
    onset_day = _FIRST_ONSET_DAY + seed % 10 * _DAYS_BETWEEN_ONSETS
    plain = Scenario(name="trial", seed=seed, days=onset_day + _DAYS_AFTER, live_from_day=_LIVE_FROM_DAY)
    stream = from_file or simulate(plain)
    onset_ms = day_start(stream.times[0]) + onset_day * DAY_MS
    stream = Stream.of(stream.name, stream.whole()[: stream.rows_before(onset_ms + _DAYS_AFTER * DAY_MS)])
    with TemporaryDirectory() as folder:
        base = Settings(training={"max_genuine_rows": _GENUINE_ROWS}, retrain={"policy": "psi"})
        first = RehearsalRun(RehearsalData.of(plain, stream), base, Path(folder))
        budgets = [base.model_copy(update={"budget": base.budget.model_copy(update={"share": s})}) for s in _BUDGETS]
        at_onset = [first.fork(settings).advance(onset_ms) for settings in budgets]
        for kind in kinds:
            fraud = Fraud(**KINDS[kind], incidents=arguments.incidents, from_day=onset_day)
            data = RehearsalData.of(plain.model_copy(update={"fraud": (fraud,)}), stream)
            for run in at_onset:
                shared = run.fork(run.settings, data).advance(onset_ms + base.label_delay.ms)
                earlier = shared.result().figures()["retrainings"]
                for policy in arguments.policies:
                    result = shared.fork(with_policy(policy, run.settings)).advance().result()
                    after = result.outcomes.times >= onset_ms
                    yield {
                        "kind": kind,
                        "budget": run.settings.budget.share,
                        "seed": seed,
                        "policy": policy,
                        "new": result.lost[result.planted].sum(),
                        "other": result.lost[after & ~result.planted].sum(),
                        "retrainings": result.figures()["retrainings"] - earlier,
                        "refused": sum(not record.promoted for record in result.models),
                        "detected": result.figures()["days_to_detect"],
                    }


def _table(results: list[dict], policies: list[str]) -> Iterator[str]:
    sums, seeds = defaultdict(lambda: defaultdict(Counter)), defaultdict(set)
    for each in results:
        row = each["kind"], each["budget"]
        sums[row][each["policy"]].update({name: each[name] for name in ("new", "other", "retrainings")})
        seeds[row].add(each["seed"])
    yield (
        "| New fraud | Budget | Seeds | Policy | Share of daily's saving "
        "| Retrainings, of daily's | Other fraud, against psi |\n|---|---|---|---|---|---|---|"
    )
    for (kind, budget), row in sums.items():
        psi, daily = row["psi"], row["daily"]
        for policy in (name for name in policies if name not in ("psi", "daily")):
            totals = row[policy]
            yield (
                f"| {kind} | {budget:.0%} | {len(seeds[kind, budget])} | {policy} "
                f"| {(psi['new'] - totals['new']) / (psi['new'] - daily['new']):.0%} "
                f"| {totals['retrainings']} of {daily['retrainings']} | {totals['other'] / psi['other'] - 1:+.1%} |"
            )


def main() -> None:
    arguments = _arguments()
    logging.disable(logging.WARNING)
    from_file, log = arguments.file and read_file(arguments.file, time.time_ns() // 10**6), arguments.log
    results = list(map(json.loads, log.read_text().splitlines())) if log and log.exists() else []
    for seed in arguments.seeds:
        done = {each["kind"] for each in results if each["seed"] == seed}
        if kinds := [kind for kind in arguments.kinds if kind not in done]:
            results += _trials(seed, kinds, from_file, arguments)
        if log:
            log.write_text("".join(f"{json.dumps(each)}\n" for each in results))
    print(*_table(results, arguments.policies), sep="\n")


if __name__ == "__main__":
    main()
