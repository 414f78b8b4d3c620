"""Verdicts, and how they become labels. Each function runs in the caller's exclusive transaction.

A label can be replaced but not withdrawn. So a verdict from a page is held for `UNDO_MS` before it becomes one, and an
undo removes it before the model has heard of it.
"""

import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import msgspec
from sqlalchemy import ColumnElement, Connection, Row, delete, func, insert, select, update

from fraudstream.console.auth import audit
from fraudstream.console.auth.accounts import User
from fraudstream.console.cases.actions import require_no_other_claim
from fraudstream.console.cases.builder import store_labels
from fraudstream.console.cases.queries import get_case
from fraudstream.console.db.database import update_row
from fraudstream.console.db.tables import alerts, cases, held_verdicts, labels, stream_clock, unsent_labels
from fraudstream.console.errors import Conflict, NotFound, RequestError, require_unchanged
from fraudstream_schemas.events import ANALYST_SOURCE, Label
from fraudstream_schemas.time import SECOND_MS, to_datetime, wall_clock_ms

UNDO_MS = 10 * SECOND_MS
CAN_UNDO = f"You can undo it for {UNDO_MS // SECOND_MS} seconds."
UNDONE = "The verdict is undone, and the model never saw it."


def word(is_fraud: bool) -> str:
    return "fraud" if is_fraud else "genuine"


def verdict_state(transaction_id: str, is_fraud: bool | None, by: str | None) -> dict[str, str]:
    return {f"The verdict on {transaction_id}": "open" if is_fraud is None else f"{word(is_fraud)} ({by})"}


def label_alerts(
    connection: Connection,
    case_id: int,
    alert_ids: Collection[int],
    is_fraud: bool,
    user: User,
    seen: Mapping[str, str],
) -> str:
    """Gives a verdict on the chosen alerts of a case, and returns the batch to `undo`.

    An alert that `seen` does not name must have no verdict yet.
    """
    case = get_case(connection, case_id, lock=True)
    columns = alerts.c["id", "transaction_id", "case_id", "event_ms", "verdict", "verdict_by", "verdict_ms"]
    rows = connection.execute(select(*columns).where(alerts.c.case_id == case_id)).all()
    chosen = [row for row in rows if row.id in alert_ids]
    expected, current = dict[str, str](), dict[str, str]()
    for row in rows:
        current |= verdict_state(row.transaction_id, row.verdict, row.verdict_by)
    for row in chosen:
        expected |= verdict_state(row.transaction_id, None, None)
    require_unchanged(expected | dict(seen), current)
    require_no_other_claim(case, user)
    if not (chosen or case.is_open):
        by = ", ".join(sorted({row.verdict_by for row in rows}))
        raise Conflict(f"{by} closed this case as {word(case.is_fraud)}. To correct a verdict, tick its alert first.")
    if not chosen:
        raise RequestError("Tick at least one alert to give the verdict on")
    batch = secrets.token_hex(8)
    for row in chosen:
        _hold(connection, batch, row.transaction_id, row.event_ms, is_fraud, user, row)
    _update_case(connection, case, user.name)
    return batch


def label_payments(connection: Connection, times_ms: Mapping[str, int], is_fraud: bool, user: User) -> str:
    """Gives a verdict on payments with or without an alert, by id and event time. Returns the batch to `undo`."""
    batch = secrets.token_hex(8)
    for transaction_id, event_ms in times_ms.items():
        alert = _alert(connection, transaction_id)
        _hold(connection, batch, transaction_id, event_ms, is_fraud, user, alert)
        if alert:
            case = get_case(connection, alert.case_id, lock=True)
            _update_case(connection, case, case.assignee)
    return batch


def label_transaction(connection: Connection, transaction_id: str, is_fraud: bool, user: User) -> Label:
    """Gives a verdict on an alert, which is a label at once. Repeating it changes nothing, so retries are safe."""
    if not (alert := _alert(connection, transaction_id)):
        raise NotFound(f"There is no alert for the transaction {transaction_id}")
    its_verdict = held_verdicts.c.transaction_id == transaction_id
    release(connection, its_verdict)
    if not ((last := _label(connection, transaction_id)) and last.is_fraud == alert.verdict == is_fraud):
        label_payments(connection, {transaction_id: alert.event_ms}, is_fraud, user)
        return release(connection, its_verdict)[0]
    return Label(_sent_id(connection, transaction_id), is_fraud, to_datetime(last.reported_ms), last.source)


def undo(connection: Connection, batch: str, user: User) -> None:
    """Withdraws the user's held verdicts, and reopens their case if that leaves an alert without one."""
    its_verdicts = held_verdicts.c.batch == batch, held_verdicts.c.who == user.name
    if not (held := connection.execute(delete(held_verdicts).where(*its_verdicts).returning(held_verdicts)).all()):
        raise Conflict("It is too late to undo: the verdict has gone to the model. Give the right one to correct it.")
    case_ids = set()
    for each in held:
        before = {"verdict": each.old_verdict, "verdict_by": each.old_verdict_by, "verdict_ms": each.old_verdict_ms}
        its_alert = update(alerts).where(alerts.c.transaction_id == each.transaction_id)
        case_id = connection.scalar(its_alert.values(before).returning(alerts.c.case_id))
        detail = f"{each.transaction_id} was {word(each.is_fraud)}"
        audit.record(connection, user.name, "undid a verdict", detail, case_id)
        case_ids.add(case_id)
    for case_id in filter(None, case_ids):
        case = get_case(connection, case_id, lock=True)
        _update_case(connection, case, case.assignee or user.name)


def release(connection: Connection, chosen: ColumnElement[bool]) -> list[Label]:
    """Turns the chosen held verdicts into labels, puts those in the outbox, and returns them."""
    held: Sequence[Row[Any]] = connection.execute(delete(held_verdicts).where(chosen).returning(held_verdicts)).all()
    if not held:
        return []
    # Training selects labels by event time, which in a replay lies far behind the wall clock.
    stream_ms, new = min(wall_clock_ms(), connection.scalar(select(stream_clock.c.time_ms)) or 0), []
    for each in held:
        last = _label(connection, each.transaction_id)
        reported = to_datetime(max(stream_ms, each.event_ms, last.reported_ms + 1 if last else 0))
        new.append(Label(_sent_id(connection, each.transaction_id), each.is_fraud, reported, ANALYST_SOURCE))
    store_labels(connection, new)
    connection.execute(insert(unsent_labels), [{"body": msgspec.json.encode(label)} for label in new])
    return new


def _hold(
    connection: Connection,
    batch: str,
    transaction_id: str,
    event_ms: int,
    is_fraud: bool,
    user: User,
    alert: Row[Any] | None,
) -> None:
    # Only a payment's latest verdict can be undone, so an earlier one goes on its way.
    release(connection, held_verdicts.c.transaction_id == transaction_id)
    now_ms, action = wall_clock_ms(), "gave a verdict"
    held = {"transaction_id": transaction_id, "batch": batch, "who": user.name, "is_fraud": is_fraud}
    if alert:
        held |= {"old_verdict": alert.verdict, "old_verdict_by": alert.verdict_by, "old_verdict_ms": alert.verdict_ms}
        verdict = {"verdict": is_fraud, "verdict_by": user.name, "verdict_ms": alert.verdict_ms or now_ms}
        connection.execute(update(alerts).where(alerts.c.id == alert.id).values(verdict))
        action = "corrected a verdict" if alert.verdict == (not is_fraud) else action
    connection.execute(insert(held_verdicts), held | {"event_ms": event_ms, "due_ms": now_ms + UNDO_MS})
    case_id = alert.case_id if alert else None
    audit.record(connection, user.name, action, f"{transaction_id} is {word(is_fraud)}", case_id)


def _update_case(connection: Connection, case: Row[Any], assignee: str | None) -> None:
    """Updates the case from its alerts. It is closed once each has a verdict, and is fraud if any of them is."""
    is_pending = alerts.c.verdict.is_(None)
    totals = (
        func.count().filter(is_pending),
        func.sum(alerts.c.expected_loss).filter(is_pending),
        func.count().filter(alerts.c.verdict),
    )
    pending, loss, frauds = connection.execute(select(*totals).where(alerts.c.case_id == case.id)).one()
    if pending:
        # If the card got another case while this one was closed, that one takes its new alerts.
        taker = connection.scalar(select(cases.c.id).where(cases.c.open_subject == case.subject))
        state = {"open_subject": case.subject if taker in (None, case.id) else None, "assignee": assignee}
        update_row(connection, cases, case, is_open=True, is_fraud=None, expected_loss=loss, **state)
    else:
        closed = {"open_subject": None, "assignee": None, "expected_loss": 0, "snoozed_until_ms": 0}
        update_row(connection, cases, case, is_open=False, is_fraud=frauds > 0, **closed)


def _alert(connection: Connection, transaction_id: str) -> Row[Any] | None:
    return connection.execute(select(alerts).where(alerts.c.transaction_id == transaction_id)).first()


def _label(connection: Connection, transaction_id: str) -> Row[Any] | None:
    return connection.execute(select(labels).where(labels.c.transaction_id == transaction_id)).first()


def _sent_id(connection: Connection, transaction_id: str) -> str:
    """Returns the id as the payment has it. A column cannot hold NUL, but the alert's body does."""
    alert = _alert(connection, transaction_id)
    return msgspec.json.decode(alert.body)["transaction_id"] if alert else transaction_id
