"""Read-only queries for the case queue, cases and stored alerts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Connection, Row, Select, func, select

from fraudstream.console.card_values import safe_search_text
from fraudstream.console.db.tables import alerts, cases, labels
from fraudstream.console.errors import NotFound
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.events import Alert
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

_PAGE_SIZE = 50
_MAX_CASE_ALERTS = 100
_ALERTS_WITH_LABELS = select(alerts, labels.c.is_fraud, labels.c.source).outerjoin_from(
    alerts, labels, labels.c.transaction_id == alerts.c.transaction_id
)


class QueueFilters(BaseModel):
    """The queue's query parameters. `least` is the minimum amount, and `ruled` means decided by a rule or list."""

    view: Literal["open", "unclaimed", "mine", "closed"] = "open"
    q: str = Field(default="", max_length=MAX_TEXT_LENGTH)
    kind: Literal["any", "declined", "ruled"] = "any"
    least: int = Field(default=0, ge=0, le=10**12)
    order: Literal["loss", "newest"] = "loss"
    page: int = Field(default=1, ge=1, le=100_000)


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
        return bool(connection.scalar(select(cases.c.id).where(_matches_search(text)).limit(1)))

    text = typed.strip()
    return typed and (stored_transaction_id(connection, text, tokens) or safe_search_text(text, tokens, is_stored))


def stored_transaction_id(connection: Connection, transaction_id: str, tokens: CardTokens) -> str | None:
    """Returns the id, possibly encrypted, under which this transaction's alert is stored."""
    has_id = alerts.c.transaction_id.in_(tokens.stored_ids(transaction_id))
    return connection.scalar(select(alerts.c.transaction_id).where(has_id))


def list_cases(connection: Connection, filters: QueueFilters, user_name: str) -> tuple[list[Row[Any]], bool]:
    """Returns a page of cases and whether more follow. A search for a transaction's id puts its case first."""
    closed, search = filters.view == "closed", filters.q.strip()
    rank = cases.c.last_ms if closed or filters.order == "newest" else cases.c.expected_loss
    query = select(cases.c.id).where(cases.c.is_open == (not closed)).order_by(rank.desc(), cases.c.id.desc())
    if filters.view in ("mine", "unclaimed"):
        query = query.where(cases.c.assignee == (user_name if filters.view == "mine" else None))
    if filters.kind != "any":
        query = query.where(cases.c[filters.kind])
    if filters.least:
        query = query.where(cases.c.amount >= filters.least)
    if search:
        query = query.where(_matches_search(search))
    found = list(connection.scalars(query.offset((filters.page - 1) * _PAGE_SIZE).limit(_PAGE_SIZE + 1)))
    shown = found[:_PAGE_SIZE]
    if search and filters.page == 1:
        shown[:0] = connection.scalars(select(alerts.c.case_id).where(alerts.c.transaction_id == search))
    rows = {row.id: row for row in connection.execute(select(cases).where(cases.c.id.in_(shown)))}
    return [rows[case_id] for case_id in dict.fromkeys(shown)], len(found) > _PAGE_SIZE


def count_open_cases(connection: Connection, at_most: int) -> int:
    """Counts the open cases up to `at_most`, so that a long queue opens as fast as a short one."""
    counted = select(cases.c.id).where(cases.c.is_open == True).limit(at_most)  # noqa: E712
    return connection.scalar(select(func.count()).select_from(counted.subquery())) or 0


def get_case(connection: Connection, case_id: int, lock: bool = False) -> Row[Any]:
    query = select(cases).where(cases.c.id == case_id)
    if case := connection.execute(query.with_for_update() if lock else query).first():
        return case
    raise NotFound(f"There is no case {case_id}")


def other_cases(connection: Connection, case: Row[Any]) -> Sequence[Row[Any]]:
    """Returns the latest other cases of the same card."""
    query = select(cases).where(cases.c.subject == case.subject, cases.c.id != case.id)
    return connection.execute(query.order_by(cases.c.id.desc()).limit(10)).all()


def latest_case_by_card(connection: Connection, card_ids: Iterable[str]) -> dict[str, Row[Any]]:
    query = select(cases).where(cases.c.subject.in_(card_ids)).order_by(cases.c.id)
    return {case.subject: case for case in connection.execute(query)}


def alerts_by_transaction(connection: Connection, transaction_ids: Iterable[str]) -> dict[str, StoredAlert]:
    query = _ALERTS_WITH_LABELS.where(alerts.c.transaction_id.in_(transaction_ids))
    return {each.alert.transaction_id: each for each in _stored_alerts(connection, query)}


def case_alerts(connection: Connection, case_id: int) -> list[StoredAlert]:
    """Returns the case's alerts: those without a verdict first, then the newest."""
    order = alerts.c.verdict.is_not(None), alerts.c.event_ms.desc()
    query = _ALERTS_WITH_LABELS.where(alerts.c.case_id == case_id).order_by(*order).limit(_MAX_CASE_ALERTS)
    return _stored_alerts(connection, query)


def newest_alerts(connection: Connection, limit: int, before: int | None, card_id: str | None) -> list[StoredAlert]:
    query = _ALERTS_WITH_LABELS.order_by(alerts.c.id.desc()).limit(limit)
    if before:
        query = query.where(alerts.c.id < before)
    if card_id:
        query = query.where(alerts.c.case_id.in_(select(cases.c.id).where(cases.c.subject == card_id)))
    return _stored_alerts(connection, query)


def _matches_search(search: str) -> ColumnElement[bool]:
    return cases.c.search.contains(search.casefold(), autoescape=True)


def _stored_alerts(connection: Connection, query: Select[Any]) -> list[StoredAlert]:
    decode = msgspec.json.Decoder(Alert).decode
    return [
        StoredAlert(row.id, row.case_id, decode(row.body), row.verdict, row.verdict_by, row.is_fraud, row.source)
        for row in connection.execute(query)
    ]
