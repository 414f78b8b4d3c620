"""The append-only audit log of who did what."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, func, insert, select

from fraudstream.console.db.tables import audit
from fraudstream_schemas.time import wall_clock_ms

# More than a note may have. A change to the lists names every value, so its detail can be far longer.
SHOWN_CHARACTERS = 5_000


def record(connection: Connection, who: str, action: str, detail: str = "", case_id: int | None = None) -> None:
    """Appends an entry. Call it in the transaction of the action itself, so that both commit or neither does."""
    row = {"time_ms": wall_clock_ms(), "who": who, "action": action, "detail": detail, "case_id": case_id}
    connection.execute(insert(audit).values(row))


def latest_entries(
    connection: Connection,
    limit: int,
    who: str = "",
    case_id: int | None = None,
    before: int | None = None,
    words: str = "",
) -> Sequence[Row[*tuple[Any, ...]]]:
    """Returns the entries that match the filters, newest first. `before` is an entry's id.

    A detail is cut after `SHOWN_CHARACTERS` and one more.
    """
    detail = func.substr(audit.c.detail, 1, SHOWN_CHARACTERS + 1).label("detail")
    query = (
        select(*(column for column in audit.c if column.name != "detail"), detail)
        .order_by(audit.c.id.desc())
        .limit(limit)
    )
    if who:
        query = query.where(audit.c.who == who)
    if words:
        query = query.where((audit.c.action + " " + audit.c.detail).icontains(words, autoescape=True))
    if case_id:
        query = query.where(audit.c.case_id == case_id)
    if before:
        query = query.where(audit.c.id < before)
    return connection.execute(query).all()


def whole_detail(connection: Connection, entry_id: int) -> str | None:
    return connection.scalar(select(audit.c.detail).where(audit.c.id == entry_id))
