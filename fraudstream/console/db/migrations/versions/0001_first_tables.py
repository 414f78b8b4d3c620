"""Creates the first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "answers",
        sa.Column("transaction_id", sa.Text(), primary_key=True),
        sa.Column("digest", sa.LargeBinary(), nullable=False),
        sa.Column("body", sa.LargeBinary(), nullable=False),
        sa.Column("time_ms", sa.BigInteger(), nullable=False, index=True),
    )
    op.create_table(
        "audit",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("time_ms", sa.BigInteger(), nullable=False),
        sa.Column("who", sa.Text(), nullable=False, index=True),
        sa.Column("action", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=False),
        sa.Column("case_id", _ID, index=True),
    )
    op.create_table(
        "cases",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("subject", sa.Text(), nullable=False, index=True),
        sa.Column("open_subject", sa.Text(), unique=True),
        sa.Column("is_open", sa.Boolean(), nullable=False),
        sa.Column("expected_loss", sa.Double(), nullable=False),
        sa.Column("amount", sa.Double(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("alerts", sa.Integer(), nullable=False),
        sa.Column("last_ms", sa.BigInteger(), nullable=False),
        sa.Column("declined", sa.Boolean(), nullable=False),
        sa.Column("ruled", sa.Boolean(), nullable=False),
        sa.Column("merchant", sa.Text()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("search", sa.Text(), nullable=False),
        sa.Column("assignee", sa.Text()),
        sa.Column("is_fraud", sa.Boolean()),
        sa.Column("revision", sa.Integer(), nullable=False),
    )
    filtered = ["id", "assignee", "declined", "ruled", "amount", "search"]
    op.create_index("ix_cases_by_loss", "cases", ["is_open", "expected_loss", *filtered])
    op.create_index("ix_cases_by_time", "cases", ["is_open", "last_ms", *filtered])
    op.create_table(
        "drift_reports",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "labels",
        sa.Column("transaction_id", sa.Text(), primary_key=True),
        sa.Column("is_fraud", sa.Boolean(), nullable=False),
        sa.Column("reported_ms", sa.BigInteger(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
    )
    op.create_table(
        "positions",
        sa.Column("topic_id", sa.Text(), primary_key=True),
        sa.Column("partition", sa.Integer(), primary_key=True),
        sa.Column("next_offset", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "stream_clock",
        sa.Column("id", sa.Integer(), primary_key=True),
        sa.Column("time_ms", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "tallies",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("start_ms", sa.BigInteger(), primary_key=True),
        sa.Column("total", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "unsent_labels",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "uploads",
        sa.Column("id", sa.Text(), primary_key=True),
        sa.Column("who", sa.Text(), nullable=False),
        sa.Column("time_ms", sa.BigInteger(), nullable=False),
        sa.Column("summary", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "users",
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("password_hash", sa.Text()),
        sa.Column("token_hash", sa.Text(), nullable=False, unique=True),
    )
    op.create_table(
        "alerts",
        sa.Column("id", _ID, primary_key=True),
        sa.Column("transaction_id", sa.Text(), nullable=False, unique=True),
        sa.Column("case_id", _ID, sa.ForeignKey("cases.id"), nullable=False, index=True),
        sa.Column("event_ms", sa.BigInteger(), nullable=False, index=True),
        sa.Column("expected_loss", sa.Double(), nullable=False),
        sa.Column("declined", sa.Boolean(), nullable=False),
        sa.Column("verdict", sa.Boolean()),
        sa.Column("verdict_by", sa.Text()),
        sa.Column("body", sa.LargeBinary(), nullable=False),
    )
    op.create_table(
        "passes",
        sa.Column("secret_hash", sa.Text(), primary_key=True),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), sa.ForeignKey("users.name", ondelete="CASCADE"), nullable=False),
        sa.Column("expires_ms", sa.BigInteger(), nullable=False),
    )
