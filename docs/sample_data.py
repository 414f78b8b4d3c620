"""Writes the tutorial's simulated payments: `python docs/sample_data.py FOLDER`."""

import sys
from pathlib import Path

import pyarrow as pa
from pyarrow import csv

from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.scenarios import simulate


def main(folder: Path) -> None:
    fraud = (Fraud(pattern="stolen-cards", incidents=20), Fraud(pattern="tiny-charges", incidents=5))
    stream = simulate(Scenario(name="tutorial", cards=300, days=84, fraud=fraud))
    rows = pa.table(stream.whole()).drop_columns("reported_at")
    payments = rows.select([name for name in rows.schema.names if rows[name].null_count < len(rows)])
    history_rows = len(payments) * 2 // 3
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"history.csv": payments[:history_rows], "recent.csv": payments[history_rows:]}.items():
        csv.write_csv(rows, folder / name)
        print(f"{folder / name}: {len(rows):,} payments")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
