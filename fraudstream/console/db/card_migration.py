"""Removes card numbers and security codes from rows and upload results that were stored in clear."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from sqlalchemy import Connection, Row, Table, delete, select, true

from fraudstream.console.cases import verdicts
from fraudstream.console.cases.builder import case_text_columns, redacted_labels, store_labels
from fraudstream.console.db import tables
from fraudstream.console.db.database import Database, update_row, upsert
from fraudstream.console.db.tables import alerts, answers, cases, labels
from fraudstream.console.redaction import redacted, redacted_alerts, redacted_reason_text, redacted_report
from fraudstream_core.atomic import atomic_path
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import TRANSACTIONS, batch_with_nulls, one_batch
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Label
from fraudstream_schemas.time import to_datetime

log = logging.getLogger(__name__)

_PAGE_ROWS = 2_000


def migrate(database: Database, uploads: Path, tokens: CardTokens) -> None:
    """Redacts the upload results and, once, the database. An interrupted run is repeated at the next start."""
    # Consoles on one database may each have a folder of their own, so these are checked at every start.
    for path in uploads.glob("[0-9a-f]*.parquet"):
        try:
            _migrate_result(path, tokens)
        except (OSError, KeyError, pa.ArrowException) as error:
            log.warning("The result of an upload, %s, cannot be checked for card numbers: %s", path, error)
    removed = "card numbers and secrets" if tokens.enabled else "card secrets"
    with database.writing(exclusive=True) as connection:
        if connection.scalar(select(tables.redactions.c.removed)) == removed:
            return
        if connection.scalar(select(alerts.c.id).limit(1)):
            log.info("The console checks its database for %s. This happens once.", removed)
        connection.execute(delete(tables.redactions))
        connection.execute(delete(tables.submissions))
        verdicts.release(connection, true())
        for step in (_migrate_alerts, _migrate_labels, _migrate_answers, _migrate_texts):
            step(connection, tokens)
    if not database.erase_old_rows():
        log.warning("Another program holds the console's database open, so its old pages stay until the next start")
        return
    with database.writing() as connection:
        connection.execute(upsert(connection, tables.redactions).values(removed=removed).on_conflict_do_nothing())


def _pages(connection: Connection, table: Table) -> Iterator[Sequence[Row[Any]]]:
    (key,) = table.primary_key
    page = query = select(table).order_by(key).limit(_PAGE_ROWS)
    while rows := connection.execute(page).all():
        yield rows
        page = query.where(key > getattr(rows[-1], key.name))


def _migrate_alerts(connection: Connection, tokens: CardTokens) -> None:
    decode, changed_cases = msgspec.json.Decoder(Alert).decode, set()
    for rows in _pages(connection, alerts):
        before = [decode(row.body) for row in rows]
        for row, old, new in zip(rows, before, redacted_alerts(before, tokens), strict=True):
            if new == old:
                continue
            same_id = alerts.c.transaction_id == new.transaction_id, alerts.c.id != row.id
            if new.transaction_id != old.transaction_id and connection.scalar(select(alerts.c.id).where(*same_id)):
                # The two ids differed only in the digits that were removed.
                new.transaction_id = new.transaction.transaction_id = f"{new.transaction_id}-{row.id}"
            update_row(connection, alerts, row, transaction_id=new.transaction_id, body=msgspec.json.encode(new))
            changed_cases.add(row.case_id)
    for case_id in sorted(changed_cases):
        case = connection.execute(select(cases).where(cases.c.id == case_id)).one()
        bodies = connection.scalars(select(alerts.c.body).where(alerts.c.case_id == case_id).order_by(alerts.c.id))
        texts = case_text_columns(list(map(decode, bodies)))
        # Where another spelling of the card has an open case too, that one takes the new alerts.
        open_case_id = connection.scalar(select(cases.c.id).where(cases.c.open_subject == texts["subject"])) or case_id
        open_subject = texts["subject"] if case.is_open and open_case_id == case_id else None
        update_row(connection, cases, case, **texts, open_subject=open_subject)


def _migrate_labels(connection: Connection, tokens: CardTokens) -> None:
    """Redacts the labels. It must run after the alerts, since a label takes the id of its alert."""
    for rows in _pages(connection, labels):
        before = [Label(row.transaction_id, row.is_fraud, to_datetime(row.reported_ms), row.source) for row in rows]
        pairs = zip(before, redacted_labels(connection, before, [], tokens), strict=True)
        if changed := {old.transaction_id: new for old, new in pairs if new != old}:
            connection.execute(delete(labels).where(labels.c.transaction_id.in_(changed)))
            store_labels(connection, changed.values())
    for rows in _pages(connection, tables.unsent_labels):
        before = [msgspec.json.decode(row.body, type=Label) for row in rows]
        for row, label in zip(rows, redacted_labels(connection, before, [], tokens), strict=True):
            update_row(connection, tables.unsent_labels, row, body=msgspec.json.encode(label))


def _migrate_answers(connection: Connection, tokens: CardTokens) -> None:
    names = ["transaction_id", "card_id"]
    for rows in _pages(connection, answers):
        decisions = [msgspec.json.decode(row.body) for row in rows]
        columns = {name: pa.array([each[name] for each in decisions], "string") for name in names}
        before = batch_with_nulls(TRANSACTIONS, columns)
        for row, decision, ids in zip(rows, decisions, tokens.tokenise(before).select(names).to_pylist(), strict=True):
            if decision | ids != decision:
                connection.execute(delete(answers).where(answers.c.transaction_id == row.transaction_id))
                safe = {"transaction_id": ids["transaction_id"], "body": msgspec.json.encode(decision | ids)}
                connection.execute(upsert(connection, answers).values(row._asdict() | safe).on_conflict_do_nothing())


def _migrate_texts(connection: Connection, tokens: CardTokens) -> None:
    for row in chain.from_iterable(_pages(connection, tables.audit)):
        update_row(connection, tables.audit, row, detail=redacted(row.detail, tokens))
    for row in chain.from_iterable(_pages(connection, tables.drift_reports)):
        report = msgspec.json.decode(row.body, type=DriftReport)
        if (safe := redacted_report(report, tokens)) != report:
            update_row(connection, tables.drift_reports, row, body=msgspec.json.encode(safe))
    for row in chain.from_iterable(_pages(connection, tables.uploads)):
        summary = msgspec.json.decode(row.summary)
        summary["name"] = redacted(summary["name"], tokens)
        summary |= {key: [redacted(each, tokens) for each in summary[key]] for key in ("why_set_aside", "notes")}
        update_row(connection, tables.uploads, row, summary=msgspec.json.encode(summary))


def _migrate_result(path: Path, tokens: CardTokens) -> None:
    names = ["transaction_id", "card_id", "merchant_id"]
    before = one_batch(pq.read_table(path, columns=[*names, "reasons"]))
    after = tokens.tokenise(batch_with_nulls(TRANSACTIONS, {name: before[name] for name in names}))
    reasons = before["reasons"].dictionary_encode()
    safe = [
        "; ".join(redacted_reason_text(reason, tokens) for reason in text.split("; "))
        for text in reasons.dictionary.to_pylist()
    ]
    columns = {name: after[name] for name in names} | {"reasons": pa.array(safe, pa.string()).take(reasons.indices)}
    if changed := {name: column for name, column in columns.items() if not column.equals(before[name])}:
        table = pq.read_table(path)
        for name, column in changed.items():
            table = table.set_column(table.schema.get_field_index(name), name, column)
        with atomic_path(path) as draft:
            pq.write_table(table, draft)
