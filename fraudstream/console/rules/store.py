"""Validates, publishes and audits changes to the rules and lists, which are stored only on the control topic."""

import re
from collections.abc import Callable, Collection
from threading import Lock

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.auth import audit
from fraudstream.console.card_values import checked_condition, safe_search_text, stored_values
from fraudstream.console.db.database import Database
from fraudstream.console.errors import Conflict, NotFound, RequestError, TooLarge
from fraudstream.console.redaction import redacted
from fraudstream.settings import Settings
from fraudstream_core.control.records import control_records
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.transport import Fenced
from fraudstream_core.pan.key_check import checked_tokens
from fraudstream_schemas.columns import TEXT_FIELDS, TIME
from fraudstream_schemas.control import ControlRecord, Rule, Rules
from fraudstream_schemas.events import ACTIONS
from fraudstream_schemas.limits import MAX_TEXT_LENGTH
from fraudstream_schemas.time import Duration, wall_clock_ms
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.hashing import TextHasher
from fraudstream_scorer.rules.lists import ENTRIES, LIST_NAMES
from fraudstream_scorer.rules.store import RuleSet, list_records, rules_transaction

MAX_RULES, MAX_ENTRIES = 200, 1_000_000


def get_rule(rule_set: RuleSet, name: str) -> Rule:
    if name not in rule_set.rules:
        raise NotFound(f"There is no rule {name}")
    return rule_set.rules[name]


class RuleStore:
    """Each method that changes the rules or lists returns the new version."""

    def __init__(self, kafka: Kafka[Settings], database: Database) -> None:
        self._kafka, self._database, self._lock = kafka, database, Lock()
        self._tokens = checked_tokens(kafka)

    def read(self) -> RuleSet:
        return RuleSet.read(self._kafka)

    def search(self, entries: pa.Table, typed: str) -> tuple[str, pa.Table]:
        """Returns the search with its card numbers tokenised, and the list entries that contain it."""
        text = safe_search_text(typed, self._tokens, lambda text: len(_containing(entries, text)) > 0)
        return text, _containing(entries, text)

    def put_rule(self, rule: Rule, replace: bool = False, not_card_numbers: bool = False) -> int:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", rule.name):
            raise RequestError("A rule's name has from 1 to 64 letters, digits, dashes and underscores")
        if self._tokens.masked(rule.name) != rule.name:
            raise RequestError("A rule's name is on every decision that it makes, so it cannot hold a card number")
        condition = checked_condition(rule.condition, self._tokens, not_card_numbers)
        rule = msgspec.structs.replace(rule, condition=condition)
        _require_one_of("action", rule.action, ACTIONS)
        Conditions(TextHasher(bytes)).add(rule.condition, self._kafka.settings.feature_set)

        def change(before: RuleSet) -> list[ControlRecord]:
            if rule.name in before.rules and not replace:
                raise Conflict(f"There is a rule {rule.name} already. Replace that one, or choose another name.")
            if len(rules := before.rules | {rule.name: rule}) > MAX_RULES:
                raise TooLarge(f"There are {MAX_RULES} rules, which is the limit")
            return [Rules(before.version + 1, tuple(rules.values()))]

        action = "published a shadow rule" if rule.shadow else "published a rule"
        return self._publish(change, rule.author, action, f"{rule.name}: {rule.action} if {rule.condition}")

    def remove_rule(self, name: str, by: str) -> int:
        def change(before: RuleSet) -> list[ControlRecord]:
            removed = get_rule(before, name)
            return [Rules(before.version + 1, tuple(rule for rule in before.rules.values() if rule != removed))]

        return self._publish(change, by, "removed a rule", name)

    def add_entries(
        self, name: str, field: str, values: Collection[str], ttl: str, note: str, by: str, not_card_numbers: bool
    ) -> int:
        """Puts the values on the list `name`, replacing their entries on any list, and drops expired entries."""
        _require_one_of("list", name, LIST_NAMES)
        listed = _distinct(stored_values(field, _lines(field, values), self._tokens, not_card_numbers, "Line {}"))
        if len(note) > MAX_TEXT_LENGTH:
            raise TooLarge(f"A note has at most {MAX_TEXT_LENGTH} characters")
        expiry = pa.scalar(wall_clock_ms() + _ttl_ms(ttl) if ttl else None, TIME)
        same = {"list": name, "field": field, "expires_at": expiry, "note": self._tokens.masked(note), "author": by}
        new = pa.table({key: pa.repeat(each, len(listed)) for key, each in same.items()} | {"value": listed}, ENTRIES)

        def change(before: RuleSet) -> list[ControlRecord]:
            kept = _without(before.entries, field, listed)
            kept = kept.filter(pc.greater(kept["expires_at"], pa.scalar(wall_clock_ms(), TIME)).fill_null(True))
            if len(new) + len(kept) > MAX_ENTRIES:
                raise TooLarge(f"The lists would hold {len(new) + len(kept):,} entries; the limit is {MAX_ENTRIES:,}")
            return list_records(before.version + 1, pa.concat_tables([new, kept]))

        detail = f"{_describe(field, listed)}, {f'for {ttl}' if ttl else 'for good'}"
        return self._publish(change, by, f"added to the {name} list", detail)

    def remove_entries(self, field: str, values: Collection[str], by: str) -> int:
        listed = _distinct(self._tokens.tokenise_column(field, _lines(field, values)))

        def change(before: RuleSet) -> list[ControlRecord]:
            if len(kept := _without(before.entries, field, listed)) == len(before.entries):
                raise NotFound(f"No list holds {_describe(field, listed)}")
            return list_records(before.version + 1, kept)

        return self._publish(change, by, "removed from the lists", _describe(field, listed))

    def _publish(self, change: Callable[[RuleSet], list[ControlRecord]], by: str, action: str, detail: str) -> int:
        try:
            with self._lock, rules_transaction(self._kafka) as output:
                output.add(control_records(self._kafka, change(before := self.read())))
        except Fenced as error:
            raise Conflict(f"Someone else changed the rules or lists at the same moment. Try again. {error}") from error
        with self._database.writing() as connection:
            audit.record(connection, by, action, f"{redacted(detail, self._tokens)} (version {before.version + 1})")
        return before.version + 1


def _lines(field: str, values: Collection[str]) -> pa.Array:
    """Checks the field and each value's length. Blank values stay, so that an error gives the right line number."""
    _require_one_of("field", field, TEXT_FIELDS)
    lines = pa.array(values, pa.string())
    if (too_long := pc.greater(pc.utf8_length(lines), MAX_TEXT_LENGTH)).true_count:
        raise TooLarge(f"Line {pc.index(too_long, True).as_py() + 1} is longer than {MAX_TEXT_LENGTH} characters")
    return lines


def _distinct(values: pa.Array) -> pa.Array:
    distinct = values.filter(pc.not_equal(values, "")).unique()
    if not 0 < len(distinct) <= MAX_ENTRIES:
        raise RequestError(f"Give from 1 to {MAX_ENTRIES:,} values")
    return distinct


def _ttl_ms(ttl: str) -> int:
    try:
        return Duration(ttl).ms
    except ValueError as error:
        raise RequestError(str(error)) from error


def _containing(entries: pa.Table, text: str) -> pa.Table:
    return entries.filter(pc.match_substring(entries["value"], text, ignore_case=True))


def _without(entries: pa.Table, field: str, values: pa.Array) -> pa.Table:
    return entries.filter(pc.invert(pc.and_(pc.equal(entries["field"], field), pc.is_in(entries["value"], values))))


def _describe(field: str, values: pa.Array) -> str:
    rest = f" and {len(values) - 20:,} more" if len(values) > 20 else ""
    return f"{field} {', '.join(values[:20].to_pylist())}{rest}"


def _require_one_of(what: str, choice: str, choices: Collection[str]) -> None:
    if choice not in choices:
        raise RequestError(f"The {what} must be one of {', '.join(choices)}")
