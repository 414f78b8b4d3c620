"""An analyst's actions on a case, other than verdicts. Each runs in the caller's transaction."""

from collections.abc import Mapping
from typing import Any

from sqlalchemy import Connection, Row

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.cases.queries import NOTED, analyst_names, get_case
from fraudstream.console.db.database import update_row
from fraudstream.console.db.tables import cases
from fraudstream.console.errors import Conflict, RequestError, require_unchanged
from fraudstream_schemas.time import DAY_MS, HOUR_MS, wall_clock_ms

MAX_NOTE_LENGTH = 4_000
SNOOZES = {"an hour": HOUR_MS, "4 hours": 4 * HOUR_MS, "a day": DAY_MS, "3 days": 3 * DAY_MS, "a week": 7 * DAY_MS}


def claim_state(case: Row[Any]) -> dict[str, str]:
    return {"The holder of the claim": case.assignee or "nobody"}


def claim(connection: Connection, case_id: int, user: User) -> None:
    case = _open_case(connection, case_id)
    require_no_other_claim(case, user)
    if case.assignee is None:
        update_row(connection, cases, case, assignee=user.name)
        audit.record(connection, user.name, "claimed", case_id=case_id)


def assign(connection: Connection, case_id: int, user: User, to: str | None, seen: Mapping[str, str]) -> None:
    """Gives the case's claim to a user, or with None releases it. An admin may take it from anyone."""
    case = _open_case(connection, case_id)
    require_unchanged(seen, claim_state(case))
    if not user.is_admin:
        require_no_other_claim(case, user)
    if to is not None and to not in analyst_names(connection):
        raise RequestError("Choose an analyst or an admin to assign the case to")
    if to != case.assignee:
        update_row(connection, cases, case, assignee=to)
        action, detail = ("assigned", f"to {to}") if to else ("released", f"the claim of {case.assignee}")
        audit.record(connection, user.name, action, detail, case_id)


def snooze(connection: Connection, case_id: int, user: User, length: str, seen_alerts: str = "") -> None:
    """Takes the case out of the queue for one of `SNOOZES`, or until its card has another alert.

    `seen_alerts` is the number of alerts that the page showed, so that one which came since is not hidden unseen.
    """
    case, label = _open_case(connection, case_id), "The number of alerts"
    require_unchanged({label: seen_alerts} if seen_alerts else {}, {label: str(case.alerts)})
    require_no_other_claim(case, user)
    if length not in SNOOZES:
        raise RequestError(f"A case can be snoozed for {', '.join(SNOOZES)}")
    update_row(connection, cases, case, snoozed_until_ms=wall_clock_ms() + SNOOZES[length])
    audit.record(connection, user.name, "snoozed", f"for {length}", case_id)


def wake(connection: Connection, case_id: int, user: User) -> None:
    if (case := _open_case(connection, case_id)).snoozed_until_ms > wall_clock_ms():
        update_row(connection, cases, case, snoozed_until_ms=0)
        audit.record(connection, user.name, "ended a snooze", case_id=case_id)


def add_note(connection: Connection, case_id: int, user: User, note: str) -> None:
    note = note.replace("\r\n", "\n").strip()
    if not 0 < len(note) <= MAX_NOTE_LENGTH:
        raise RequestError(f"A note has from 1 to {MAX_NOTE_LENGTH:,} characters, and this one has {len(note):,}")
    audit.record(connection, user.name, NOTED, note, get_case(connection, case_id).id)


def require_no_other_claim(case: Row[Any], user: User) -> None:
    if case.assignee not in (None, user.name):
        raise Conflict(f"{case.assignee} has claimed this case")


def _open_case(connection: Connection, case_id: int) -> Row[Any]:
    if not (case := get_case(connection, case_id, lock=True)).is_open:
        raise Conflict(f"This case has been closed as {'fraud' if case.is_fraud else 'genuine'}")
    return case
