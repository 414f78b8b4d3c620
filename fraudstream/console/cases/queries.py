"""Read-only queries for cases and stored alerts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, Select, func, select, sql

from fraudstream.console.auth.roles import Role
from fraudstream.console.card_values import safe_search_text
from fraudstream.console.db.tables import alerts, audit, cases, held_verdicts, labels, users
from fraudstream.console.errors import NotFound
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.events import ANALYST_SOURCE, Alert

# The action of a note in the audit trail.
NOTED = "noted"
_ALERTS_PER_PAGE, _ENTRIES_PER_PAGE = 100, 20
# A held verdict counts as the label that it is about to become.
_ALERTS_WITH_LABELS = (
    select(
        alerts,
        func.coalesce(held_verdicts.c.is_fraud, labels.c.is_fraud).label("is_fraud"),
        sql.case((held_verdicts.c.who.is_(None), labels.c.source), else_=ANALYST_SOURCE).label("source"),
    )
    .outerjoin_from(alerts, labels, labels.c.transaction_id == alerts.c.transaction_id)
    .outerjoin(held_verdicts, held_verdicts.c.transaction_id == alerts.c.transaction_id)
)


@dataclass(frozen=True)
class StoredAlert:
    """An alert, with the analyst's verdict on it and its latest label from any source."""

    id: int
    case_id: int
    alert: Alert
    verdict: bool | None
    verdict_by: str | None
    is_fraud: bool | None
    source: str | None


def search_text(connection: Connection, typed: str, tokens: CardTokens) -> str:
    """Returns a search as it is stored: a card number in it becomes the id of its transaction, card or merchant."""

    def is_stored(text: str) -> bool:
        has_text = cases.c.search.contains(text.casefold(), autoescape=True)
        return bool(connection.scalar(select(cases.c.id).where(has_text).limit(1)))

    text = typed.strip()
    return typed and (stored_transaction_id(connection, text, tokens) or safe_search_text(text, tokens, is_stored))


def stored_transaction_id(connection: Connection, transaction_id: str, tokens: CardTokens) -> str | None:
    """Returns the id, possibly encrypted, under which this transaction's alert is stored."""
    has_id = alerts.c.transaction_id.in_(tokens.stored_ids(transaction_id))
    return connection.scalar(select(alerts.c.transaction_id).where(has_id))


def analyst_names(connection: Connection) -> Sequence[str]:
    """Returns the users who can work on a case."""
    return connection.scalars(select(users.c.name).where(users.c.role != Role.service).order_by(users.c.name)).all()


def get_case(connection: Connection, case_id: int, lock: bool = False) -> Row[Any]:
    query = select(cases).where(cases.c.id == case_id)
    if case := connection.execute(query.with_for_update() if lock else query).first():
        return case
    raise NotFound(f"There is no case {case_id}")


def other_cases(connection: Connection, case: Row[Any]) -> Sequence[Row[Any]]:
    """Returns the latest other cases of the same card."""
    query = select(cases).where(cases.c.subject == case.subject, cases.c.id != case.id)
    return connection.execute(query.order_by(cases.c.id.desc()).limit(10)).all()


def cases_of(connection: Connection, transaction_ids: Iterable[str], card_id: str | None) -> Sequence[Row[Any]]:
    """Returns the cases of these payments and of the card: the open ones first, then the newest."""
    ids = {*connection.scalars(select(alerts.c.case_id).where(alerts.c.transaction_id.in_(transaction_ids)))}
    ids.update(connection.scalars(select(cases.c.id).where(cases.c.subject == card_id)) if card_id else ())
    query = select(cases).where(cases.c.id.in_(ids)).order_by(cases.c.is_open.desc(), cases.c.id.desc())
    return connection.execute(query).all()


def latest_case_by_card(connection: Connection, card_ids: Iterable[str]) -> dict[str, Row[Any]]:
    query = select(cases).where(cases.c.subject.in_(card_ids)).order_by(cases.c.id)
    return {case.subject: case for case in connection.execute(query)}


def alerts_by_transaction(connection: Connection, transaction_ids: Iterable[str]) -> dict[str, StoredAlert]:
    query = _ALERTS_WITH_LABELS.where(alerts.c.transaction_id.in_(transaction_ids))
    return {each.alert.transaction_id: each for each in _stored_alerts(connection, query)}


def case_alerts(connection: Connection, case_id: int, page: int = 1) -> tuple[list[StoredAlert], bool]:
    """Returns a page of the case's alerts and whether more follow: those without a verdict first, then the newest."""
    order = alerts.c.verdict.is_not(None), alerts.c.event_ms.desc(), alerts.c.id.desc()
    query = _ALERTS_WITH_LABELS.where(alerts.c.case_id == case_id).order_by(*order)
    found = _stored_alerts(connection, query.offset((page - 1) * _ALERTS_PER_PAGE).limit(_ALERTS_PER_PAGE + 1))
    return found[:_ALERTS_PER_PAGE], len(found) > _ALERTS_PER_PAGE


def case_alert(connection: Connection, case_id: int, alert_id: int | None) -> StoredAlert:
    """Returns this alert of the case, or else the one without a verdict that has the highest expected loss."""
    order = alerts.c.id != (alert_id or 0), alerts.c.verdict.is_not(None), alerts.c.expected_loss.desc(), alerts.c.id
    first = select(alerts.c.id).where(alerts.c.case_id == case_id).order_by(*order).limit(1)
    return _stored_alerts(connection, _ALERTS_WITH_LABELS.where(alerts.c.id == connection.scalar(first)))[0]


def case_entries(connection: Connection, case_id: int, notes: bool, page: int) -> tuple[Sequence[Row[Any]], bool]:
    """Returns a page of the case's notes, or of its other audit entries, newest first, and whether more follow."""
    is_note = audit.c.action == NOTED
    query = select(audit).where(audit.c.case_id == case_id, is_note if notes else ~is_note).order_by(audit.c.id.desc())
    found = connection.execute(query.offset((page - 1) * _ENTRIES_PER_PAGE).limit(_ENTRIES_PER_PAGE + 1)).all()
    return found[:_ENTRIES_PER_PAGE], len(found) > _ENTRIES_PER_PAGE


def newest_alerts(connection: Connection, limit: int, before: int | None, card_id: str | None) -> list[StoredAlert]:
    query = _ALERTS_WITH_LABELS.order_by(alerts.c.id.desc()).limit(limit)
    if before:
        query = query.where(alerts.c.id < before)
    if card_id:
        query = query.where(alerts.c.case_id.in_(select(cases.c.id).where(cases.c.subject == card_id)))
    return _stored_alerts(connection, query)


def _stored_alerts(connection: Connection, query: Select[Any]) -> list[StoredAlert]:
    decode = msgspec.json.Decoder(Alert).decode
    return [
        StoredAlert(row.id, row.case_id, decode(row.body), row.verdict, row.verdict_by, row.is_fraud, row.source)
        for row in connection.execute(query)
    ]
