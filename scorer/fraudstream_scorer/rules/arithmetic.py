"""Arithmetic for rules, in which 300.10 + 49.38 equals 349.48."""

import operator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from lark import Tree

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
_FLOAT64_ROUNDING = np.finfo(np.float64).eps / 2


@dataclass(frozen=True, slots=True)
class Rounded:
    """Floats, with a bound on how far rounding has taken each from its true value.

    A sum or difference that lies within its bound of zero is zero. So numbers that are truly equal compare as equal,
    also a mean of 33.33... times three, and numbers that differ within their first 14 digits do not.
    """

    value: Any
    error: Any

    @classmethod
    def of(cls, number: Any) -> "Rounded":
        """Wraps a constant or column, with the error of one rounding to its own type. Whole numbers have none."""
        given = np.asarray(number)
        value, rounding = given.astype(np.float64, copy=False), float(np.finfo(given.dtype).eps) / 2
        return cls(value, np.abs(value) * rounding * (value != np.rint(value)))

    def __add__(self, other: "Rounded") -> "Rounded":
        total = _with_rounding_error(self.value + other.value, self.error + other.error)
        return Rounded(total.value * (np.abs(total.value) >= total.error), total.error)

    def __sub__(self, other: "Rounded") -> "Rounded":
        return self + Rounded(-other.value, other.error)

    def __mul__(self, other: "Rounded") -> "Rounded":
        error = np.abs(self.value) * other.error + np.abs(other.value) * self.error
        return _with_rounding_error(self.value * other.value, error)

    def __truediv__(self, other: "Rounded") -> "Rounded":
        quotient = divide_or_nan(self.value, other.value)
        return _with_rounding_error(quotient, (self.error + np.abs(quotient) * other.error) / np.abs(other.value))


def divide_or_nan(dividend: Any, divisor: Any) -> Any:
    """Divides, giving NaN for a zero divisor. Otherwise `amount / card_amount_sum_1h > 5` would match idle cards."""
    quotient = np.divide(dividend, divisor)
    return np.where(np.isinf(quotient), np.nan, quotient)


def fold_constants(node: Tree[Any]) -> Tree[Any]:
    """Returns the formula with its arithmetic on constants worked out exactly, as fractions."""
    if node.data != "arithmetic":
        return node
    left, sign, right = fold_constants(node.children[0]), node.children[1], fold_constants(node.children[2])
    if left.data == right.data == "number":
        with suppress(ZeroDivisionError, OverflowError):
            value = OPERATIONS[str(sign)](_fraction(left), _fraction(right))
            float(value)  # Raises if it is too large to use.
            return Tree("number", [None, value])
    return Tree("arithmetic", [left, sign, right])


def _fraction(number: Tree[Any]) -> Fraction:
    parts: list[Any] = number.children
    return -Fraction(parts[1]) if parts[0] else Fraction(parts[1])


def _with_rounding_error(value: Any, error: Any) -> Rounded:
    return Rounded(value, error + np.abs(value) * _FLOAT64_ROUNDING)
