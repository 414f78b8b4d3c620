"""Arithmetic for rules, in which 300.10 + 49.38 equals 349.48."""

from dataclasses import dataclass
from typing import Any

import numpy as np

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
        """Division by zero gives a missing value, or `amount / card_amount_sum_1h > 5` would hold of a quiet card."""
        quotient = self.value / np.where(other.value == 0, np.nan, other.value)
        return _rounded_again(quotient, (self.error + np.abs(quotient) * other.error) / np.abs(other.value))


def _rounded_again(value: Any, error: Any) -> Rounded:
    return Rounded(value, error + np.abs(value) * _FLOAT64_ROUNDING)
