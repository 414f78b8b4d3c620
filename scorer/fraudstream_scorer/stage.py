"""The scoring stage: it takes a batch of features, and gives each row a decision and each alert its reasons."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa

from fraudstream_schemas.codecs.json import to_structs
from fraudstream_schemas.columns import (
    REVERSAL,
    TRANSACTIONS,
    Array,
    kind_codes,
    times_ms,
    to_numpy,
    with_column,
    with_columns,
)
from fraudstream_schemas.control import Release, Thresholds
from fraudstream_schemas.events import ACTIONS, Alert, Decision, Reason, Transaction
from fraudstream_schemas.validation import ValidatedBatch
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.explain.reasons import top_reasons

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scored:
    """A batch with its decision columns added, and the reasons of each alert by row index."""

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
    """Returns the action that the thresholds give each score, as an index into `ACTIONS`."""
    decided = (scores >= thresholds.review).astype(np.int8)
    if thresholds.decline is not None:
        decided[scores >= thresholds.decline] = ACTIONS.index("decline")
    return decided


def score(rows: ValidatedBatch, controls: ScorerControls, explain: bool = True) -> Scored:
    """Scores each row with the release in force at its event time, then applies the rules. A release must exist."""
    if rows.batch["card_id"].null_count:
        needs_card = np.zeros(len(rows.batch), bool)
        for loaded, indices in controls.releases.in_force(times_ms(rows.batch)):
            needs_card[indices] = loaded.model.inputs.needs_card
        cardless = needs_card & to_numpy(rows.batch["card_id"].is_null())
        rows = rows.rejecting(cardless, "no_card", "card_id is missing, and the model was trained with cards")

    batch, length = rows.batch, len(rows.batch)
    scores, decided, release_index = np.empty(length), np.empty(length, np.int8), np.empty(length, np.int32)
    # A reversal is no payment, so it is always allowed.
    reversals = kind_codes(batch) == REVERSAL if batch["kind"].null_count < length else None
    used: list[Release] = []
    reasons: dict[int, list[Reason]] = {}
    for loaded, indices in controls.releases.in_force(times_ms(batch)):
        release_rows, model = batch if len(indices) == length else batch.take(indices), loaded.model
        matrix = model.matrix(release_rows)
        scores[indices] = release_scores = model.scores(matrix)
        decided[indices] = release_actions = actions(release_scores, loaded.release.thresholds)
        if reversals is not None:
            scores[reversals] = decided[reversals] = release_actions[reversals[indices]] = 0
        release_index[indices] = len(used)
        used.append(loaded.release)
        if missing := frozenset(model.features.names).difference(batch.schema.names):
            batch = _flagged_partial(batch, indices, missing)
        if explain and len(alerts := np.flatnonzero(release_actions)):
            alerted = release_rows.select(TRANSACTIONS.names).take(alerts)
            explained = top_reasons(model, alerted, matrix.take(alerts, axis=1))
            reasons.update(zip(indices[alerts].tolist(), explained, strict=True))
    outcome = controls.rulebook.apply(batch, scores, decided, exempt=reversals)
    if explain:
        reasons = outcome.merge_reasons(reasons)
    columns = outcome.columns | {
        "score": scores,
        "decision": pa.array(ACTIONS).take(outcome.actions),
        "model": pa.array([release.model for release in used], pa.string()).take(release_index),
        "release": pa.array([release.id for release in used], pa.string()).take(release_index),
    }
    return Scored(rows.with_batch(with_columns(batch, columns)), reasons)


def _flagged_partial(batch: pa.RecordBatch, indices: Array, missing: frozenset[str]) -> pa.RecordBatch:
    """Sets `partial_history` on rows that were scored without features that their model takes."""
    _warn_once(missing)
    partial = to_numpy(batch["partial_history"]).copy()
    partial[indices] = True
    return with_column(batch, "partial_history", pa.array(partial))


@lru_cache(maxsize=1)
def _warn_once(missing: frozenset[str]) -> None:
    log.warning("An aggregator does not compute %s, so decisions are flagged partial_history", sorted(missing))
