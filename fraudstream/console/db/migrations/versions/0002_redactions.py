"""Adds the table that records what `card_migration` has removed from the stored rows."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table("redactions", sa.Column("removed", sa.Text(), nullable=False), sa.PrimaryKeyConstraint("removed"))
