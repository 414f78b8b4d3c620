"""Compiles a rule's condition into a function of a batch's columns."""

import difflib
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from lark import Token, Tree

from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TEXT_FIELDS, Array, times_ms, to_numpy, unpack_attributes
from fraudstream_schemas.time import DAY_MS, HOUR_MS
from fraudstream_scorer.rules.arithmetic import OPERATIONS, Rounded, divide_or_nan, fold_constants
from fraudstream_scorer.rules.syntax import BadRule, parse

NUMBER_FIELDS = ("amount", "score", "hour", "lat", "lon", "partial_history")
_FLAGS = ("is_night", "is_weekend", "partial_history")
# A text value is coded as its index among the values that the rules name, or as one of these.
_OTHER, _MISSING = -1, -2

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


class Columns(dict[str, Array]):
    """A batch's columns as NumPy arrays, each converted on first use and then shared by all rules."""

    def __init__(self, batch: pa.RecordBatch, scores: Array, texts: Callable[[str], pa.Array]) -> None:
        super().__init__(score=scores)
        self.batch, self._texts = batch, texts

    def __missing__(self, name: str) -> Array:
        batch = self.batch
        if name in TEXT_FIELDS:
            column = batch[name]
            codes = pc.index_in(column, self._texts(name))
            unnamed = codes.null_count == len(codes)
            values = np.full(len(codes), _OTHER, np.int32) if unnamed else to_numpy(codes.fill_null(_OTHER))
            if column.null_count:
                values = np.where(to_numpy(column.is_null()), _MISSING, values)
        elif name.startswith(ATTRIBUTE_PREFIX):
            values = unpack_attributes(batch["attributes"], [name.removeprefix(ATTRIBUTE_PREFIX)])[0]
        elif name == "hour":
            values = times_ms(batch) % DAY_MS // HOUR_MS * 1.0
        elif batch.schema.get_field_index(name) < 0:
            values = np.full(len(batch), np.nan)
        else:
            values = to_numpy(batch[name].cast(pa.float32()) if name == "partial_history" else batch[name])
        self[name] = values
        return values


Formula = Callable[[Any], Any]


class Conditions:
    """Compiles the conditions of one set of rules. As in SQL, a test of a missing value never holds, even negated."""

    def __init__(self, features: Collection[str]) -> None:
        self._numbers = [*NUMBER_FIELDS, *features]
        self._codes: dict[str, dict[str, int]] = defaultdict(dict)
        self._texts = cache(lambda field: pa.array(list(self._codes[field]), pa.string()))
        self._tests: list[Formula] = []
        self._condition = ""

    def add(self, condition: str) -> None:
        self._condition = condition
        self._tests.append(self._test(parse(condition), negated=False))
        self._texts.cache_clear()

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
                return self._search(parts[0], parts[1].type, parts[2][1:-1], negated)
            case "name" if parts[0] in _FLAGS:
                flag = self._number(node)
                return lambda columns: flag(columns) == (0 if negated else 1)
            case "name" if not _text_field(node):
                self._number(node)
        raise self._error(node, "expected a test, such as amount > 100")

    def _comparison(self, left: Tree[Any], sign: str, right: Tree[Any]) -> Formula:
        for field, text in ((left, right), (right, left)):
            if _text_field(field):
                if sign not in ("==", "!="):
                    raise self._error(field, f"{_text_field(field)} is text, so test it with ==, !=, in or contains")
                return self._membership(field, [text], negated=sign == "!=")
        return self._numeric_comparison(fold_constants(left), _COMPARISONS[sign], fold_constants(right))

    def _numeric_comparison(self, left: Tree[Any], compare: Callable[[Any, Any], Any], right: Tree[Any]) -> Formula:
        """Compiles a comparison of numbers. Tracking rounding error is slow, so only sums and near ties use it."""
        first, second = self._number(left), self._number(right)
        if {left.data, right.data} == {"name", "number"}:
            # Both are rounded alike.
            return lambda columns: compare(first(columns), second(columns))
        minuend, subtrahend = self._rounded(left), self._rounded(right)

        def exactly(columns: Mapping[str, Array]) -> Any:
            return compare((minuend(columns) - subtrahend(columns)).value, 0)

        parts: list[Any] = [part for side in (left, right) for node in side.iter_subtrees() for part in node.children]
        names = {part.replace("`", "") for part in parts if getattr(part, "type", None) == "NAME"}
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
        if not (field := _text_field(subject)):
            tests = [self._comparison(subject, "!=" if negated else "==", choice) for choice in choices]
            return partial(_all if negated else _any, tests)
        if other := next((choice for choice in choices if choice.data != "text"), None):
            raise self._error(other, f'{field} is text, so put this in quotes, like "FR"')
        known = self._codes[field]
        codes = [known.setdefault(choice.children[0][1:-1], len(known)) for choice in choices]  # type: ignore[index]

        def test(columns: Columns) -> Array:
            found = reduce(operator.or_, [columns[field] == code for code in codes])
            return ~found & (columns[field] != _MISSING) if negated else found

        return test

    def _missing(self, subject: Tree[Any], negated: bool) -> Formula:
        if field := _text_field(subject):
            return lambda columns: (columns[field] == _MISSING) != negated
        number = self._rounded(subject)
        return lambda columns: np.isnan(number(columns).value) != negated

    def _search(self, subject: Tree[Any], kind: str, text: str, negated: bool) -> Formula:
        if not (field := _text_field(subject)):
            raise self._error(subject, f"expected one of {', '.join(TEXT_FIELDS)}")
        search = pc.match_substring if kind == "CONTAINS" else pc.starts_with
        return lambda columns: to_numpy(search(columns.batch[field], text).fill_null(negated)) != negated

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
        if node.data != "name" or _text_field(node):
            raise self._error(node, "expected a number here")
        name = parts[0].replace("`", "")
        if name not in self._numbers and not name.startswith(ATTRIBUTE_PREFIX):
            close = difflib.get_close_matches(name, [*self._numbers, *TEXT_FIELDS], 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise self._error(node, f"there is no field or feature {name}{hint}")
        return operator.itemgetter(name)

    def _error(self, node: Tree[Any], message: str) -> BadRule:
        tokens = node.scan_values(lambda value: isinstance(value, Token))
        return BadRule.at(self._condition, min(token.start_pos or 0 for token in tokens), message)


def _any(tests: list[Formula], columns: Columns) -> Any:
    return reduce(operator.or_, [test(columns) for test in tests])


def _all(tests: list[Formula], columns: Columns) -> Any:
    """Combines the tests with `and`. It stops once no row matches, as happens for most rules in most batches."""
    matched = tests[0](columns)
    for test in tests[1:]:
        if not np.count_nonzero(matched):
            break
        matched = matched & test(columns)
    return matched


def _text_field(node: Tree[Any]) -> str | None:
    return str(node.children[0]) if node.data == "name" and node.children[0] in TEXT_FIELDS else None
