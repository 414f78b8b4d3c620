"""Adds what a team's daily work needs: the results of forms, undo, snooze, ages and the team's figures."""

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "submissions",
        sa.Column("key", sa.Text(), primary_key=True),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("time_ms", sa.BigInteger(), nullable=False, index=True),
        sa.Column("result", sa.LargeBinary()),
    )
    op.create_table(
        "held_verdicts",
        sa.Column("transaction_id", sa.Text(), primary_key=True),
        sa.Column("batch", sa.Text(), nullable=False),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("is_fraud", sa.Boolean(), nullable=False),
        sa.Column("event_ms", sa.BigInteger(), nullable=False),
        sa.Column("due_ms", sa.BigInteger(), nullable=False),
        sa.Column("old_verdict", sa.Boolean()),
        sa.Column("old_verdict_by", sa.Text()),
        sa.Column("old_verdict_ms", sa.BigInteger()),
    )
    op.create_table(
        "viewers",
        sa.Column("who", sa.Text(), primary_key=True),
        sa.Column("case_id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("time_ms", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "hashed_values", sa.Column("hash", sa.Text(), primary_key=True), sa.Column("value", sa.Text(), nullable=False)
    )
    _upgrade_cases()
    _upgrade_alerts()


def _upgrade_cases() -> None:
    op.drop_index("ix_cases_by_loss")
    op.drop_index("ix_cases_by_time")
    op.drop_column("cases", "revision")
    for name in ("opened_ms", "snoozed_until_ms"):
        op.add_column("cases", sa.Column(name, sa.BigInteger(), nullable=False, server_default="0"))
    # When a case was opened was not recorded, so its first payment's time stands in.
    op.execute("UPDATE cases SET opened_ms = coalesce((SELECT min(event_ms) FROM alerts WHERE case_id = cases.id), 0)")
    filtered = ["id", "assignee", "declined", "ruled", "amount", "snoozed_until_ms", "search"]
    for name, rank in (("loss", "expected_loss"), ("time", "last_ms"), ("age", "opened_ms")):
        op.create_index(f"ix_cases_by_{name}", "cases", ["is_open", rank, *filtered])


def _upgrade_alerts() -> None:
    op.add_column("alerts", sa.Column("amount", sa.Double()))
    for name in ("model", "decided_by"):
        op.add_column("alerts", sa.Column(name, sa.Text()))
    for name in ("rules", "stored_ms", "verdict_ms"):
        op.add_column("alerts", sa.Column(name, sa.BigInteger()))
    connection, last = op.get_bind(), 0
    page = sa.text("SELECT id, body FROM alerts WHERE id > :last ORDER BY id LIMIT 5000")
    fill = sa.text(
        "UPDATE alerts SET amount = :amount, model = :model, decided_by = :decided_by, rules = :rules WHERE id = :id"
    )
    while rows := connection.execute(page, {"last": last}).all():
        bodies = {row.id: msgspec.json.decode(row.body) for row in rows}
        connection.execute(fill, [body | body["transaction"] | {"id": key} for key, body in bodies.items()])
        last = rows[-1].id
    op.execute(
        "UPDATE alerts SET verdict_ms = given.time_ms FROM ("
        " SELECT case_id, max(time_ms) AS time_ms FROM audit WHERE action = 'gave a verdict' GROUP BY case_id"
        ") AS given WHERE given.case_id = alerts.case_id AND verdict IS NOT NULL"
    )
    op.create_index("ix_alerts_verdict_ms", "alerts", ["verdict_ms"])
