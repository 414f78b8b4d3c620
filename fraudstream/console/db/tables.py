"""The console's tables. A change here needs a migration in `migrations/versions`."""

from typing import Any

from sqlalchemy import Column, ForeignKey, Index, MetaData, Table, types
from sqlalchemy.types import BigInteger, Boolean, Double, Integer, LargeBinary, TypeDecorator


def storable(text: str) -> str:
    """Replaces NUL, which PostgreSQL cannot store, so that one odd merchant name cannot stop the ingest."""
    return text.replace("\0", "\N{SYMBOL FOR NULL}")


class Text(TypeDecorator[str]):
    impl = types.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Any) -> str | None:
        return value and storable(value)


# SQLite numbers rows by itself only for a key of the plain type.
_ID = BigInteger().with_variant(Integer, "sqlite")


def _required(name: str, kind: Any, *constraints: Any, **options: Any) -> Column[Any]:
    return Column(name, kind, *constraints, nullable=False, **options)


metadata = MetaData()

users = Table(
    "users",
    metadata,
    Column("name", Text, primary_key=True),
    _required("role", Text),
    Column("password_hash", Text),
    _required("token_hash", Text, unique=True),
    # The identity provider's issuer and its id for the user, or NULL for a local account.
    Column("subject", Text, index=True, unique=True),
)
# A browser's session, or the ticket in a sign-in link.
sessions = Table(
    "passes",
    metadata,
    Column("secret_hash", Text, primary_key=True),
    _required("kind", Text),
    _required("name", Text, ForeignKey("users.name", ondelete="CASCADE")),
    _required("expires_ms", BigInteger),
    # For single sign-on: the provider's tokens, encrypted with the session's secret; when the provider last confirmed
    # the user's groups; and when a request began to ask it again.
    Column("provider_tokens", LargeBinary),
    Column("confirmed_ms", BigInteger),
    Column("asking_ms", BigInteger),
)
# The queue's indexes hold every column that it filters on, so a search reads no row that it does not show.
_FILTERED = ("id", "assignee", "declined", "ruled", "amount", "snoozed_until_ms", "search")
cases = Table(
    "cases",
    metadata,
    Column("id", _ID, primary_key=True),
    # The card, or for data without cards the transaction.
    _required("subject", Text, index=True),
    # The subject while the case is open, and then NULL, so that a card has one open case at most.
    Column("open_subject", Text, unique=True),
    _required("is_open", Boolean),
    _required("expected_loss", Double),
    _required("amount", Double),
    _required("score", Double),
    _required("alerts", Integer),
    _required("last_ms", BigInteger),
    _required("declined", Boolean),
    _required("ruled", Boolean),
    Column("merchant", Text),
    _required("reason", Text),
    _required("search", Text),
    Column("assignee", Text),
    Column("is_fraud", Boolean),
    # These two follow the wall clock.
    _required("opened_ms", BigInteger, server_default="0"),
    _required("snoozed_until_ms", BigInteger, server_default="0"),
    Index("ix_cases_by_loss", "is_open", "expected_loss", *_FILTERED),
    Index("ix_cases_by_time", "is_open", "last_ms", *_FILTERED),
    Index("ix_cases_by_age", "is_open", "opened_ms", *_FILTERED),
)
alerts = Table(
    "alerts",
    metadata,
    Column("id", _ID, primary_key=True),
    _required("transaction_id", Text, unique=True),
    _required("case_id", _ID, ForeignKey("cases.id"), index=True),
    _required("event_ms", BigInteger, index=True),
    _required("expected_loss", Double),
    _required("declined", Boolean),
    Column("verdict", Boolean),
    Column("verdict_by", Text),
    _required("body", LargeBinary),
    # Copies from the body, for the team's figures.
    Column("amount", Double),
    Column("model", Text),
    Column("decided_by", Text),
    Column("rules", BigInteger),
    # When the console stored the alert and when it got its verdict, by the wall clock.
    Column("stored_ms", BigInteger),
    Column("verdict_ms", BigInteger, index=True),
)
# Verdicts that can still be undone, and are not labels yet. Those that were given together share a `batch`.
held_verdicts = Table(
    "held_verdicts",
    metadata,
    Column("transaction_id", Text, primary_key=True),
    _required("batch", Text),
    _required("who", Text),
    _required("is_fraud", Boolean),
    _required("event_ms", BigInteger),
    _required("due_ms", BigInteger),
    # What an undo puts back into the payment's alert.
    Column("old_verdict", Boolean),
    Column("old_verdict_by", Text),
    Column("old_verdict_ms", BigInteger),
)
# The case that each user opened last.
viewers = Table(
    "viewers",
    metadata,
    Column("who", Text, primary_key=True),
    _required("case_id", _ID),
    _required("time_ms", BigInteger),
)
# The latest label of each transaction, from any source.
labels = Table(
    "labels",
    metadata,
    Column("transaction_id", Text, primary_key=True),
    _required("is_fraud", Boolean),
    _required("reported_ms", BigInteger),
    _required("source", Text),
)
unsent_labels = Table("unsent_labels", metadata, Column("id", _ID, primary_key=True), _required("body", LargeBinary))
audit = Table(
    "audit",
    metadata,
    Column("id", _ID, primary_key=True),
    _required("time_ms", BigInteger),
    _required("who", Text, index=True),
    _required("action", Text),
    _required("detail", Text),
    Column("case_id", _ID, index=True),
)
# The next Kafka offset to ingest from each partition.
positions = Table(
    "positions",
    metadata,
    Column("topic_id", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    _required("next_offset", BigInteger),
)
# Totals by name and time bucket; see `sync/counters.py`.
counters = Table(
    "tallies",
    metadata,
    Column("name", Text, primary_key=True),
    Column("start_ms", BigInteger, primary_key=True),
    _required("total", BigInteger),
)
# One row: the event time that the stream has reached.
stream_clock = Table(
    "stream_clock", metadata, Column("id", Integer, primary_key=True), _required("time_ms", BigInteger)
)
drift_reports = Table("drift_reports", metadata, Column("id", _ID, primary_key=True), _required("body", LargeBinary))
# The gateway's decisions, kept for retries.
answers = Table(
    "answers",
    metadata,
    Column("transaction_id", Text, primary_key=True),
    _required("digest", LargeBinary),
    _required("body", LargeBinary),
    _required("time_ms", BigInteger, index=True),
)
uploads = Table(
    "uploads",
    metadata,
    Column("id", Text, primary_key=True),
    _required("who", Text),
    _required("time_ms", BigInteger),
    _required("summary", LargeBinary),
)
# The result of each form that was sent in the last day. It is NULL while the form's route runs.
submissions = Table(
    "submissions",
    metadata,
    Column("key", Text, primary_key=True),
    _required("who", Text),
    _required("time_ms", BigInteger, index=True),
    Column("result", LargeBinary),
)
# The value behind each keyed hash in the rules and lists, since the control topic may hold no personal data.
hashed_values = Table("hashed_values", metadata, Column("hash", Text, primary_key=True), _required("value", Text))
# One row: what `card_migration` has taken out of the other tables.
redactions = Table("redactions", metadata, Column("removed", Text, primary_key=True))
