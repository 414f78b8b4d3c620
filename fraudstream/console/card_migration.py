"""Takes card numbers out of what a console stored before they became tokens."""

from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from sqlalchemy import Connection, Row, delete, select, update

from fraudstream.console.database import Database
from fraudstream.console.tables import alerts, answers, audit, cases, labels
from fraudstream_schemas.columns import TRANSACTIONS, filled, one_batch
from fraudstream_schemas.decoding import decode_transactions
from fraudstream_schemas.encoding import events
from fraudstream_schemas.events import Alert, Transaction
from fraudstream_schemas.files import replacing
from fraudstream_schemas.limits import LAST_TIME_MS
from fraudstream_schemas.tokens import CardTokens


def migrate(database: Database, uploads: Path, tokens: CardTokens) -> None:
    if not tokens.enabled:
        return
    for path in uploads.glob("[0-9a-f]*.parquet"):
        _migrate_upload(path, tokens)
    with database.writing() as connection:
        subjects = list(connection.scalars(select(cases.c.subject).distinct()))
        # A case of a transaction without a card has that transaction's id for its subject, and is passed over below.
        found = zip(subjects, tokens.cards(pa.array(subjects, pa.string())).to_pylist(), strict=True)
        numbers = [subject for subject, token in found if subject != token]
        migrated = [
            _migrate_case(connection, case, tokens)
            for number in numbers
            for case in connection.execute(select(cases).where(cases.c.subject == number)).all()
        ]
        for row in connection.execute(select(answers.c.transaction_id, answers.c.body)).all() if migrated else ():
            if (card := msgspec.json.decode(row.body)["card_id"]) and tokens.card(card) != card:
                connection.execute(delete(answers).where(answers.c.transaction_id == row.transaction_id))
        deeds = select(audit.c.id, audit.c.detail)
        # A list or a rule may have named a card that never had a case.
        for row in connection.execute(
            deeds if any(migrated) else deeds.where(audit.c.detail.contains("card_id"))
        ).all():
            if (detail := tokens.masked(row.detail)) != row.detail:
                connection.execute(update(audit).where(audit.c.id == row.id).values(detail=detail))
    if any(migrated):
        with database.reading() as connection:
            # The old rows stay in the files until this.
            connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql("VACUUM")


def safe_alert(alert: Alert, tokens: CardTokens) -> Alert:
    """For one that was written before the key."""
    if not alert.card_id or tokens.card(alert.card_id) == alert.card_id:
        return alert
    rows = decode_transactions([msgspec.json.encode(alert.transaction)], LAST_TIME_MS).batch
    fallback = Transaction(alert.transaction_id, alert.event_time, alert.transaction.amount, tokens.card(alert.card_id))
    safe = next(events(Transaction, tokens.rows(rows)), fallback)
    safe.event_time = alert.event_time
    reasons = [msgspec.structs.replace(reason, text=tokens.masked(reason.text)) for reason in alert.reasons]
    named = {"transaction_id": safe.transaction_id, "card_id": safe.card_id}
    return msgspec.structs.replace(alert, **named, transaction=safe, reasons=reasons)


def _migrate_case(connection: Connection, case: Row[Any], tokens: CardTokens) -> bool:
    changed = False
    for row in connection.execute(select(alerts).where(alerts.c.case_id == case.id)).all():
        old = msgspec.json.decode(row.body, type=Alert)
        if (new := safe_alert(old, tokens)) is old:
            continue
        changed, named = True, {"transaction_id": new.transaction_id}
        connection.execute(update(alerts).where(alerts.c.id == row.id).values(**named, body=msgspec.json.encode(new)))
        connection.execute(update(labels).where(labels.c.transaction_id == old.transaction_id).values(named))
    if changed:
        token = tokens.card(case.subject)
        # Where another spelling of the card has an open case too, that one takes the new alerts.
        taken = connection.scalar(select(cases.c.id).where(cases.c.open_subject == token))
        texts = {
            name: tokens.masked(getattr(case, name) or "") or getattr(case, name) for name in ("merchant", "reason")
        }
        search = tokens.masked(case.search.replace(case.subject, token))
        summary = {"subject": token, "open_subject": token if case.is_open and not taken else None, "search": search}
        connection.execute(update(cases).where(cases.c.id == case.id).values(summary | texts))
    return changed


def _migrate_upload(path: Path, tokens: CardTokens) -> None:
    names = ["transaction_id", "card_id", "merchant_id"]
    before = filled(TRANSACTIONS, dict(zip(names, one_batch(pq.read_table(path, columns=names)).columns, strict=True)))
    if (after := tokens.rows(before)) is not before:
        table = pq.read_table(path)
        for name in names:
            table = table.set_column(table.schema.get_field_index(name), name, after[name])
        with replacing(path) as draft:
            pq.write_table(table, draft)
