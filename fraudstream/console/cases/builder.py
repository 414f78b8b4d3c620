"""Stores alerts and labels, and groups the alerts into cases: one open case for each card."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import pyarrow as pa
from sqlalchemy import Connection, bindparam, insert, select, update

from fraudstream.console.db.database import upsert
from fraudstream.console.db.tables import alerts, cases, labels, storable
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.events import Alert, Label
from fraudstream_schemas.time import to_datetime, to_ms, wall_clock_ms

# The search text is in an index, and PostgreSQL limits an entry's size.
_SEARCH_LENGTH = 600
_NEW_CASE = {
    "expected_loss": 0.0,
    "amount": 0.0,
    "score": -1.0,
    "alerts": 0,
    "last_ms": 0,
    "declined": False,
    "ruled": False,
    "merchant": None,
    "reason": "",
    "search": "",
}


def _expected_loss(alert: Alert) -> float:
    return alert.score * max(alert.transaction.amount, 0)


def store_alerts(connection: Connection, incoming: Iterable[Alert]) -> None:
    """Adds each alert to its card's open case, which ends a snooze, or opens one. One that is stored is skipped."""
    new = {storable(alert.transaction_id): alert for alert in incoming}
    for known in connection.scalars(select(alerts.c.transaction_id).where(alerts.c.transaction_id.in_(new))).all():
        del new[known]
    by_subject: dict[str, list[Alert]] = defaultdict(list)
    for alert in new.values():
        by_subject[storable(alert.card_id or alert.transaction_id)].append(alert)
    if not by_subject:
        return

    query = select(cases).where(cases.c.open_subject.in_(by_subject)).with_for_update()
    open_cases = {row["subject"]: row for row in connection.execute(query).mappings()}
    case_ids = {subject: case["id"] for subject, case in open_cases.items()}
    now_ms = wall_clock_ms()
    if updated := [_summary(by_subject[subject], case) | {"case": case["id"]} for subject, case in open_cases.items()]:
        connection.execute(update(cases).where(cases.c.id == bindparam("case")).values(snoozed_until_ms=0), updated)
    if opened := [
        _summary(group, _NEW_CASE) | {"subject": subject, "open_subject": subject, "is_open": True, "opened_ms": now_ms}
        for subject, group in by_subject.items()
        if subject not in open_cases
    ]:
        case_ids.update(connection.execute(insert(cases).returning(cases.c.subject, cases.c.id), opened).all())
    rows = [
        {
            "transaction_id": transaction_id,
            "case_id": case_ids[storable(alert.card_id or transaction_id)],
            "event_ms": to_ms(alert.event_time),
            "expected_loss": _expected_loss(alert),
            "declined": alert.decision == "decline",
            "body": msgspec.json.encode(alert),
            "amount": alert.transaction.amount,
            "model": alert.model,
            "decided_by": alert.decided_by,
            "rules": alert.rules,
            "stored_ms": now_ms,
        }
        for transaction_id, alert in new.items()
    ]
    connection.execute(insert(alerts), rows)


def store_labels(connection: Connection, incoming: Iterable[Label]) -> None:
    """Upserts the labels. For each transaction the latest report wins, as it does in training."""
    latest = {
        storable(label.transaction_id): {
            "transaction_id": label.transaction_id,
            "is_fraud": label.is_fraud,
            "reported_ms": to_ms(label.reported_at),
            "source": label.source,
        }
        for label in sorted(incoming, key=lambda label: to_ms(label.reported_at))
    }
    if latest:
        new = upsert(connection, labels)
        changed = {name: new.excluded[name] for name in ("is_fraud", "reported_ms", "source")}
        later = new.excluded.reported_ms >= labels.c.reported_ms
        statement = new.on_conflict_do_update(index_elements=["transaction_id"], set_=changed, where=later)
        connection.execute(statement, list(latest.values()))


def redacted_labels(
    connection: Connection, incoming: list[Label], new_alerts: list[Alert], tokens: CardTokens
) -> list[Label]:
    """Returns the labels as they are safe to store, with the stored labels that belong to `new_alerts`.

    A label's transaction id may hold a card number, so it is encrypted until an alert with that id shows that it is
    safe. A label that came before its alert is returned again under the alert's id.
    """
    # This creates the card key if one of the ids holds the first card number seen.
    ids, sources = (
        tokens.tokenise_column(field, pa.array([getattr(label, field) for label in incoming], pa.string())).to_pylist()
        for field in ("transaction_id", "source")
    )
    has_key = bool((incoming or new_alerts) and tokens.fingerprint())

    def encrypted_forms(texts: Iterable[str]) -> dict[str, str]:
        plain = list(texts) if has_key else []
        pairs = zip(plain, tokens.label_ids(pa.array(plain, pa.string())).to_pylist(), strict=True)
        return {text: encrypted for text, encrypted in pairs if text != encrypted}

    alert_ids = {form: plain for plain, form in encrypted_forms(alert.transaction_id for alert in new_alerts).items()}
    early = connection.execute(select(labels).where(labels.c.transaction_id.in_(alert_ids)))
    safe = [
        Label(alert_ids[row.transaction_id], row.is_fraud, to_datetime(row.reported_ms), row.source) for row in early
    ]
    unsafe = encrypted_forms([*ids, *sources])
    for known in connection.scalars(select(alerts.c.transaction_id).where(alerts.c.transaction_id.in_(unsafe))):
        unsafe.pop(known, None)
    for label, name, source in zip(incoming, ids, sources, strict=True):
        safe.append(Label(unsafe.get(name, name), label.is_fraud, label.reported_at, unsafe.get(source, source)))
    return safe


def case_text_columns(group: Sequence[Alert]) -> dict[str, Any]:
    """Returns the case's columns that copy text from its alerts."""
    summary = _summary(group, _NEW_CASE) | {"subject": group[0].card_id or group[0].transaction_id}
    return {name: summary[name] for name in ("subject", "merchant", "reason", "search")}


def _summary(group: Sequence[Alert], before: Any) -> dict[str, Any]:
    """Returns the case's summary with these alerts added. Its merchant and reason are the top-scoring alert's."""
    case = {name: before[name] for name in _NEW_CASE}
    for alert in group:
        merchant, device = alert.transaction.merchant_id, alert.transaction.device_id
        if alert.score >= case["score"]:
            case.update(score=alert.score, merchant=merchant, reason=alert.reasons[0].text if alert.reasons else "")
        case["expected_loss"] += _expected_loss(alert)
        case["amount"] += alert.transaction.amount
        case["alerts"] += 1
        case["last_ms"] = max(case["last_ms"], to_ms(alert.event_time))
        case["declined"] |= alert.decision == "decline"
        case["ruled"] |= alert.decided_by is not None
        for term in map(str.casefold, filter(None, (alert.card_id, merchant, alert.decided_by, device))):
            if term not in case["search"]:
                case["search"] = f"{case['search']}{term}\n"[:_SEARCH_LENGTH]
    return case
