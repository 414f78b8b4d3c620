"""What fifty rules and a list of 100,000 cards cost the scorer: `python -m benchmarks.rules`.

Rates are for a second of this process's CPU, the Kafka client's threads included.
"""

import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from benchmarks.small_detector import stream_and_model
from fraudstream.offline.driver import FastPath
from fraudstream.sandbox.servers import sandbox
from fraudstream.settings import Settings
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import OutputBatch, Records
from fraudstream_schemas.codecs.arrow import arrow_messages, from_arrow, to_arrow
from fraudstream_schemas.codecs.json import encode, record_keys
from fraudstream_schemas.columns import TRANSACTIONS, slices, times_ms, to_numpy
from fraudstream_schemas.control import Rule
from fraudstream_schemas.topics import Topics
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.rules.lists import ENTRIES
from fraudstream_scorer.stage import score

ROUNDS = 31
CONDITIONS = (
    "card_count_1h > {n} + 4 and amount < 2",
    "amount > ({n} + 8) * card_amount_mean_30d and card_count_30d > 5",
    "country in ['X{n}', 'Y{n}', 'Z{n}'] and channel == 'online' and score > 0.01",
    "merchant_id == 'closed-{n}' or merchant_fraud_rate_7d > 0.5 + {n} / 20",
    "is_night and card_same_device_count_30d == 0 and amount / card_amount_mean_24h > 20 + {n}",
)


def _stage(message: bytes, controls: ScorerControls) -> None:
    score(ValidatedBatch.whole(from_arrow(message)), controls)


def _outputs(message: bytes, controls: ScorerControls) -> OutputBatch:
    scored, output, topics = score(ValidatedBatch.whole(from_arrow(message)), controls), OutputBatch(), Topics()
    alerts = scored.alerts()
    output.add(Records(topics.decisions, encode(scored.decisions()), record_keys(scored.rows.batch)))
    output.add(Records(topics.alerts, encode(alerts), [alert.card_id for alert in alerts]))
    output.add(Records(topics.features, list(arrow_messages(scored.rows.batch))))
    return output


def _worker(committer: Committer, message: bytes, controls: ScorerControls) -> None:
    """Does all that a scorer does with a batch once it has fetched it."""
    committer.commit(_outputs(message, controls))
    committer.wait()


def _measure(committer: Committer) -> None:
    with TemporaryDirectory() as folder:
        stream, cut_ms, model = stream_and_model(Path(folder), cards=1_000)
    path = FastPath(Settings.model_construct())
    path.publish(model.records("first"))
    features = path.features(stream.whole().select(TRANSACTIONS.names))
    features = features.filter(times_ms(features) >= cut_ms)[:20_000]

    rules = [
        Rule(f"r{n}-{kind}", condition.format(n=n), "review", shadow=n == 9)
        for n in range(10)
        for kind, condition in enumerate(CONDITIONS)
    ]
    cards = [*features["card_id"].unique().to_pylist()[:2], *(f"stolen-{number}" for number in range(99_998))]
    entries = pa.RecordBatch.from_pylist(
        [{"list": "block", "field": "card_id", "value": each} for each in cards], ENTRIES
    )
    controls = path.controls
    rulebooks = controls.rulebook, controls.rulebook.with_rules(1, rules).with_entries(2, entries)
    controls.rulebook = rulebooks[1]
    ruled = np.mean(to_numpy(path.decide(features).rows.batch["decided_by"].is_valid()))
    print(f"{len(rules)} rules and {len(entries):,} cards decide {ruled:.2%} of {len(features):,} payments.\n")
    print("| Work | Batch | Without, a second | With, a second | Cost | Added to a batch |\n|---|---|---|---|---|---|")
    for name, work, size in (
        ("the scorer, writing to Kafka", partial(_worker, committer), 20_000),
        ("the scorer, writing to Kafka", partial(_worker, committer), 2_000),
        ("the scorer, writing to Kafka", partial(_worker, committer), 1),
        ("the same without Kafka", _outputs, 20_000),
        ("scoring alone", _stage, 20_000),
    ):
        rows = features[: 20 * size]
        messages, seconds = list(map(to_arrow, slices(rows, size))), (list[float](), list[float]())
        for _ in range(ROUNDS):
            for controls.rulebook, taken in zip(rulebooks, seconds, strict=True):
                start = time.process_time()
                for message in messages:
                    work(message, controls)
                taken.append(time.process_time() - start)
        plain, with_rules = map(median, seconds)
        print(
            f"| {name} | {size:,} | {len(rows) / plain:,.0f} | {len(rows) / with_rules:,.0f} "
            f"| {1 - plain / with_rules:.1%} | {1000 * (with_rules - plain) / len(messages):.2f} ms |"
        )


def main() -> None:
    with sandbox() as servers:
        kafka = Kafka(Settings(**servers.addresses))
        create_topics(kafka)
        with closing(Committer(kafka, "benchmark")) as committer:
            _measure(committer)


if __name__ == "__main__":
    main()
