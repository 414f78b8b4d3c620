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
        """A constant or a column, each rounded once to its own type. Whole numbers, such as counts, are exact."""
        given = np.asarray(number)
        value, rounding = given.astype(np.float64, copy=False), float(np.finfo(given.dtype).eps) / 2
        return cls(value, np.abs(value) * rounding * (value != np.rint(value)))

    def __add__(self, other: "Rounded") -> "Rounded":
        total = _rounded_again(self.value + other.value, self.error + other.error)
        return Rounded(total.value * (np.abs(total.value) >= total.error), total.error)

    def __sub__(self, other: "Rounded") -> "Rounded":
        return self + Rounded(-other.value, other.error)

    def __mul__(self, other: "Rounded") -> "Rounded":
        error = np.abs(self.value) * other.error + np.abs(other.value) * self.error
        return _rounded_again(self.value * other.value, error)

    def __truediv__(self, other: "Rounded") -> "Rounded":
        quotient = divided(self.value, other.value)
        return _rounded_again(quotient, (self.error + np.abs(quotient) * other.error) / np.abs(other.value))


def divided(dividend: Any, divisor: Any) -> Any:
    """Division by zero gives a missing value, or `amount / card_amount_sum_1h > 5` would hold of every quiet card."""
    quotient = np.divide(dividend, divisor)
    return np.where(np.isinf(quotient), np.nan, quotient)


def folded(node: Tree[Any]) -> Tree[Any]:
    """The formula, with its arithmetic on constants done exactly."""
    if node.data != "arithmetic":
        return node
    left, sign, right = folded(node.children[0]), node.children[1], folded(node.children[2])
    if left.data == right.data == "number":
        with suppress(ZeroDivisionError, OverflowError):
            value = OPERATIONS[str(sign)](_fraction(left), _fraction(right))
            float(value)  # Raises if it is too large to use.
            return Tree("number", [None, value])
    return Tree("arithmetic", [left, sign, right])


def _fraction(number: Tree[Any]) -> Fraction:
    parts: list[Any] = number.children
    return -Fraction(parts[1]) if parts[0] else Fraction(parts[1])


def _rounded_again(value: Any, error: Any) -> Rounded:
    return Rounded(value, error + np.abs(value) * _FLOAT64_ROUNDING)
