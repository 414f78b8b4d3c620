"""The queue: which cases it shows and in what order, and which one an analyst gets next."""

from collections.abc import Sequence
from typing import Any, Literal
from urllib.parse import urlencode

from pydantic import BaseModel, Field
from sqlalchemy import Connection, Row, Select, func, or_, select, tuple_

from fraudstream.console.db.database import upsert
from fraudstream.console.db.tables import alerts, cases, viewers
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import MINUTE_MS, wall_clock_ms

PAGE_SIZE = 50
# How long someone counts as looking at the case that they opened last.
_VIEWING_MS = 5 * MINUTE_MS


class QueueFilters(BaseModel):
    """A place in the queue. `least` is the minimum amount, and `ruled` means decided by a rule or list."""

    view: Literal["open", "unclaimed", "mine", "snoozed", "closed", "all"] = "open"
    q: str = Field(default="", max_length=MAX_TEXT_LENGTH)
    kind: Literal["any", "declined", "ruled"] = "any"
    least: int = Field(default=0, ge=0, le=10**12)
    order: Literal["loss", "newest", "oldest"] = "loss"
    page: int = Field(default=1, ge=1, le=100_000)

    def address(self, path: str, **more: Any) -> str:
        """Returns an address that carries this place along, with further parameters."""
        place = self.model_dump(include=set(QueueFilters.model_fields), exclude_defaults=True)
        return f"{path}?{query}" if (query := urlencode(place | more, doseq=True)) else path


def list_cases(connection: Connection, filters: QueueFilters, user_name: str) -> tuple[list[Row[Any]], bool]:
    """Returns a page of cases and whether more follow. The cases of an exact id come first, whatever the filters."""
    query = _ordered(filters, user_name).offset((filters.page - 1) * PAGE_SIZE).limit(PAGE_SIZE + 1)
    found = list(connection.scalars(query))
    shown = found[:PAGE_SIZE]
    if (search := filters.q.strip()) and filters.page == 1:
        of_card = select(cases.c.id).where(cases.c.subject == search).order_by(cases.c.id.desc()).limit(PAGE_SIZE)
        shown[:0] = connection.scalars(of_card)
        shown[:0] = connection.scalars(select(alerts.c.case_id).where(alerts.c.transaction_id == search))
    rows = {row.id: row for row in connection.execute(select(cases).where(cases.c.id.in_(shown)))}
    return [rows[case_id] for case_id in dict.fromkeys(shown)], len(found) > PAGE_SIZE


def count_open_cases(connection: Connection, at_most: int) -> int:
    """Counts the open cases up to `at_most`, so that a long queue opens as fast as a short one."""
    counted = select(cases.c.id).where(cases.c.is_open == True).limit(at_most)  # noqa: E712
    return connection.scalar(select(func.count()).select_from(counted.subquery())) or 0


def next_case(connection: Connection, filters: QueueFilters, case: Row[Any], user_name: str) -> int | None:
    """Returns the open case that follows this one, or else the first. It passes over those that others work on."""
    if filters.view in ("closed", "all"):
        filters = filters.model_copy(update={"view": "open"})
    free = _ordered(filters, user_name).limit(1)
    free = free.where(
        cases.c.id != case.id,
        or_(cases.c.assignee.is_(None), cases.c.assignee == user_name),
        cases.c.id.not_in(_other_viewers(user_name).with_only_columns(viewers.c.case_id)),
    )
    rank = _rank(filters)
    place, here = tuple_(rank, cases.c.id), (getattr(case, rank.name), case.id)
    following = free.where(place > here if filters.order == "oldest" else place < here)
    if found := connection.scalar(following) or connection.scalar(free):
        record_viewer(connection, found, user_name)
    return found


def record_viewer(connection: Connection, case_id: int, user_name: str) -> None:
    now = {"case_id": case_id, "time_ms": wall_clock_ms()}
    new = upsert(connection, viewers).values(who=user_name, **now)
    connection.execute(new.on_conflict_do_update(index_elements=["who"], set_=now))


def other_viewers(connection: Connection, case_id: int, user_name: str) -> Sequence[str]:
    return connection.scalars(_other_viewers(user_name).where(viewers.c.case_id == case_id)).all()


def _other_viewers(user_name: str) -> Select[Any]:
    return select(viewers.c.who).where(viewers.c.who != user_name, viewers.c.time_ms > wall_clock_ms() - _VIEWING_MS)


def _rank(filters: QueueFilters) -> Any:
    if filters.order == "oldest":
        return cases.c.opened_ms
    return cases.c.last_ms if filters.view == "closed" or filters.order == "newest" else cases.c.expected_loss


def _ordered(filters: QueueFilters, user_name: str) -> Select[Any]:
    order = cases.c.is_open, _rank(filters), cases.c.id
    query = select(cases.c.id).order_by(*(each if filters.order == "oldest" else each.desc() for each in order))
    if filters.view != "all":
        is_snoozed = cases.c.snoozed_until_ms > wall_clock_ms()
        query = query.where(cases.c.is_open == (filters.view != "closed"))
        query = query.where(is_snoozed if filters.view == "snoozed" else ~is_snoozed)
    if filters.view in ("mine", "unclaimed"):
        query = query.where(cases.c.assignee == (user_name if filters.view == "mine" else None))
    if filters.kind != "any":
        query = query.where(cases.c[filters.kind])
    if filters.least:
        query = query.where(cases.c.amount >= filters.least)
    if search := filters.q.strip():
        query = query.where(cases.c.search.contains(search.casefold(), autoescape=True))
    return query
