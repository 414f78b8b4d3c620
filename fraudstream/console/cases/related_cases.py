"""The cases that a case's page links to."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import Connection, Row, select

from fraudstream.console.db.tables import alerts, cases


def latest_cases(connection: Connection, cards: Iterable[str]) -> dict[str, Row[Any]]:
    query = select(cases).where(cases.c.subject.in_(cards)).order_by(cases.c.id)
    return {case.subject: case for case in connection.execute(query)}


def standing(case: Row[Any]) -> str:
    return "open" if case.is_open else "fraud" if case.is_fraud else "genuine"


def filed_alerts(connection: Connection, transaction_ids: Iterable[str]) -> dict[str, Row[Any]]:
    columns = alerts.c.transaction_id, alerts.c.id, alerts.c.case_id, alerts.c.verdict, alerts.c.verdict_by
    query = select(*columns).where(alerts.c.transaction_id.in_(transaction_ids))
    return {alert.transaction_id: alert for alert in connection.execute(query)}
