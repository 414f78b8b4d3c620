"""An untuned XGBoost to compare `backtest` with: `python -m benchmarks.baseline FILE [--entities COLUMN...]`.

It is tested on the last 20% of a Parquet file by time, and learns from the labels reported before that. It shares no
code with fraudstream.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import average_precision_score, roc_auc_score
from xgboost import XGBClassifier

TEST_FROM = 0.8
DAY_SECONDS = 86_400


def fraud_history(entity: pd.Series, seconds: np.ndarray, is_fraud: np.ndarray, delay_seconds: float) -> np.ndarray:
    """Returns, for each row, its entity's earlier payments with a reported outcome, their frauds, and the ratio."""
    known, frauds = np.zeros(len(entity)), np.zeros(len(entity))
    for rows in entity.groupby(entity).indices.values():
        reported = np.searchsorted(seconds[rows], seconds[rows] - delay_seconds)
        known[rows], frauds[rows] = reported, np.r_[0, is_fraud[rows].cumsum()][reported]
    return np.c_[known, frauds, frauds / (known + 1)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.baseline", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--time", default="event_time", help="the column of times, or of seconds")
    parser.add_argument("--label", default="is_fraud", help="the column of labels")
    parser.add_argument("--entities", nargs="+", default=[], help="text columns whose reported fraud is an input")
    parser.add_argument("--label-delay-days", type=float, default=7)
    arguments = parser.parse_args()

    rows = pd.read_parquet(arguments.file).sort_values(arguments.time, kind="stable", ignore_index=True)
    times, is_fraud = rows.pop(arguments.time), rows.pop(arguments.label).to_numpy(int)
    seconds = (times if pd.api.types.is_numeric_dtype(times) else (times - times[0]).dt.total_seconds()).to_numpy()
    delay_seconds = arguments.label_delay_days * DAY_SECONDS
    histories = [fraud_history(rows[name], seconds, is_fraud, delay_seconds) for name in arguments.entities]
    inputs = np.column_stack([rows.select_dtypes("number"), seconds % DAY_SECONDS, *histories])

    test_start = seconds[int(TEST_FROM * len(seconds))]
    train, test = seconds < test_start - delay_seconds, seconds >= test_start
    scores = XGBClassifier().fit(inputs[train], is_fraud[train]).predict_proba(inputs[test])[:, 1]
    print(f"{test.sum():,} test rows with {is_fraud[test].sum():,} frauds")
    print(f"Average precision {average_precision_score(is_fraud[test], scores):.3f}")
    print(f"AUC ROC {roc_auc_score(is_fraud[test], scores):.3f}")


if __name__ == "__main__":
    main()
