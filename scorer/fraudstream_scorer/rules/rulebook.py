"""Applies the rules and lists to the model's decisions."""

import logging
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import astuple

from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_aggregator.features.entities import BUILT_IN, OWN_FIELDS
from fraudstream_schemas.columns import Array
from fraudstream_schemas.control import Rule
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.events import ACTIONS, Action, Reason
from fraudstream_schemas.time import DAY_MS
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.hashing import HASH, TextHasher, is_hashed
from fraudstream_scorer.rules.lists import LIST_NAMES, ValueList
from fraudstream_scorer.rules.syntax import BadRule

log = logging.getLogger(__name__)

RULE_PREFIX, LIST_PREFIX = "rule:", "list:"
_LIST_ACTIONS: dict[str, Action] = {"block": "decline", "allow": "allow"}


@dataclass(frozen=True)
class RuleOutcome:
    """Each row's final action, the columns that record the rules' effect, and the reasons of rows that matched."""

    actions: Array
    columns: dict[str, pa.Array]
    rule_reasons: dict[int, list[Reason]] = field(default_factory=dict)

    def merge_reasons(self, reasons: dict[int, list[Reason]]) -> dict[int, list[Reason]]:
        """Returns the reasons of each final alert: rules and lists first, then the model's if it alerted too."""
        merged = reasons | self.rule_reasons
        for row in reasons.keys() & self.rule_reasons.keys():
            merged[row] = self.rule_reasons[row] + reasons[row]
        for row in compress(self.rule_reasons, self.actions[list(self.rule_reasons)] == 0):
            del merged[row]
        return merged


class Rulebook:
    """The rules and lists in force. The first match decides: block list, allow list, decline, review, allow."""

    def __init__(self, features: FeaturePolicy, hasher: TextHasher) -> None:
        self._version = pa.scalar(None, pa.int32())
        self._features, self._hasher, self._conditions = features, hasher, Conditions(hasher)
        self._live: list[Rule] = []
        self._shadows: list[str] = []
        self._lists: list[ValueList] = []

    def with_rules(self, version: int, rules: Sequence[Rule]) -> "Rulebook":
        book, usable = copy(self), []
        book._version, book._conditions = pa.scalar(version, pa.int32()), Conditions(self._hasher)
        configured = FeatureSet(tuple(self._features.names), BUILT_IN)
        for rule in sorted(rules, key=lambda rule: (rule.shadow, -ACTIONS.index(rule.action))):
            try:
                requested = FeatureSet.of(*astuple(rule.features)) if rule.features else configured
                require_within_horizon(requested, self._features)
                if HASH.search(rule.condition):
                    self._hasher.load_key()
                book._conditions.add(rule.condition, requested | configured)
                usable.append(rule)
            except (BadRule, BadSetting, ValueError) as error:
                log.error("The rule %s is ignored. %s", rule.name, error)
        book._live = [rule for rule in usable if not rule.shadow]
        book._shadows = [rule.name for rule in usable if rule.shadow]
        return book

    def with_entries(self, version: int, entries: pa.RecordBatch) -> "Rulebook":
        book, hashed = copy(self), is_hashed(entries["value"])
        book._version = pa.scalar(version, pa.int32())
        lists = _value_lists(entries.filter(pc.invert(hashed)), None)
        if hashed.true_count:
            try:
                self._hasher.load_key()
                lists += _value_lists(entries.filter(hashed), self._hasher)
            except BadSetting as error:
                log.error("%d list entries are ignored, since they are hashed. %s", hashed.true_count, error)
        order = {name: index for index, name in enumerate(OWN_FIELDS)}
        book._lists = sorted(lists, key=lambda each: (each.name != "block", order.get(each.field.name, len(order))))
        return book

    def apply(self, batch: pa.RecordBatch, scores: Array, actions: Array, exempt: Array | None = None) -> RuleOutcome:
        nothing = pa.nulls(len(batch), pa.string())
        columns = {"rules": pa.repeat(self._version, len(batch)), "decided_by": nothing, "shadow": nothing}
        if not (self._live or self._shadows or self._lists):
            return RuleOutcome(actions, columns)
        matches = self._conditions.matches(batch, scores)
        shadows = matches[len(self._live) :]
        deciding = np.vstack([*(value_list.matches(batch) for value_list in self._lists), matches[: len(self._live)]])
        if exempt is not None:
            shadows[:, exempt] = deciding[:, exempt] = False
        if shadows.any():
            rows, patterns, pattern_of = _distinct_patterns(shadows)
            names = [" ".join(compress(self._shadows, pattern)) for pattern in patterns]
            columns["shadow"] = _sparse_column(names, rows, pattern_of, len(batch))
        if not deciding.any():
            return RuleOutcome(actions, columns)

        rows, patterns, pattern_of = _distinct_patterns(deciding)
        deciders = list(self._actions_and_reasons())
        matched = [list(compress(deciders, pattern)) for pattern in patterns]
        actions = actions.copy()
        actions[rows] = np.array([ACTIONS.index(found[0][0]) for found in matched])[pattern_of]
        columns["decided_by"] = _sparse_column([found[0][1].feature for found in matched], rows, pattern_of, len(batch))
        reasons = [[reason for action, reason in found if action != "allow"] for found in matched]
        rule_reasons = dict(zip(rows.tolist(), map(reasons.__getitem__, pattern_of.tolist()), strict=True))
        return RuleOutcome(actions, columns, rule_reasons)

    def _actions_and_reasons(self) -> Iterator[tuple[Action, Reason]]:
        for each in self._lists:
            text = f"{each.field.label} is on the {each.name} list"
            yield _LIST_ACTIONS[each.name], Reason(LIST_PREFIX + each.name, None, 0, text)
        for rule in self._live:
            yield rule.action, Reason(RULE_PREFIX + rule.name, None, 0, f"rule {rule.name}: {rule.condition}")


def require_within_horizon(requested: FeatureSet, policy: FeaturePolicy) -> None:
    """Raises `BadRule` for a card window that reaches further back than a card's history does."""
    for feature in requested.card_features:
        if feature.reach_ms > policy.horizon_ms:
            days = policy.horizon_ms / DAY_MS
            raise BadRule(
                f"{feature.name} needs more than the {days:g} days that a card keeps. Add it to features.extra."
            )


def _value_lists(entries: pa.RecordBatch, hasher: TextHasher | None) -> list[ValueList]:
    groups = pa.table(entries).group_by(["list", "field"], use_threads=False).aggregate([]).to_pylist()
    return [ValueList(entries, each["list"], each["field"], hasher) for each in groups if each["list"] in LIST_NAMES]


def _distinct_patterns(matches: Array) -> tuple[Array, list[list[bool]], Array]:
    """Returns the rows with any match, the distinct sets of matches among them, and the set of each row."""
    rows = np.flatnonzero(matches.any(axis=0))
    matched = np.ascontiguousarray(matches.take(rows, axis=1).T)
    packed = np.packbits(matched, axis=1)
    _, firsts, pattern_of = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return rows, matched[firsts].tolist(), pattern_of


def _sparse_column(texts: list[str], rows: Array, chosen: Array, length: int) -> pa.Array:
    """Returns a text column that is null except at `rows`. It is built from buffers, as `take` visits every row."""
    present, valid = pa.array(texts, pa.string()).take(chosen), np.zeros(length, bool)
    valid[rows] = True
    _, ends, data = present.buffers()
    offsets = np.frombuffer(ends, np.int32, len(rows) + 1).repeat(np.diff(rows, prepend=-1, append=length))
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.StringArray.from_buffers(length, pa.py_buffer(offsets), data, bitmap, length - len(rows))
