"""Adds what single sign-on stores of a user and of a session."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("users", sa.Column("subject", sa.Text()))
    op.create_index("ix_users_subject", "users", ["subject"], unique=True)
    op.add_column("passes", sa.Column("provider_tokens", sa.LargeBinary()))
    op.add_column("passes", sa.Column("confirmed_ms", sa.BigInteger()))
    op.add_column("passes", sa.Column("asking_ms", sa.BigInteger()))
