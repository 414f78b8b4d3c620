"""The two models: 300 trees for the common job, and what the product's own training makes."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import pyarrow as pa
import xgboost
from msgspec.structs import replace

from benchmarks.streaming.loads import TRAINING
from benchmarks.streaming.peers import cache_folder
from fraudstream.offline.driver import FastPath
from fraudstream.offline.files import train_file
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeaturePolicy
from fraudstream_producer.simulator.scenarios import simulate
from fraudstream_retrainer.stage import release_records
from fraudstream_retrainer.training.trainer import TrainingPolicy
from fraudstream_schemas.columns import TRANSACTIONS, Array, slices, to_numpy
from fraudstream_schemas.control import ControlRecord, Thresholds
from fraudstream_scorer.model.bundle import Bundle, Calibration, CheckRow
from fraudstream_scorer.model.model import Model

COMMON_FEATURES = tuple(
    f"card_{measure}_{window}" for window in ("1h", "24h") for measure in ("count", "amount_sum", "amount_mean")
)
COMMON_INPUTS = ["amount", *COMMON_FEATURES]
TREES, DEPTH = 300, 5
_COMMON_ROWS = 200_000


@dataclass(frozen=True)
class Models:
    common: Bundle
    default: Bundle
    merchant_risk: list[ControlRecord]

    @classmethod
    def trained(cls) -> "Models":
        stream = simulate(TRAINING)
        with TemporaryDirectory() as folder:
            as_of_ms = stream.time_at_share(1)
            first = train_file(
                stream,
                Settings.model_construct(training=TrainingPolicy(discover=False)),
                Path(folder),
                as_of_ms,
                lambda rows: None,
            )
        return cls(_common(stream.whole()[:_COMMON_ROWS], first.bundle), first.bundle, first.merchant_risk)

    @classmethod
    def cached(cls, retrain: bool = False) -> "Models":
        file = cache_folder() / "models.json"
        if retrain or not file.exists():
            file.write_bytes(msgspec.json.encode(cls.trained()))
        return msgspec.json.decode(file.read_bytes(), type=cls)

    def common_records(self) -> list[ControlRecord]:
        """The common job has no reasons, so nothing alerts."""
        return release_records(self.common, None, "benchmark", Thresholds(1.0))

    def default_records(self, review: float) -> list[ControlRecord]:
        return [*self.merchant_risk, *release_records(self.default, None, "benchmark", Thresholds(review))]

    def successor_records(self, number: int, review: float) -> list[ControlRecord]:
        """The default model under a new version, which a worker must load afresh."""
        manifest = self.default.manifest
        training = replace(manifest.training, as_of=manifest.training.as_of + timedelta(days=1 + number))
        bundle = Bundle(replace(manifest, training=training), self.default.model)
        return release_records(bundle, None, "benchmark", Thresholds(review))

    def threshold(self, rows: pa.RecordBatch, alert_share: float) -> float:
        """The score above which this share of the rows lie, once their first third has warmed the windows."""
        path, model = FastPath(Settings.model_construct()), Model(self.default)
        path.publish(self.merchant_risk)
        scores = np.concatenate([model.scores(model.matrix(path.features(part))) for part in slices(rows, 20_000)])
        return float(np.quantile(scores[len(scores) // 3 :], 1 - alert_share))


def common_matrix(rows: pa.RecordBatch) -> Array:
    """A row of the common job's inputs for each transaction."""
    path = FastPath(Settings(features=FeaturePolicy(base=COMMON_FEATURES)))
    features = path.features(rows.select(TRANSACTIONS.names))
    return np.column_stack([to_numpy(features[name]) for name in COMMON_INPUTS]).astype(np.float32)


def _common(rows: pa.RecordBatch, template: Bundle) -> Bundle:
    matrix = common_matrix(rows)
    # Some wrong labels, and no least weight for a leaf, so that nearly every branch grows to the full depth.
    labels = to_numpy(rows["is_fraud"]) ^ (np.random.default_rng(0).random(len(rows)) < 0.05)
    # A quarter of each label, so that no score reaches a half, from which fraudstream always alerts.
    data = xgboost.DMatrix(matrix, labels / 4, feature_names=COMMON_INPUTS)
    recipe = {"objective": "binary:logistic", "max_depth": DEPTH, "eta": 0.05, "min_child_weight": 0, "max_bin": 240}
    booster = xgboost.train(recipe | {"nthread": 1}, data, TREES)
    checked = matrix[-64:]
    check_rows = [
        CheckRow({name: None if np.isnan(x) else x for name, x in zip(COMMON_INPUTS, row, strict=True)}, score)
        for row, score in zip(checked.tolist(), booster.inplace_predict(checked).tolist(), strict=True)
    ]
    inputs = replace(template.manifest.inputs, names=COMMON_INPUTS, shares={})
    manifest = replace(template.manifest, inputs=inputs, calibration=Calibration(), reference={}, check_rows=check_rows)
    return Bundle(manifest, bytes(booster.save_raw("json")))
