"""Writes a wide simulated file on which to time discovery: `python -m benchmarks.wide_file wide.parquet`.

Its fraud follows an account, which no column names: it takes a pair of the integer codes to tell one.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fraudstream_schemas.columns import TIME
from fraudstream_schemas.time import DAY_MS

DAYS, NUMBERS, CATEGORIES = 182, 100, 11


def wide_table(rows: int, seed: int = 0) -> pa.Table:
    rng = np.random.default_rng(seed)

    def skewed(values: int, count: int) -> np.ndarray:
        return (values * rng.random(count) ** 3).astype(int)

    def with_gaps(values: np.ndarray, share: float) -> pa.Array:
        return pa.array(values, mask=rng.random(rows) < share)

    accounts = rows // 4
    account = skewed(accounts, rows)
    signal = rng.normal(size=rows)
    risk = -5.5 + 1.5 * signal + 4.5 * (rng.random(accounts) < 0.03)[account]
    columns = {
        "event_time": pa.array(np.sort(rng.integers(0, DAYS * DAY_MS, rows)) + 20_000 * DAY_MS, TIME),
        "amount": rng.lognormal(4, 1, rows).round(2),
        "is_fraud": rng.random(rows) < 1 / (1 + np.exp(-risk)),
        "issuer": rng.permutation(13_000)[skewed(13_000, accounts)][account],
        "address": with_gaps(rng.permutation(330)[skewed(330, accounts)][account], 0.1),
        "region": rng.permutation(500)[skewed(500, accounts)][account],
        "email_domain": with_gaps(np.char.add("d", skewed(60, accounts).astype(str))[account], 0.15),
        "device_info": with_gaps(np.char.add("model ", skewed(1_800, rows).astype(str)), 0.8),
        "browser": with_gaps(np.char.add("browser ", skewed(130, rows).astype(str)), 0.75),
    }
    columns |= {f"m{n}": with_gaps(rng.choice(list("abcd"), rows), rng.random() * 0.6) for n in range(CATEGORIES)}
    for n in range(NUMBERS):
        values = np.exp(signal * rng.random() * (n % 5 == 0) + rng.normal(size=rows))
        columns[f"v{n}"] = with_gaps((3 * values).round(3 if n % 2 else 0), rng.random() * 0.8)
    return pa.table(columns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--rows", type=int, default=590_000)
    arguments = parser.parse_args()
    pq.write_table(wide_table(arguments.rows), arguments.out)


if __name__ == "__main__":
    main()
