"""Files alerts into cases, one open case for each card."""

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
from fraudstream_schemas.time import to_datetime, to_ms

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


def expected_loss(alert: Alert) -> float:
    return alert.score * max(alert.transaction.amount, 0)


def store_alerts(connection: Connection, arrived: Iterable[Alert]) -> None:
    """An alert that is already on file changes nothing."""
    fresh = {storable(alert.transaction_id): alert for alert in arrived}
    for known in connection.scalars(select(alerts.c.transaction_id).where(alerts.c.transaction_id.in_(fresh))).all():
        del fresh[known]
    by_subject: dict[str, list[Alert]] = defaultdict(list)
    for alert in fresh.values():
        by_subject[storable(alert.card_id or alert.transaction_id)].append(alert)
    if not by_subject:
        return

    query = select(cases).where(cases.c.open_subject.in_(by_subject)).with_for_update()
    open_cases = {row["subject"]: row for row in connection.execute(query).mappings()}
    case_ids = {subject: case["id"] for subject, case in open_cases.items()}
    if grown := [_with(by_subject[subject], case) | {"case": case["id"]} for subject, case in open_cases.items()]:
        connection.execute(update(cases).where(cases.c.id == bindparam("case")), grown)
    if opened := [
        _with(group, _NEW_CASE) | {"subject": subject, "open_subject": subject, "is_open": True, "revision": 0}
        for subject, group in by_subject.items()
        if subject not in open_cases
    ]:
        case_ids.update(connection.execute(insert(cases).returning(cases.c.subject, cases.c.id), opened).all())
    rows = [
        {
            "transaction_id": transaction_id,
            "case_id": case_ids[storable(alert.card_id or transaction_id)],
            "event_ms": to_ms(alert.event_time),
            "expected_loss": expected_loss(alert),
            "declined": alert.decision == "decline",
            "body": msgspec.json.encode(alert),
        }
        for transaction_id, alert in fresh.items()
    ]
    connection.execute(insert(alerts), rows)


def store_labels(connection: Connection, arrived: Iterable[Label]) -> None:
    """The latest report counts, as it does in training."""
    latest = {
        storable(label.transaction_id): {
            "transaction_id": label.transaction_id,
            "is_fraud": label.is_fraud,
            "reported_ms": to_ms(label.reported_at),
            "source": label.source,
        }
        for label in sorted(arrived, key=lambda label: to_ms(label.reported_at))
    }
    if latest:
        new = upsert(connection, labels)
        changed = {name: new.excluded[name] for name in ("is_fraud", "reported_ms", "source")}
        later = new.excluded.reported_ms >= labels.c.reported_ms
        connection.execute(
            new.on_conflict_do_update(index_elements=["transaction_id"], set_=changed, where=later),
            list(latest.values()),
        )


def redacted_labels(
    connection: Connection, arrived: list[Label], filed: list[Alert], tokens: CardTokens
) -> list[Label]:
    """A label's id may hold a card number, so it is disguised until an alert shows that it is safe.

    With those that `arrived` come the labels that have waited for an alert that was just `filed`.
    """
    # This makes the key, if one of the ids holds the first card number.
    ids = tokens.texts("transaction_id", pa.array([label.transaction_id for label in arrived], pa.string())).to_pylist()
    sources = tokens.texts("source", pa.array([label.source for label in arrived], pa.string())).to_pylist()
    keyed = bool((arrived or filed) and tokens.fingerprint())

    def disguises(texts: Iterable[str]) -> dict[str, str]:
        plain = list(texts) if keyed else []
        pairs = zip(plain, tokens.label_ids(pa.array(plain, pa.string())).to_pylist(), strict=True)
        return {text: disguised for text, disguised in pairs if text != disguised}

    awaited = {disguised: name for name, disguised in disguises(alert.transaction_id for alert in filed).items()}
    waiting = connection.execute(select(labels).where(labels.c.transaction_id.in_(awaited)))
    safe = [
        Label(awaited[row.transaction_id], row.is_fraud, to_datetime(row.reported_ms), row.source) for row in waiting
    ]
    hidden = disguises([*ids, *sources])
    for known in connection.scalars(select(alerts.c.transaction_id).where(alerts.c.transaction_id.in_(hidden))):
        hidden.pop(known, None)
    for label, name, source in zip(arrived, ids, sources, strict=True):
        safe.append(Label(hidden.get(name, name), label.is_fraud, label.reported_at, hidden.get(source, source)))
    return safe


def case_text_columns(filed: Sequence[Alert]) -> dict[str, Any]:
    """The columns of a case that repeat the words of its alerts."""
    summary = _with(filed, _NEW_CASE) | {"subject": filed[0].card_id or filed[0].transaction_id}
    return {name: summary[name] for name in ("subject", "merchant", "reason", "search")}


def _with(group: Sequence[Alert], before: Any) -> dict[str, Any]:
    """A case's summary once it holds these alerts too. It speaks for the one with the highest score."""
    case = {name: before[name] for name in _NEW_CASE}
    for alert in group:
        merchant = alert.transaction.merchant_id
        if alert.score >= case["score"]:
            case.update(score=alert.score, merchant=merchant, reason=alert.reasons[0].text if alert.reasons else "")
        case["expected_loss"] += expected_loss(alert)
        case["amount"] += alert.transaction.amount
        case["alerts"] += 1
        case["last_ms"] = max(case["last_ms"], to_ms(alert.event_time))
        case["declined"] |= alert.decision == "decline"
        case["ruled"] |= alert.decided_by is not None
        for words in map(str.casefold, filter(None, (alert.card_id, merchant, alert.decided_by))):
            if words not in case["search"]:
                case["search"] = f"{case['search']}{words}\n"[:_SEARCH_LENGTH]
    return case
