"""The rules and lists in force, and what they make of the model's decisions."""

import logging
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pyarrow as pa

from fraudstream_schemas.columns import TEXT_FIELDS, Array
from fraudstream_schemas.control import Rule
from fraudstream_schemas.events import ACTIONS, Action, Reason
from fraudstream_scorer.rules.conditions import Conditions
from fraudstream_scorer.rules.lists import LIST_NAMES, ValueList
from fraudstream_scorer.rules.syntax import BadRule

log = logging.getLogger(__name__)

RULE_PREFIX, LIST_PREFIX = "rule:", "list:"
_LIST_ACTIONS: dict[str, Action] = {"block": "decline", "allow": "allow"}


@dataclass(frozen=True)
class Ruling:
    """The final actions and the columns that explain them. `causes` are those of each row that a rule decided."""

    actions: Array
    columns: dict[str, pa.Array]
    causes: dict[int, list[Reason]] = field(default_factory=dict)

    def among(self, reasons: dict[int, list[Reason]]) -> dict[int, list[Reason]]:
        """The reasons of each final alert: rules and lists first, then the model's if it alerted too."""
        merged = reasons | self.causes
        for row in reasons.keys() & self.causes.keys():
            merged[row] = self.causes[row] + reasons[row]
        for row in compress(self.causes, self.actions[list(self.causes)] == 0):
            del merged[row]
        return merged


class Rulebook:
    """The first that matches decides: the block list, the allow list, then rules that decline, review and allow."""

    def __init__(self, features: Collection[str]) -> None:
        self._stamp = pa.scalar(None, pa.int32())
        self._features, self._conditions = features, Conditions(features)
        self._live: list[Rule] = []
        self._shadows: list[str] = []
        self._lists: list[ValueList] = []

    def with_rules(self, version: int, rules: Sequence[Rule]) -> "Rulebook":
        book, usable = copy(self), []
        book._stamp, book._conditions = pa.scalar(version, pa.int32()), Conditions(self._features)
        for rule in sorted(rules, key=lambda rule: (rule.shadow, -ACTIONS.index(rule.action))):
            try:
                book._conditions.add(rule.condition)
                usable.append(rule)
            except BadRule as error:
                log.error("The rule %s is ignored. %s", rule.name, error)
        book._live = [rule for rule in usable if not rule.shadow]
        book._shadows = [rule.name for rule in usable if rule.shadow]
        return book

    def with_entries(self, version: int, entries: pa.RecordBatch) -> "Rulebook":
        used = pa.table(entries).group_by(["list", "field"], use_threads=False).aggregate([]).to_pylist()
        book = copy(self)
        book._stamp = pa.scalar(version, pa.int32())
        book._lists = [
            ValueList(entries, name, field)
            for name in LIST_NAMES
            for field in TEXT_FIELDS
            if {"list": name, "field": field} in used
        ]
        return book

    def apply(self, batch: pa.RecordBatch, scores: Array, actions: Array) -> Ruling:
        nothing = pa.nulls(len(batch), pa.string())
        version = pa.repeat(self._stamp, len(batch))
        columns = {"rules": version, "decided_by": nothing, "shadow": nothing}
        if not (self._live or self._shadows or self._lists):
            return Ruling(actions, columns)
        matches = self._conditions.matches(batch, scores)
        live, shadows = matches[: len(self._live)], matches[len(self._live) :]
        if shadows.any():
            rows, patterns, pattern_of = _patterns(shadows)
            names = [" ".join(compress(self._shadows, pattern)) for pattern in patterns]
            columns["shadow"] = _spread(names, rows, pattern_of, len(batch))
        deciding = np.vstack([*(listed.matches(batch) for listed in self._lists), live])
        if not deciding.any():
            return Ruling(actions, columns)

        rows, patterns, pattern_of = _patterns(deciding)
        deciders = self._deciders()
        matched = [list(compress(deciders, pattern)) for pattern in patterns]
        actions = actions.copy()
        actions[rows] = np.array([ACTIONS.index(found[0][0]) for found in matched])[pattern_of]
        columns["decided_by"] = _spread([found[0][1].feature for found in matched], rows, pattern_of, len(batch))
        reasons = [[reason for action, reason in found if action != "allow"] for found in matched]
        causes = dict(zip(rows.tolist(), map(reasons.__getitem__, pattern_of.tolist()), strict=True))
        return Ruling(actions, columns, causes)

    def _deciders(self) -> list[tuple[Action, Reason]]:
        return [
            (
                _LIST_ACTIONS[each.name],
                Reason(LIST_PREFIX + each.name, None, 0, f"{each.field} is on the {each.name} list"),
            )
            for each in self._lists
        ] + [
            (rule.action, Reason(RULE_PREFIX + rule.name, None, 0, f"rule {rule.name}: {rule.condition}"))
            for rule in self._live
        ]


def _patterns(matches: Array) -> tuple[Array, list[list[bool]], Array]:
    """The rows with any match, the few distinct sets of matches among them, and which set each row has."""
    rows = np.flatnonzero(matches.any(axis=0))
    matched = np.ascontiguousarray(matches.take(rows, axis=1).T)
    packed = np.packbits(matched, axis=1)
    _, firsts, pattern_of = np.unique(packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    return rows, matched[firsts].tolist(), pattern_of


def _spread(texts: list[str], rows: Array, chosen: Array, length: int) -> pa.Array:
    """A column that is missing except in the rows. Built from its buffers, since `take` would visit every row."""
    present, valid = pa.array(texts, pa.string()).take(chosen), np.zeros(length, bool)
    valid[rows] = True
    _, ends, data = present.buffers()
    offsets = np.frombuffer(ends, np.int32, len(rows) + 1).repeat(np.diff(rows, prepend=-1, append=length))
    bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.StringArray.from_buffers(length, pa.py_buffer(offsets), data, bitmap, length - len(rows))
