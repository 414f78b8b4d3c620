"""Joins decisions with a file's labels, and computes the basic detection metrics."""

from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import fingerprints
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import REVERSAL, Array, kind_codes, one_batch, times_ms, to_numpy


@dataclass(frozen=True)
class Outcomes:
    """Decided transactions in time order, with their true labels."""

    times: Array
    cards: Array
    amounts: Array
    is_fraud: Array
    scores: Array
    alerted: Array

    @classmethod
    def of(cls, stream: Stream, decided: pa.Table) -> "Outcomes":
        """Looks up each decided transaction in the stream. One with no label is genuine, and a reversal is left out."""
        names = ["transaction_id", "event_time", "card_id", "amount", "kind", "is_fraud"]
        rows = pa.Table.from_batches(batch.select(names) for batch in stream.batches())
        positions = to_numpy(pc.index_in(decided["transaction_id"], rows["transaction_id"].combine_chunks()))
        order = np.argsort(positions, kind="stable")
        order = order[kind_codes(one_batch(rows.select(["amount", "kind"])))[positions[order]] != REVERSAL]
        rows, decided = rows.take(positions[order]), decided.take(order)
        return cls(
            times_ms(rows),
            fingerprints(pc.coalesce(rows["card_id"], rows["transaction_id"])),
            to_numpy(rows["amount"]),
            to_numpy(rows["is_fraud"].fill_null(False)),
            to_numpy(decided["score"]),
            to_numpy(pc.not_equal(decided["decision"], "allow")),
        )

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, chosen: Array) -> "Outcomes":
        return Outcomes(*(getattr(self, field.name)[chosen] for field in fields(self)))


def detection(outcomes: Outcomes) -> dict[str, float | None]:
    """Returns counts, precision, recall and average precision. A metric with nothing to divide by is None."""
    from sklearn.metrics import average_precision_score

    frauds, alerts = int(outcomes.is_fraud.sum()), int(outcomes.alerted.sum())
    caught = int((outcomes.is_fraud & outcomes.alerted).sum())
    return {
        "transactions": len(outcomes),
        "frauds": frauds,
        "alerts": alerts,
        "precision": caught / alerts if alerts else None,
        "recall": caught / frauds if frauds else None,
        "average_precision": float(average_precision_score(outcomes.is_fraud, outcomes.scores)) if frauds else None,
    }
