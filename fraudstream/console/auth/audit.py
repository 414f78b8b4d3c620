"""The append-only audit log of who did what."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, insert, select

from fraudstream.console.db.tables import audit
from fraudstream_schemas.time import wall_clock_ms


def record(connection: Connection, who: str, action: str, detail: str = "", case_id: int | None = None) -> None:
    """Appends an entry. Call it in the transaction of the action itself, so that both commit or neither does."""
    row = {"time_ms": wall_clock_ms(), "who": who, "action": action, "detail": detail, "case_id": case_id}
    connection.execute(insert(audit).values(row))


def latest_entries(
    connection: Connection, limit: int, who: str = "", case_id: int | None = None, before: int | None = None
) -> Sequence[Row[Any]]:
    """Returns the entries that match the filters, newest first. `before` is an entry's id."""
    query = select(audit).order_by(audit.c.id.desc()).limit(limit)
    if who:
        query = query.where(audit.c.who == who)
    if case_id:
        query = query.where(audit.c.case_id == case_id)
    if before:
        query = query.where(audit.c.id < before)
    return connection.execute(query).all()
