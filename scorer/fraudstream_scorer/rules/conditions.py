"""Compiles a rule's condition into a function of a batch's columns."""

import difflib
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lark import Token, Tree

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import BUILT_IN, OWN_FIELDS
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TEXT_FIELDS, Array, text_attribute, to_numpy
from fraudstream_schemas.control import FeatureRequest
from fraudstream_scorer.rules.arithmetic import OPERATIONS, Rounded, divide_or_nan, fold_constants
from fraudstream_scorer.rules.columns import MISSING, OF_TIME, Columns
from fraudstream_scorer.rules.fields import CHOICES, TextField
from fraudstream_scorer.rules.hashing import HASH, TextHasher, as_numbers
from fraudstream_scorer.rules.syntax import BadRule, parse

NUMBER_FIELDS = ("amount", "score", "hour", "lat", "lon", "partial_history")
_FLAGS = ("is_night", "is_weekend", "partial_history")
_SEARCHES = {"CONTAINS": pc.match_substring, "STARTS_WITH": pc.starts_with, "ENDS_WITH": pc.ends_with}

# Rounding moves no product or quotient by this share of itself, even in float32. A sum can lose far more.
_NEAR_TIE = 1e-4
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}
_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": lambda left, right: (left < right) | (left > right),
}


Formula = Callable[[Any], Any]


class Literal(NamedTuple):
    """A text in quotes as it is compared, its place between the quotes, and the field that it is compared with."""

    text: str
    span: tuple[int, int]
    field: TextField
    is_search: bool


@dataclass
class Uses:
    """What a condition names."""

    features: list[str] = field(default_factory=list)
    # The entities whose values it tests.
    entities: set[str] = field(default_factory=set)
    attributes: list[str] = field(default_factory=list)
    literals: list[Literal] = field(default_factory=list)

    def request(self, known: FeatureSet) -> FeatureRequest:
        of_features = known.with_names(self.features).request()
        tested = {name: known.entities[name].declaration for name in sorted(self.entities - BUILT_IN.keys())}
        return FeatureRequest(of_features.names, of_features.entities | tested, known.time_zone or "UTC")


class Conditions:
    """Compiles the conditions of one set of rules. As in SQL, a test of a missing value never holds, even negated."""

    def __init__(self, hasher: TextHasher) -> None:
        self._hasher = hasher
        self._codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._texts = cache(lambda name: pa.array(list(self._codes[name]), pa.string()))
        self._tests: list[Formula] = []

    def add(self, condition: str, known: FeatureSet, any_feature: bool = False) -> Uses:
        """Compiles a condition on the `known` features, or with `any_feature` on any of the known entities."""
        self._condition, self._known, self._any_feature, self._uses = condition, known, any_feature, Uses()
        self._tests.append(self._test(parse(condition), negated=False))
        self._texts.cache_clear()
        return self._uses

    def matches(self, batch: pa.RecordBatch, scores: Array) -> Array:
        """Returns a boolean matrix with a row for each condition and a column for each transaction."""
        columns, matches = Columns(batch, scores, self._texts), np.empty((len(self._tests), len(batch)), bool)
        with np.errstate(all="ignore"):
            for row, test in enumerate(self._tests):
                matches[row] = test(columns)
        return matches

    def _test(self, node: Tree[Any], negated: bool) -> Formula:
        parts: list[Any] = node.children
        match node.data:
            case "negation":
                return self._test(parts[0], not negated)
            case "any_of" | "all_of":
                tests = [self._test(part, negated) for part in parts]
                return partial(_any if (node.data == "any_of") != negated else _all, tests)
            case "comparison":
                sign = "==" if parts[1] == "=" else str(parts[1])
                return self._comparison(parts[0], _OPPOSITES[sign] if negated else sign, parts[2])
            case "membership":
                return self._membership(parts[0], parts[2:], negated != bool(parts[1]))
            case "missing":
                return self._missing(parts[0], negated != bool(parts[1]))
            case "search":
                return self._search(parts[0], parts[1].type, parts[2], negated)
            case "name" if parts[0] in _FLAGS:
                flag = self._number(node)
                return lambda columns: flag(columns) == (0 if negated else 1)
            case "name" if not self._text_field(node):
                self._number(node)
        raise self._error(node, "expected a test, such as amount > 100")

    def _comparison(self, left: Tree[Any], sign: str, right: Tree[Any]) -> Formula:
        for subject, other in ((left, right), (right, left)):
            if text := self._text_field(subject, attribute=other.data == "text"):
                if sign not in ("==", "!="):
                    raise self._error(subject, f"{_name(subject)} is text, so test it with ==, !=, in or contains")
                if second := self._text_field(other, attribute=True):
                    return partial(_compare_texts, text, second, sign)
                return self._membership(subject, [other], negated=sign == "!=")
        numeric = self._numeric_comparison(fold_constants(left), _COMPARISONS[sign], fold_constants(right))
        one, another = (self._text_field(side, attribute=True) for side in (left, right))
        if not (one and another and sign in ("==", "!=")):
            return numeric

        def of_attributes(columns: Columns) -> Any:
            if not columns.has_texts:
                return numeric(columns)
            is_text = np.isnan(columns[_name(left)] + columns[_name(right)])
            return np.where(is_text, _compare_texts(one, another, sign, columns), numeric(columns))

        return of_attributes

    def _numeric_comparison(self, left: Tree[Any], compare: Callable[[Any, Any], Any], right: Tree[Any]) -> Formula:
        """Compiles a comparison of numbers. Tracking rounding error is slow, so only sums and near ties use it."""
        first, second = self._number(left), self._number(right)
        if {left.data, right.data} == {"name", "number"}:
            # Both are rounded alike.
            return lambda columns: compare(first(columns), second(columns))
        minuend, subtrahend = self._rounded(left), self._rounded(right)

        def exactly(columns: Mapping[str, Array]) -> Any:
            return compare((minuend(columns) - subtrahend(columns)).value, 0)

        names = {self._column(node) for side in (left, right) for node in side.find_data("name")}
        signs = {str(node.children[1]) for side in (left, right) for node in side.find_data("arithmetic")}
        if not names or signs & {"+", "-"}:
            return exactly

        def test(columns: Columns) -> Any:
            one, other = first(columns), second(columns)
            matched, close = compare(one, other), np.abs(one - other) < _NEAR_TIE * np.abs(other)
            if len(rows := close.nonzero()[0]):
                matched[rows] = exactly({name: columns[name][rows] for name in names})
            return matched

        return test

    def _membership(self, subject: Tree[Any], choices: list[Tree[Any]], negated: bool) -> Formula:
        if not (tested := self._text_field(subject, attribute=any(choice.data == "text" for choice in choices))):
            tests = [self._comparison(subject, "!=" if negated else "==", choice) for choice in choices]
            return partial(_all if negated else _any, tests)
        if other := next((choice for choice in choices if choice.data != "text"), None):
            raise self._error(other, f'{_name(subject)} is text, so put this in quotes, like "FR"')
        texts, known = [self._literal(tested, choice.children[0]) for choice in choices], self._codes[tested.name]
        if tested.name == "kind" and "reversal" in texts and not negated:
            raise self._error(subject, "a reversal is always allowed, so no rule applies to one")
        codes = [known.setdefault(text, len(known)) for text in texts if not HASH.fullmatch(text)]
        hashes = as_numbers(pa.array(filter(HASH.fullmatch, texts), pa.string())).tolist()

        def test(columns: Columns) -> Array:
            coded = columns.codes(tested)
            found = coded == codes[0] if codes else np.zeros(len(coded), bool)
            for code in codes[1:]:
                found |= coded == code
            for number in hashes:
                found |= columns.hashes(tested, self._hasher.numbers) == number
            return ~found & (coded != MISSING) if negated else found

        return test

    def _missing(self, subject: Tree[Any], negated: bool) -> Formula:
        if tested := self._text_field(subject):
            return lambda columns: (columns.codes(tested) == MISSING) != negated
        earlier = len(self._uses.features)
        number, features = self._rounded(subject), self._uses.features[earlier:]
        attribute = self._text_field(subject, attribute=True) and _name(subject).removeprefix(ATTRIBUTE_PREFIX)

        def test(columns: Columns) -> Any:
            # A feature that the aggregator has not yet begun to compute is not known to be missing.
            if not all(map(columns.has, features)):
                return np.zeros(len(columns.batch), bool)
            if attribute and columns.has_texts:
                return to_numpy(text_attribute(columns.batch, attribute).is_null()) != negated
            return np.isnan(number(columns).value) != negated

        return test

    def _search(self, subject: Tree[Any], kind: str, quoted: Token, negated: bool) -> Formula:
        if not (tested := self._text_field(subject, attribute=True)):
            if subject.data == "name":
                self._number(subject)
            raise self._error(subject, f"expected an attribute or one of {', '.join(self._text_names())}")
        if len(tested.entity.fields) > 1:
            raise self._error(subject, f"{_name(subject)} is made of {tested.name}, so search in one of those")
        if not HASH.fullmatch(text := self._literal(tested, quoted, is_search=True)):
            return lambda columns: to_numpy(_SEARCHES[kind](columns.texts(tested), text).fill_null(negated)) != negated

        def test(columns: Columns) -> Array:
            found = self._hasher.search(columns.texts(tested), text, kind == "STARTS_WITH", kind == "ENDS_WITH")
            return ~found & (columns.codes(tested) != MISSING) if negated else found

        return test

    def _literal(self, tested: TextField, quoted: Any, is_search: bool = False) -> str:
        """Returns the text in the form of the field's values."""
        text, problem = quoted[1:-1], ""
        if HASH.fullmatch(text):
            problem = "this hash was made for another kind of test" if (text.count("_") > 1) != is_search else ""
        elif tested.name not in TEXT_FIELDS:
            column = pa.array([text], pa.string())
            text = (pc.utf8_lower(column) if is_search else tested.normalised(column))[0].as_py()
            if not text:
                problem = f"expected {tested.expected}"
            elif not is_search and text not in CHOICES.get(tested.name, [text]):
                problem = f"{tested.name} is one of {', '.join(CHOICES[tested.name])}"
        if problem:
            raise BadRule.at(self._condition, quoted.start_pos, problem)
        self._uses.literals.append(Literal(text, (quoted.start_pos + 1, quoted.end_pos - 1), tested, is_search))
        return text

    def _rounded(self, node: Tree[Any]) -> Formula:
        parts: list[Any] = node.children
        if node.data == "arithmetic":
            left, right, compute = self._rounded(parts[0]), self._rounded(parts[2]), OPERATIONS[parts[1]]
            return lambda columns: compute(left(columns), right(columns))
        number = self._number(node)
        return lambda columns: Rounded.of(number(columns))

    def _number(self, node: Tree[Any]) -> Formula:
        parts: list[Any] = node.children
        if node.data == "number":
            # Python's own float takes the precision of the column that it meets, so 0.1 equals a feature's 0.1.
            constant = -float(parts[1]) if parts[0] else float(parts[1])
            return lambda _: constant
        if node.data == "arithmetic":
            left, right = self._number(parts[0]), self._number(parts[2])
            compute = divide_or_nan if parts[1] == "/" else OPERATIONS[parts[1]]
            return lambda columns: compute(left(columns), right(columns))
        if node.data != "name" or self._text_field(node):
            raise self._error(node, "expected a number here")
        if (name := _name(node)).startswith(ATTRIBUTE_PREFIX):
            self._uses.attributes.append(name)
        elif name not in NUMBER_FIELDS and name not in OF_TIME:
            self._require_feature(node, name)
            self._uses.features.append(name)
        return operator.itemgetter(self._column(node))

    def _column(self, node: Tree[Any]) -> str:
        return f"{name} {self._known.time_zone or 'UTC'}" if (name := _name(node)) in OF_TIME else name

    def _require_feature(self, node: Tree[Any], name: str) -> None:
        if name in self._known.names:
            return
        fields = [*NUMBER_FIELDS, *self._text_names()]
        help_text = f"The fields and entities are {', '.join(fields)}. An attribute is written attributes.NAME."
        if self._any_feature:
            try:
                self._known.with_names([name])
                return
            except ValueError as error:
                help_text = str(error) if name.rpartition("_")[2][:1].isdigit() else help_text
        close = difflib.get_close_matches(name, [*fields, *self._known.names], 1, cutoff=0.75)
        hint = f"; did you mean {close[0]}?" if close else "."
        raise self._error(node, f"there is no field or feature {name}{hint} {help_text}")

    def _text_field(self, node: Tree[Any], attribute: bool = False) -> TextField | None:
        """Returns the text that the node names. An attribute may be a number, so it counts only if `attribute`."""
        if node.data != "name" or (name := _name(node)) in NUMBER_FIELDS or name in self._known.names:
            return None
        if name.startswith(ATTRIBUTE_PREFIX):
            if not attribute:
                return None
            self._uses.attributes.append(name)
        elif name in self._known.entities and name not in OWN_FIELDS:
            self._uses.entities.add(name)
        return TextField.named(name, self._known.entities)

    def _text_names(self) -> list[str]:
        return list(dict.fromkeys([*OWN_FIELDS, *self._known.entities]))

    def _error(self, node: Tree[Any], message: str) -> BadRule:
        tokens = node.scan_values(lambda value: isinstance(value, Token))
        return BadRule.at(self._condition, min(token.start_pos or 0 for token in tokens), message)


def _any(tests: list[Formula], columns: Columns) -> Any:
    matched = tests[0](columns)
    for test in tests[1:]:
        matched = matched | test(columns)
    return matched


def _all(tests: list[Formula], columns: Columns) -> Any:
    """Combines the tests with `and`. It stops once no row matches, as happens for most rules in most batches."""
    matched = tests[0](columns)
    for test in tests[1:]:
        if not np.count_nonzero(matched):
            break
        matched = matched & test(columns)
    return matched


def _compare_texts(one: TextField, other: TextField, sign: str, columns: Columns) -> Array:
    """Compares two texts of each payment, without regard to case."""
    compare = pc.equal if sign == "==" else pc.not_equal
    return to_numpy(compare(pc.utf8_lower(columns.texts(one)), pc.utf8_lower(columns.texts(other))).fill_null(False))


def _name(node: Tree[Any]) -> str:
    return str(node.children[0]).replace("`", "")
