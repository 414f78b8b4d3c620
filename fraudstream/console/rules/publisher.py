"""Publishes and audits changes to the rules and lists, which are stored only on the control topic."""

from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from dataclasses import dataclass
from threading import Lock

from fraudstream.console.auth import audit
from fraudstream.console.db.database import Database
from fraudstream.console.errors import Conflict, RequestError
from fraudstream.console.redaction import redacted
from fraudstream.console.rules.hashed_values import HashedValues
from fraudstream.console.rules.language import RuleLanguage
from fraudstream.settings import Settings
from fraudstream_core.control.index import key_of
from fraudstream_core.control.records import control_records
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.transport import Fenced
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_schemas.control import Approvals, ControlRecord, Lists, Rules
from fraudstream_scorer.rules.store import RuleSet, rules_transaction

_KEYS = ("rules/", "release/", Lists.KEY, Approvals.KEY)


@dataclass(frozen=True)
class Change:
    """What to publish, with the action and the detail of its audit entry, and a `summary` for whoever asked."""

    records: Sequence[ControlRecord]
    action: str
    detail: str
    summary: str


@dataclass(frozen=True)
class Published:
    version: int
    summary: str


class Publisher:
    def __init__(self, kafka: Kafka[Settings], database: Database) -> None:
        self.kafka, self.tokens = kafka, checked_tokens(kafka)
        self._database, self._lock = database, Lock()
        self.values = HashedValues(self.tokens, database)
        self.language = RuleLanguage(kafka.settings, self.tokens, self.values)
        # The last that was read, and the control topic's end offsets just before.
        self._cached: tuple[RuleSet, dict[int, int]] | None = None

    def read(self) -> RuleSet:
        """Returns the present rules and lists. It reads the whole topic only if they have changed."""
        topic, cached = self.kafka.topics.control, self._cached
        ends = self.kafka.offsets(topic)
        if cached and cached[1] != ends:
            with closing(self.kafka.read_all(topic, cached[1])) as newer:
                is_new_topic = ends[0] < cached[1][0]
                cached = None if is_new_topic or any(key_of(each).startswith(_KEYS) for each in newer) else cached
        self._cached = current = cached[0] if cached else RuleSet.read(self.kafka), ends
        self.language.follow(current[0])
        return current[0]

    def publish(self, by: str, build: Callable[[RuleSet], Change]) -> Published:
        """Publishes the change that `build` makes of the present state. No other change can come between."""
        try:
            with self._lock, rules_transaction(self.kafka) as output:
                change = build(before := self.read())
                output.add(control_records(self.kafka, change.records))
        except Fenced as error:
            raise Conflict("Someone else changed the rules or lists at the same moment. Try again.") from error
        except RequestError as error:
            error.args = (self.values.revealed(str(error)),)
            raise
        by, detail, summary = self.values.revealed_all([by, change.detail, change.summary])
        versions = [record.version for record in change.records if isinstance(record, Rules | Lists)]
        detail = redacted(detail, self.tokens) + "".join(f" (version {each})" for each in versions)
        with self._database.writing() as connection:
            audit.record(connection, by, change.action, detail)
        return Published(max(versions, default=before.version), summary)


def require_one_of(what: str, choice: str, choices: Collection[str]) -> None:
    if choice not in choices:
        raise RequestError(f"The {what} must be one of {', '.join(choices)}")
