"""Wall time and peak memory of each command, on simulated files of several sizes."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from fraudstream.sandbox.servers import sandbox

_COMMANDS = ("features", "score", "replay", "train")
_PART_ROWS, _PART_CARDS, _DAYS = 1_000_000, 6_000, 120
_TRAINING_ROWS = 100_000


def write_transactions(path: Path, rows: int, in_order: bool) -> None:
    """Writes a simulated file. Each million rows has its own cards over the same days, so a larger file is busier."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    from fraudstream.offline.output import open_writer
    from fraudstream_producer.files.reader import read_file
    from fraudstream_producer.simulator.scenario_schema import Scenario
    from fraudstream_producer.simulator.scenarios import simulate
    from fraudstream_schemas.columns import ROWS

    schema = pa.schema(field for field in ROWS if field.name not in ("attributes", "texts", "reported_at"))
    with open_writer(path, schema) as writer:
        for seed, start in enumerate(range(0, rows, _PART_ROWS)):
            wanted = min(_PART_ROWS, rows - start)
            cards = max(10, _PART_CARDS * wanted // _PART_ROWS)
            part = simulate(Scenario(name="benchmark", cards=cards, days=_DAYS, seed=seed)).whole()
            assert len(part) >= wanted, f"the simulator made {len(part):,} rows, and {wanted:,} are needed"
            part = part.select(schema.names).take(np.random.default_rng(seed).permutation(wanted))
            for name in ("transaction_id", "card_id"):
                ids = pc.binary_join_element_wise(part[name], str(seed), "-")
                part = part.set_column(schema.get_field_index(name), name, ids)
            writer.write_batch(part)
    if in_order:
        stream = read_file(path, time.time_ns() // 10**6)
        with open_writer(path, schema) as writer:
            for batch in stream.batches():
                writer.write_batch(batch.select(schema.names))


def measure(folder: Path, *arguments: str, variables: Mapping[str, str] | None = None) -> str:
    """Runs a command, and returns its seconds, CPU seconds and peak megabytes as cells of a table."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("FRAUDSTREAM_")}
    command, started = [sys.executable, "-m", "fraudstream", *arguments], time.perf_counter()
    with (folder / "log").open("w+") as log:
        child = subprocess.Popen(command, cwd=folder, env={**environment, **(variables or {})}, stdout=log, stderr=log)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.perf_counter() - started
    if child.returncode:
        sys.exit(f"fraudstream {' '.join(arguments)} failed:\n{(folder / 'log').read_text()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{seconds:.2f} | {usage.ru_utime + usage.ru_stime:.2f} | {peak_bytes / 1e6:,.0f}"


def _generate(path: Path, rows: int, in_order: bool) -> None:
    # In another process, because a child's peak memory starts from that of its parent.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_transactions, path, rows, in_order).result()


def _run(folder: Path, command: str, file: str, out: str) -> str:
    if command == "train":
        return measure(folder, command, file, variables={"FRAUDSTREAM_HOME": "other-home"})
    if command != "replay":
        return measure(folder, command, file, "--out", out)
    with sandbox() as servers:
        variables = {f"FRAUDSTREAM_{name.upper()}": address for name, address in servers.addresses.items()}
        return measure(folder, command, file, variables=variables)


def _table(folder: Path, options: argparse.Namespace) -> Iterator[str]:
    file, out = f"transactions.{options.format}", f"out.{options.out}"
    yield "| Command | Rows | Seconds | CPU seconds | Peak MB |\n|---|---|---|---|---|"
    yield f"| `--help` | | {measure(folder, '--help')} |"
    # The model for `score`. These first runs also fill Numba's cache.
    _generate(folder / file, _TRAINING_ROWS, in_order=True)
    measure(folder, "train", file)
    for command in ("features", "score"):
        _run(folder, command, file, out)
    for rows in options.rows:
        _generate(folder / file, rows, options.sorted)
        for command in options.commands:
            if command != "train" or rows >= _TRAINING_ROWS:
                yield f"| `{command}` | {rows:,} | {_run(folder, command, file, out)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 1_000_000])
    parser.add_argument("--commands", nargs="+", choices=_COMMANDS, default=_COMMANDS, help="train skips small files")
    parser.add_argument("--format", choices=("csv", "parquet"), default="csv", help="of the file read")
    parser.add_argument("--out", choices=("csv", "parquet"), default="parquet", help="of the file written")
    parser.add_argument("--sorted", action="store_true", help="rows in time order, instead of shuffled")
    with TemporaryDirectory() as folder:
        for line in _table(Path(folder), parser.parse_args()):
            print(line, flush=True)


if __name__ == "__main__":
    main()
