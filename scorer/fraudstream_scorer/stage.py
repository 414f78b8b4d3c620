"""The scorer: features in, a decision for each row and reasons for each alert out."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.columns import TRANSACTIONS, Array, times_ms, to_numpy, with_columns
from fraudstream_schemas.control import Release, Thresholds
from fraudstream_schemas.events import ACTIONS, Alert, Decision, Reason, Transaction
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import Controls
from fraudstream_scorer.explain.reasons import top_reasons

ALLOW, REVIEW, DECLINE = range(3)


@dataclass(frozen=True)
class Scored:
    """The rows with their decisions, and the reasons of each alert by its row."""

    rows: ValidatedBatch
    reasons: dict[int, list[Reason]]

    def decisions(self) -> Iterator[Decision]:
        return to_structs(Decision, self.rows.batch)

    def alerts(self) -> list[Alert]:
        if not self.reasons:
            return []
        rows = sorted(self.reasons)
        fields = list(dict.fromkeys([*TRANSACTIONS.names, *Decision.__struct_fields__]))
        batch = self.rows.batch.select(fields).take(np.array(rows))
        reasons = map(self.reasons.__getitem__, rows)
        return list(to_structs(Alert, batch, transaction=to_structs(Transaction, batch), reasons=reasons))


def actions(scores: Array, thresholds: Thresholds) -> Array:
    chosen = (scores >= thresholds.review).astype(np.int8)
    if thresholds.decline is not None:
        chosen[scores >= thresholds.decline] = DECLINE
    return chosen


def score(rows: ValidatedBatch, controls: Controls, explain: bool = True) -> Scored:
    """Decides on each row by the release in force at its time, then by the rules. There must be a release."""
    if rows.batch["card_id"].null_count:
        needs_card = np.zeros(len(rows.batch), bool)
        for in_force, covered in controls.releases.in_force(times_ms(rows.batch)):
            needs_card[covered] = in_force.model.inputs.needs_card
        cardless = needs_card & to_numpy(rows.batch["card_id"].is_null())
        rows = rows.rejecting(cardless, "no_card", "card_id is missing, and the model was trained with cards")

    batch, length = rows.batch, len(rows.batch)
    scores, chosen, version = np.empty(length), np.empty(length, np.int8), np.empty(length, np.int32)
    used: list[Release] = []
    reasons: dict[int, list[Reason]] = {}
    for in_force, covered in controls.releases.in_force(times_ms(batch)):
        part, model = batch if len(covered) == length else batch.take(covered), in_force.model
        matrix = model.matrix(part)
        scores[covered] = part_scores = model.scores(matrix)
        chosen[covered] = part_actions = actions(part_scores, in_force.release.thresholds)
        version[covered] = len(used)
        used.append(in_force.release)
        if explain and len(alerts := np.flatnonzero(part_actions)):
            alerted = part.select(TRANSACTIONS.names).take(alerts)
            explained = top_reasons(model, alerted, matrix.take(alerts, axis=1))
            reasons.update(zip(covered[alerts].tolist(), explained, strict=True))
    ruling = controls.rulebook.apply(batch, scores, chosen)
    if explain:
        reasons = ruling.among(reasons)
    columns = ruling.columns | {
        "score": scores,
        "decision": pa.array(ACTIONS).take(ruling.actions),
        "model": pa.array([release.model for release in used], pa.string()).take(version),
        "release": pa.array([release.id for release in used], pa.string()).take(version),
    }
    return Scored(rows.with_batch(with_columns(batch, columns)), reasons)
