"""Detection on the Fraud Detection Handbook's data by the book's protocol: `python -m benchmarks.handbook FILE`."""

import argparse
import time
from pathlib import Path

import numpy as np
from sklearn.metrics import average_precision_score

from fraudstream.evaluation.backtest import Period, backtest
from fraudstream.evaluation.bootstrap import card_precision_by_day
from fraudstream.evaluation.metrics import Outcomes
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import DEFAULT_FEATURES, TRANSACTION_FEATURES, FeaturePolicy
from fraudstream_core.hashing import fingerprints
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.schedule import RetrainPolicy
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.time import DAY_MS

WEEK_MS = 7 * DAY_MS
CARD_FEATURES = [name for name in DEFAULT_FEATURES if not name.startswith("merchant_")]
# These three suit the Handbook's simulator, in which a compromised terminal gives only fraud for weeks.
STREAK_FEATURES = ("merchant_fraud_run_30d", "merchant_run_days_30d", "merchant_days_since_genuine_30d")
DEFAULT_SET = "Those, and the entity features that training chooses"
FEATURE_SETS = {
    "Amount and calendar": list(TRANSACTION_FEATURES),
    "Those, and the card's 1 h and 24 h windows": [
        name for name in CARD_FEATURES if not name.endswith("d") or name in TRANSACTION_FEATURES
    ],
    "Those, and its 7 and 30 days": CARD_FEATURES,
    "Those, and merchant risk without the three streak features": [
        name for name in DEFAULT_FEATURES if name not in STREAK_FEATURES
    ],
    "All the default features": list(DEFAULT_FEATURES),
    DEFAULT_SET: list(DEFAULT_FEATURES),
}


def date_ms(text: str) -> int:
    return int(np.datetime64(text, "ms").astype(np.int64))


def protocol_week(stream: Stream, outcomes: Outcomes, start_ms: int) -> Outcomes:
    """Returns a test week without the cards known to be compromised on each day, as the book does.

    A card is known once a fraud of it, made no more than two weeks before the test week, has been reported.
    """
    rows = stream.whole()
    cards, frauds = fingerprints(rows["card_id"]), to_numpy(rows["is_fraud"]) & (stream.times >= start_ms - 2 * WEEK_MS)
    kept = np.zeros(len(outcomes), bool)
    for day_ms in range(start_ms, start_ms + WEEK_MS, DAY_MS):
        today = np.flatnonzero(outcomes.times // DAY_MS == day_ms // DAY_MS)
        kept[today] = ~np.isin(outcomes.cards[today], cards[frauds & (stream.times < day_ms - WEEK_MS)])
    return outcomes[kept]


def compare_feature_sets(stream: Stream, start_ms: int, titles: list[str]) -> None:
    print("| Features | Average precision | Card precision@100 |\n|---|---|---|")
    for title in titles:
        settings = Settings(
            features=FeaturePolicy(base=tuple(FEATURE_SETS[title])),
            retrain=RetrainPolicy(policy="never"),
            training=TrainingPolicy(discover=title == DEFAULT_SET),
        )
        outcomes = backtest(stream, settings, Period(start_ms, start_ms + 4 * WEEK_MS), explain=False).outcomes
        weeks = [protocol_week(stream, outcomes, start_ms + number * WEEK_MS) for number in range(4)]
        precision = np.mean([average_precision_score(week.is_fraud, week.scores) for week in weeks])
        cards = np.mean([card_precision_by_day(week, 100).mean() for week in weeks])
        print(f"| {title} | {precision:.3f} | {cards:.3f} |", flush=True)


def alert_rates(stream: Stream) -> None:
    start_ms = date_ms("2018-06-06")
    run = backtest(stream, Settings(), Period(start_ms), explain=False)
    weeks = (run.outcomes.times - start_ms) // WEEK_MS
    rates = np.bincount(weeks, run.outcomes.alerted) / np.bincount(weeks)
    print(f"Weekly alert rates across {len(run.models)} retrainings:", ", ".join(f"{rate:.2%}" for rate in rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--test-from", default="2018-08-08", help="the first day of four test weeks")
    parser.add_argument("--default-only", action="store_true", help="leave out the ablation and the alert rates")
    arguments = parser.parse_args()
    stream = read_file(arguments.file, time.time_ns() // 1_000_000)
    titles = [DEFAULT_SET] if arguments.default_only else list(FEATURE_SETS)
    compare_feature_sets(stream, date_ms(arguments.test_from), titles)
    if not arguments.default_only:
        alert_rates(stream)


if __name__ == "__main__":
    main()
