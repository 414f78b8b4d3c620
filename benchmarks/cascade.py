"""What the cascade costs in recall, and the rate at which it lets the slow models serve over Kafka.

python -m benchmarks.cascade          simulated traffic: recall and rate
python -m benchmarks.cascade FILE     a labelled file: recall alone
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.streaming.contenders import DEFAULT
from benchmarks.streaming.harness import open_harness
from benchmarks.streaming.loads import TRAINING, Load
from benchmarks.streaming.models import Models
from benchmarks.streaming.rates import measure_rate
from fraudstream.cli.terminal import show
from fraudstream.evaluation.comparison.splits import FeatureTable, Split
from fraudstream.settings import Settings
from fraudstream_producer.files.config import FileFormat
from fraudstream_producer.files.reader import read_file
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_retrainer.fraud_history.snapshot import history_snapshot
from fraudstream_retrainer.training.baselines.cascade import recall_at
from fraudstream_retrainer.training.budget import DEFAULT_SHARE
from fraudstream_retrainer.training.dataset import Dataset
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_schemas.time import wall_clock_ms
from fraudstream_scorer.inference.composites import Cascade
from fraudstream_scorer.inference.serialization import deserialize
from fraudstream_scorer.model.model import Model

POLICIES = (
    TrainingPolicy(),
    TrainingPolicy(model="stack", cascade=True),
    TrainingPolicy(model="mars-ann-cbr", cascade=True),
)
LOAD = Load("cascade", "5,000 cards", 5_000, 100)
_SECONDS = 10


def recalls(model: Model, split: Split) -> dict[str, float | None]:
    """Returns the recall on the test rows, at the same share of alerts with the cascade and without."""
    predictor, names = deserialize(model.bundle.model)
    outcomes, matrix = split.outcomes, model.matrix(split.test)
    rows = Dataset(names, matrix, outcomes.is_fraud, np.ones(len(outcomes)), outcomes.times)
    cascade = predictor if isinstance(predictor, Cascade) else None
    return {
        "cleared": cascade and float((cascade.first_stage.margins(matrix) < cascade.threshold).mean()),
        "recall alone": cascade and recall_at(cascade.second_stage.margins(matrix), rows, DEFAULT_SHARE),
        "recall": recall_at(predictor.margins(matrix), rows, DEFAULT_SHARE),
    }


def main(file: str | None = None) -> None:
    stream = read_file(Path(file), wall_clock_ms(), True, FileFormat()) if file else simulate(TRAINING)
    results = {}
    with TemporaryDirectory() as folder:
        table = FeatureTable(stream, Settings.model_construct(), Path(folder), lambda rows: None)
        split = table.by_time()
        for policy in POLICIES:
            bundle = replace(split.trainer, policy=policy).train(split.train, split.as_of_ms).bundle
            results[policy.model] = recalls(Model(bundle), split)
            if not file:
                risk = history_snapshot(
                    table.trainer.history, split.trainer.features, table.trainer.keys, split.as_of_ms
                )
                with open_harness(Models(bundle, bundle, risk)) as harness:
                    rate = measure_rate(harness, DEFAULT, LOAD, None, _SECONDS)
                results[policy.model] |= {"a second": rate.per_second, "CPU s a million": rate.cpu_seconds}
    show({"test frauds": int(split.outcomes.is_fraud.sum()), "model": results}, as_json=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
