"""An analyst's actions on a case: claims, notes and verdicts. Each runs in the caller's transaction."""

from collections.abc import Collection
from typing import Any

import msgspec
from sqlalchemy import Connection, Row, func, insert, select, update

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.cases.builder import store_labels
from fraudstream.console.cases.queries import get_case
from fraudstream.console.db.database import update_row
from fraudstream.console.db.tables import alerts, cases, labels, stream_clock, unsent_labels
from fraudstream.console.errors import Conflict, NotFound, RequestError
from fraudstream_schemas.events import ANALYST_SOURCE, Label
from fraudstream_schemas.time import to_datetime, wall_clock_ms

MAX_NOTE_LENGTH = 4_000


def claim(connection: Connection, case_id: int, user: User) -> None:
    case = get_case(connection, case_id, lock=True)
    _require_no_other_claim(case, user)
    if not case.is_open:
        raise Conflict("This case has been closed")
    if case.assignee is None:
        update_row(connection, cases, case, assignee=user.name)
        audit.record(connection, user.name, "claimed", case_id=case_id)


def release(connection: Connection, case_id: int, user: User) -> None:
    """Removes the case's claim. An admin may remove anyone's."""
    case = get_case(connection, case_id, lock=True)
    if not user.is_admin:
        _require_no_other_claim(case, user)
    if case.assignee:
        update_row(connection, cases, case, assignee=None)
        audit.record(connection, user.name, "released", f"the claim of {case.assignee}", case_id)


def add_note(connection: Connection, case_id: int, user: User, note: str) -> None:
    note = note.replace("\r\n", "\n").strip()
    if not 0 < len(note) <= MAX_NOTE_LENGTH:
        raise RequestError(f"A note has from 1 to {MAX_NOTE_LENGTH:,} characters, and this one has {len(note):,}")
    audit.record(connection, user.name, "noted", note, get_case(connection, case_id).id)


def label_alerts(
    connection: Connection, case_id: int, revision: int, alert_ids: Collection[int], is_fraud: bool, user: User
) -> bool:
    """Gives a verdict on the chosen alerts if the case is still at `revision`. Returns whether the case stays open."""
    case = get_case(connection, case_id, lock=True)
    _require_no_other_claim(case, user)
    if case.revision != revision:
        raise Conflict("Someone gave a verdict on this case after you opened it. Look at theirs, then decide again.")
    chosen = connection.execute(select(alerts).where(alerts.c.case_id == case_id, alerts.c.id.in_(alert_ids))).all()
    if not chosen:
        raise RequestError("Choose at least one alert to give the verdict on")
    for alert in chosen:
        _store_verdict(connection, alert, is_fraud, user)
    return _update_case(connection, case, assignee=user.name)


def label_transaction(connection: Connection, transaction_id: str, is_fraud: bool, user: User) -> Label:
    """Gives a verdict on one transaction, without a claim. Repeating it changes nothing, so retries are safe."""
    has_id = alerts.c.transaction_id == transaction_id
    if not (case_id := connection.scalar(select(alerts.c.case_id).where(has_id))):
        raise NotFound(f"There is no alert for the transaction {transaction_id}")
    case = get_case(connection, case_id, lock=True)
    label = _store_verdict(connection, connection.execute(select(alerts).where(has_id)).one(), is_fraud, user)
    _update_case(connection, case, case.assignee)
    return label


def _store_verdict(connection: Connection, alert: Row[Any], is_fraud: bool, user: User) -> Label:
    transaction_id = msgspec.json.decode(alert.body)["transaction_id"]
    last = connection.execute(select(labels).where(labels.c.transaction_id == transaction_id)).first()
    if last and last.is_fraud == alert.verdict == is_fraud:
        return Label(transaction_id, is_fraud, to_datetime(last.reported_ms), last.source)
    # Training selects labels by event time, which in a replay lies far behind the wall clock.
    stream_ms = min(wall_clock_ms(), connection.scalar(select(stream_clock.c.time_ms)) or 0)
    reported_ms = max(stream_ms, alert.event_ms, last.reported_ms + 1 if last else 0)
    label = Label(transaction_id, is_fraud, to_datetime(reported_ms), ANALYST_SOURCE)
    store_labels(connection, [label])
    connection.execute(insert(unsent_labels).values(body=msgspec.json.encode(label)))
    connection.execute(update(alerts).where(alerts.c.id == alert.id).values(verdict=is_fraud, verdict_by=user.name))
    action = "corrected a verdict" if alert.verdict == (not is_fraud) else "gave a verdict"
    detail = f"{transaction_id} is {'fraud' if is_fraud else 'genuine'}"
    audit.record(connection, user.name, action, detail, alert.case_id)
    return label


def _update_case(connection: Connection, case: Row[Any], assignee: str | None) -> bool:
    """Updates the case after a verdict, and returns whether it stays open.

    It closes once each of its alerts has a verdict, and is fraud if any of them is.
    """
    is_pending = alerts.c.verdict.is_(None)
    totals = (
        func.count().filter(is_pending),
        func.sum(alerts.c.expected_loss).filter(is_pending),
        func.count().filter(alerts.c.verdict),
    )
    pending, loss, frauds = connection.execute(select(*totals).where(alerts.c.case_id == case.id)).one()
    if pending:
        update_row(connection, cases, case, revision=case.revision + 1, expected_loss=loss, assignee=assignee)
    else:
        closed = {"is_open": False, "open_subject": None, "assignee": None, "expected_loss": 0}
        update_row(connection, cases, case, revision=case.revision + 1, is_fraud=frauds > 0, **closed)
    return pending > 0


def _require_no_other_claim(case: Row[Any], user: User) -> None:
    if case.assignee not in (None, user.name):
        raise Conflict(f"{case.assignee} has claimed this case")
