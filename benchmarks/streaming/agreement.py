"""Checks that every contender gives the same features and scores for the same payments."""

import json
import time

import numpy as np
import pyarrow as pa
import xgboost

from benchmarks.streaming.contenders import PEERS, Contender
from benchmarks.streaming.harness import Harness
from benchmarks.streaming.loads import CHECKED
from benchmarks.streaming.models import COMMON_FEATURES, common_matrix
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.errors import FraudstreamError

SCORE_TOLERANCE = 1e-6


def check_agreement(harness: Harness, contender: Contender) -> float:
    """Raises unless the features equal those computed in process. Returns the scores' largest gap from XGBoost's."""
    rows = harness.rows(CHECKED)
    with harness.running(contender, CHECKED, contender.for_rate[0], features=True) as running:
        running.reach(len(rows))
        # The offsets can show a moment before the decisions of the same transaction do.
        time.sleep(0.5)
        kafka = running.kafka
        decisions = featured = [json.loads(message.value or b"") for message in kafka.read_all(kafka.topics.decisions)]
        if contender not in PEERS:
            batches = (from_arrow(message.value or b"") for message in kafka.read_all(kafka.topics.features))
            featured = [row for batch in batches for row in batch.to_pylist()]

    matrix = common_matrix(rows)
    if not np.array_equal(_in_order(featured, rows, COMMON_FEATURES).astype(np.float32), matrix[:, 1:], equal_nan=True):
        raise FraudstreamError(f"{contender.title} gives other features")
    expected = xgboost.Booster(model_file=bytearray(harness.models.common.model)).inplace_predict(matrix)
    gap = float(np.abs(_in_order(decisions, rows, ("score",))[:, 0] - expected).max())
    if not gap <= SCORE_TOLERANCE:
        raise FraudstreamError(f"{contender.title} gives scores up to {gap:.2g} away from XGBoost's")
    return gap


def _in_order(outputs: list[dict[str, object]], rows: pa.RecordBatch, fields: tuple[str, ...]) -> np.ndarray:
    by_id = {output["transaction_id"]: output for output in outputs}
    if not len(outputs) == len(by_id) == len(rows):
        raise FraudstreamError(f"{len(rows)} payments got {len(outputs)} outputs, with {len(by_id)} different ids")
    return np.array([[by_id[name][field] for field in fields] for name in rows["transaction_id"].to_pylist()], float)
