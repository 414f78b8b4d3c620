"""An entity's payments as pages show them: from the archive, the stored alerts and Redis, each with its outcome."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from sqlalchemy import Connection, select

from fraudstream.console.cases import queries
from fraudstream.console.cases.card_history import Payment
from fraudstream.console.context import Console
from fraudstream.console.db.tables import held_verdicts, labels, storable
from fraudstream.console.entities.archived_rows import PAYMENT, column_of, from_records, newest_first
from fraudstream.console.entities.lookup import END_OF_TIME_MS
from fraudstream_aggregator.features.entities import CARD, Entity
from fraudstream_core.hashing import fingerprints
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.archive import concatenated
from fraudstream_schemas.columns import TIME
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.events import ANALYST_SOURCE
from fraudstream_schemas.time import to_datetime


class Outcome(NamedTuple):
    """A payment's latest label, or the held verdict that will be."""

    is_fraud: bool
    source: str
    reported_ms: int


class Link(NamedTuple):
    """A value of another entity, with its numbers of payments and alerts."""

    value: str
    payments: int
    alerts: int


@dataclass
class Payments:
    """An entity's latest payments, newest first. `problem` says why some may be missing."""

    rows: pa.Table
    problem: str = ""
    history: Sequence[Payment] = field(default_factory=list)

    def page(self, connection: Connection, tokens: CardTokens, start: int, stop: int) -> list[dict[str, Any]]:
        """Returns these rows, with each one's `alert` and `label`, and what was `new` to the card.

        A payment that only Redis holds has its time and amount, and no id.
        """
        rows = self.rows[:stop].to_pylist()
        history = {each.fingerprint: each for each in self.history}
        for row, fingerprint in zip(rows, fingerprints(self.rows[:stop]["transaction_id"]).tolist(), strict=True):
            row["new"] = history.pop(fingerprint).new if fingerprint in history else []
        blank = dict.fromkeys(self.rows.schema.names)
        for each in sorted(history.values(), key=lambda each: -each.time_ms)[:stop]:
            rows.append(blank | {"event_time": to_datetime(each.time_ms), "amount": each.amount, "new": each.new})
        rows = sorted(rows, key=lambda row: row["event_time"], reverse=True)[start:stop]
        ids = [row["transaction_id"] for row in rows if row["transaction_id"]]
        stored, known = queries.alerts_by_transaction(connection, ids), outcomes(connection, ids, tokens)
        return [
            row | {"alert": stored.get(row["transaction_id"]), "label": known.get(row["transaction_id"])}
            for row in rows
        ]

    def links(self, entity: Entity) -> list[Link]:
        """Returns the other entity's values among these payments, those with the most alerts first."""
        is_alert = pc.not_equal(self.rows["decision"], "allow").fill_null(False)
        pairs = pa.table({"value": self.rows[column_of(entity)], "alert": is_alert}).drop_null()
        totals = pairs.group_by("value", use_threads=False).aggregate([("alert", "count"), ("alert", "sum")])
        found = [Link(each["value"], each["alert_count"], each["alert_sum"]) for each in totals.to_pylist()]
        return sorted(found, key=lambda link: (-link.alerts, -link.payments))


def find_payments(
    console: Console, connection: Connection, entity: Entity, value: str, limit: int, before_ms: int = END_OF_TIME_MS
) -> Payments:
    """Returns the value's latest payments. A card's alerts are among them even if the archive lacks those."""
    alerted: Collection[queries.StoredAlert] = ()
    if entity == CARD:
        alerted = queries.newest_alerts(connection, limit, None, value)
    elif entity == PAYMENT:
        alerted = queries.alerts_by_transaction(connection, [value]).values()
    records = [msgspec.structs.asdict(each.alert) | msgspec.structs.asdict(each.alert.transaction) for each in alerted]
    for record in records:
        record["attributes"] = {
            name: float(each) for name, each in (record["attributes"] or {}).items() if each is not None
        }
    rows, problem = from_records(records, dict.fromkeys(console.lookup.entities().values())), ""
    rows = rows.filter(pc.field("event_time") < pa.scalar(before_ms, TIME))
    try:
        rows = concatenated([rows, console.lookup.latest(entity, value, limit, before_ms)])
    except BadFile as error:
        problem = str(error)
    return Payments(newest_first(rows)[:limit], problem)


def outcomes(connection: Connection, transaction_ids: Sequence[str], tokens: CardTokens) -> dict[str, Outcome]:
    """Returns what is known of each payment. Without an alert, its label may be stored under a hash of its id."""
    ids = {storable(each): each for each in transaction_ids}
    if tokens.fingerprint():
        ids |= zip(
            map(storable, tokens.label_ids(pa.array(transaction_ids, pa.string())).to_pylist()),
            transaction_ids,
            strict=True,
        )
    query = select(labels).where(labels.c.transaction_id.in_(ids)).order_by(labels.c.reported_ms)
    known = {
        ids[row.transaction_id]: Outcome(row.is_fraud, row.source, row.reported_ms) for row in connection.execute(query)
    }
    for row in connection.execute(select(held_verdicts).where(held_verdicts.c.transaction_id.in_(ids))):
        known[ids[row.transaction_id]] = Outcome(row.is_fraud, ANALYST_SOURCE, row.event_ms)
    return known


def outcome_state(transaction_id: str, outcome: Outcome | None) -> dict[str, str]:
    word = "unknown" if outcome is None else "fraud" if outcome.is_fraud else "genuine"
    return {f"The outcome of {transaction_id}": word}
