"""Reads the queue, a case, and the alerts on file."""

from collections.abc import Sequence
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

PAGE_CASES = 50
MAX_SHOWN_ALERTS = 100


class QueueFilters(BaseModel):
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


def search_text(connection: Connection, words: str, tokens: CardTokens) -> str:
    """A search for a number is one for what stands in its place: as a transaction, a card or a merchant."""

    def on_file(text: str) -> bool:
        return bool(connection.scalar(select(cases.c.id).where(_mentions(text)).limit(1)))

    return words and (
        stored_transaction_id(connection, words.strip(), tokens) or safe_search_text(words.strip(), tokens, on_file)
    )


def stored_transaction_id(connection: Connection, transaction_id: str, tokens: CardTokens) -> str | None:
    """The id under which the alert of this transaction is on file."""
    named = alerts.c.transaction_id.in_(tokens.stored_ids(transaction_id))
    return connection.scalar(select(alerts.c.transaction_id).where(named))


def list_cases(connection: Connection, filters: QueueFilters, name: str) -> tuple[list[Row[Any]], bool]:
    """A page of cases, and whether more follow. The case of a transaction that the search names comes first."""
    closed, words = filters.view == "closed", filters.q.strip()
    rank = cases.c.last_ms if closed or filters.order == "newest" else cases.c.expected_loss
    query = select(cases.c.id).where(cases.c.is_open == (not closed)).order_by(rank.desc(), cases.c.id.desc())
    if filters.view in ("mine", "unclaimed"):
        query = query.where(cases.c.assignee == (name if filters.view == "mine" else None))
    if filters.kind != "any":
        query = query.where(cases.c[filters.kind])
    if filters.least:
        query = query.where(cases.c.amount >= filters.least)
    if words:
        query = query.where(_mentions(words))
    found = list(connection.scalars(query.offset((filters.page - 1) * PAGE_CASES).limit(PAGE_CASES + 1)))
    shown = found[:PAGE_CASES]
    if words and filters.page == 1:
        shown[:0] = connection.scalars(select(alerts.c.case_id).where(alerts.c.transaction_id == words))
    rows = {row.id: row for row in connection.execute(select(cases).where(cases.c.id.in_(shown)))}
    return [rows[case_id] for case_id in dict.fromkeys(shown)], len(found) > PAGE_CASES


def count_open_cases(connection: Connection, at_most: int) -> int:
    """Counting stops at `at_most`, so that a long queue opens as fast as a short one."""
    counted = select(cases.c.id).where(cases.c.is_open == True).limit(at_most)  # noqa: E712
    return connection.scalar(select(func.count()).select_from(counted.subquery())) or 0


def get_case(connection: Connection, case_id: int, lock: bool = False) -> Row[Any]:
    query = select(cases).where(cases.c.id == case_id)
    if case := connection.execute(query.with_for_update() if lock else query).first():
        return case
    raise NotFound(f"There is no case {case_id}")


def other_cases(connection: Connection, case: Row[Any]) -> Sequence[Row[Any]]:
    query = select(cases).where(cases.c.subject == case.subject, cases.c.id != case.id)
    return connection.execute(query.order_by(cases.c.id.desc()).limit(10)).all()


def case_alerts(connection: Connection, case_id: int) -> list[StoredAlert]:
    """Those that wait for a verdict first, then the newest."""
    order = alerts.c.verdict.is_not(None), alerts.c.event_ms.desc()
    return _filed(
        connection, _with_labels().where(alerts.c.case_id == case_id).order_by(*order).limit(MAX_SHOWN_ALERTS)
    )


def newest_alerts(connection: Connection, limit: int, before: int | None, card_id: str | None) -> list[StoredAlert]:
    query = _with_labels().order_by(alerts.c.id.desc()).limit(limit)
    if before:
        query = query.where(alerts.c.id < before)
    if card_id:
        query = query.where(alerts.c.case_id.in_(select(cases.c.id).where(cases.c.subject == card_id)))
    return _filed(connection, query)


def _mentions(words: str) -> ColumnElement[bool]:
    return cases.c.search.contains(words.casefold(), autoescape=True)


def _with_labels() -> Select[Any]:
    same = labels.c.transaction_id == alerts.c.transaction_id
    return select(alerts, labels.c.is_fraud, labels.c.source).outerjoin_from(alerts, labels, same)


def _filed(connection: Connection, query: Select[Any]) -> list[StoredAlert]:
    decode = msgspec.json.Decoder(Alert).decode
    return [
        StoredAlert(row.id, row.case_id, decode(row.body), row.verdict, row.verdict_by, row.is_fraud, row.source)
        for row in connection.execute(query)
    ]
