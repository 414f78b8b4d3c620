"""`fraudstream links` on planted rings: `python -m benchmarks.links [FILE]`. Without FILE, on simulated traffic."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.rings import DEVELOPMENT, HELD_OUT, Planter, add_lookalikes, judge, plant
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.simulator.scenario_schema import Scenario
from fraudstream_producer.simulator.scenarios import simulate

ROWS, RINGS_OF_EACH_SHAPE = 1_000_000, 10


def links(rows: pa.Table) -> tuple[dict[str, int], float]:
    """Returns each grouped card's group, and the seconds that the whole command took."""
    with TemporaryDirectory() as folder:
        file, out = Path(folder, "rows.parquet"), Path(folder, "groups.parquet")
        pq.write_table(rows, file)
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "fraudstream", "links", file, "--out", out], check=True, stdout=subprocess.DEVNULL
        )
        seconds, found = time.perf_counter() - began, pq.read_table(out).to_pydict()
    return dict(zip(found["card_id"], found["group"], strict=True)), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--seed", type=int, default=101)
    options = parser.parse_args()
    if options.file:
        stream = read_file(options.file, time.time_ns() // 1_000_000)
    else:
        stream = simulate(Scenario(name="rings", cards=6_000, days=92, seed=options.seed))
    traffic = stream.whole()[:ROWS]
    few_cards = len(traffic["card_id"].unique()) < 1_000

    print("| Planted | Transactions | Cards in rings | Grouped | Precision | Recall | Seconds |")
    print("|---" * 7 + "|")
    recalls: dict[str, float] = {}
    for title, shapes in {
        "Nothing": None,
        "Look-alikes": (),
        "Look-alikes and development rings": DEVELOPMENT,
        "Look-alikes and held-out rings": HELD_OUT,
    }.items():
        planter = Planter(traffic, options.seed)
        if shapes is not None:
            plant(planter, shapes, *((1, (4, 6)) if few_cards else (RINGS_OF_EACH_SHAPE,)))
            add_lookalikes(planter)
        groups, seconds = links(rows := planter.table())
        scores = judge(planter.rings, groups)
        recalls |= scores.recall_by_shape
        quality = f"{scores.precision:.3f} | {scores.recall:.3f}" if shapes else " | "
        print(
            f"| {title} | {len(rows):,} | {len(planter.rings)} | {len(groups)} | {quality} | {seconds:.0f} |",
            flush=True,
        )
    print("Recall by shape:", ", ".join(f"{shape} {recall:.2f}" for shape, recall in recalls.items()))


if __name__ == "__main__":
    main()
