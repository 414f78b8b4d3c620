"""Parses amounts so that spending is positive and a credit is negative, whichever way the bank marks a credit."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, present, raw_bytes
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.numerals import CURRENCY, NumberParser, read_number
from fraudstream_core.mapping.source import Block
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.errors import BadFile

DEBIT, CREDIT = 1, -1
AMOUNT_FIELDS = ("amount", "credit", "debit_credit")
_DEBIT_WORDS = "d dr db dbit debit débit debet débito debito s soll af out outgoing - purchase sale charge withdrawal"
_CREDIT_WORDS = (
    "c cr crdt credit crédit kredit crédito credito h haben bij in incoming + refund return reversal deposit"
)
_MARK = r"cr|dr|db|credit|debit"
_MARKED = rf"(?i)^(?:(?P<before>{_MARK})\.? ?)?(?P<number>.*?)(?: ?\(?(?P<after>{_MARK}|[cdhs])\.?\)?)?$"
# The letters end a currency, as in `IDR`, or stand too close to be a mark, as in base64.
_NO_MARK = r"(?i)[a-z](cr|dr|db|[ch]|[ds]\.?)$|^crc|^\w*[cdhs]$"
# Three bytes in base64, as Debezium writes a decimal. Some spell a currency and a digit, such as `AMD1`.
_BASE64 = r"^[A-Za-z]{2}[A-Za-z\d]\d$"
_UNMARKED_FLAGS = "--spending negative (it is a credit) or --spending positive"
SPENDING_FLAGS = "--spending negative (they are purchases) or --spending positive (they are refunds)"
# For each kind of amount that may leave a file's signs ambiguous: the doubt, and the options that settle it.
_SIGN_QUESTIONS = {
    "negative": ("is negative, as most amounts are", SPENDING_FLAGS),
    "plus": ("has a plus that others lack", "--credit-mark + (it is a credit) or --spending positive"),
    "positive": ("lacks the debit mark that others have", _UNMARKED_FLAGS),
}


def read_sides(marks: pa.Array, credit_marks: tuple[str, ...] = ()) -> Array:
    """Returns DEBIT, CREDIT or 0 (unknown) for each mark. Given `credit_marks`, every other mark is a debit."""
    words = pc.utf8_rtrim(pc.utf8_lower(marks), ".")
    if credit_marks:
        debits, credits = np.ones(len(words), bool), [mark.lower().rstrip(".") for mark in credit_marks]
    else:
        debits, credits = to_numpy(pc.is_in(words, pa.array(_DEBIT_WORDS.split()))), _CREDIT_WORDS.split()
    return np.where(to_numpy(pc.is_in(words, pa.array(credits))), CREDIT, np.where(debits, DEBIT, 0))


def _has_plus(cells: Cells) -> Array:
    if cells.is_number or ord("+") not in raw_bytes(cells.texts):
        return np.zeros(len(cells.values), bool)
    return matches(cells.texts, r"^\D*\+|\+\D*$")


class AmountParser:
    """Parses a file's amounts, and infers from all rows how the bank signs them."""

    # The side of an amount that stands beside a column of credits.
    _debit_column = DEBIT

    def __init__(self, config: FieldMapping, parser: NumberParser) -> None:
        self._config, self._parser = config, parser
        self._usual_signs: dict[int, int] = {}
        self._counts: Counter[str] = Counter()
        self._sign_errors: dict[str, BadFile] = {}

    def read(self, cells: Mapping[str, Cells], block: Block) -> Array:
        """Returns the signed amounts. `cells` has the amount, and any other of the `AMOUNT_FIELDS`."""
        amount = cells["amount"]
        values, side = self._values_and_sides(amount, block)
        if "+" in self._config.credit_marks:
            side = np.where(_has_plus(amount), CREDIT, side)
        if marks := cells.get("debit_credit"):
            stated = read_sides(marks.texts, self._config.credit_marks)
            marks.reject(present(marks.texts) & (stated == 0), "marks neither a debit nor a credit", "--credit-mark")
            marks.reject(stated * side < 0, f"contradicts {amount.header}", "--column debit_credit=")
            side = np.where(side == 0, stated, side)
        if credit := cells.get("credit"):
            credits, _ = self._values_and_sides(credit, block)
            is_debit, is_credit = np.abs(values) > 0, np.abs(credits) > 0
            credit.reject(is_debit & is_credit, f"stands beside a debit in {amount.header}", "--column credit=")
            is_credit |= np.isnan(values) & (credits == 0)
            values = np.where(is_credit, credits, values)
            side = np.where(is_credit, CREDIT, np.where(side == 0, self._debit_column, side))
        if (missing := np.isnan(values)).any() and not credit:
            amount.reject(missing & ~present(amount.texts), "is empty", "--column credit=NAME if it is a credit")
        amount.reject(missing, "is not a number")
        self._count_signs(amount, values, side)
        signed = -values if self._config.spending == "negative" else values
        for each in (each for each in (DEBIT, CREDIT) if (side == each).any()):
            signed = np.where(side == each, each * self._unsigned(amount, values, side == each, each), signed)
        return signed + 0.0

    def require_known_signs(self, refunds: int) -> None:
        """Raises after the last row if the signs are ambiguous. `refunds` counts negatives that are known refunds."""
        counts = self._counts
        if counts["negative"] - refunds > max(counts["positive"], 1):
            raise self._sign_errors["negative"]
        if counts["plus"] and counts["plus"] < counts["positive"] and not counts["negative"]:
            raise self._sign_errors["plus"]
        if counts["debit"] and counts["positive"] and not counts["credit"]:
            raise self._sign_errors["positive"]

    def _values_and_sides(self, cells: Cells, block: Block) -> tuple[Array, Array]:
        """Returns the values as they are written, and the side that a mark such as `CR` in the cell gives each."""
        side = np.zeros(len(cells.values), np.int64)
        if pa.types.is_binary(cells.values.type) or pa.types.is_fixed_size_binary(cells.values.type):
            cells.reject(present(cells.values) & ~matches(cells.values, r"^[ -~]*$"), "is raw bytes, and no number")
        if not cells.is_number and raw_bytes(cells.texts).max(initial=0) >= ord("A"):
            self._reject_base64(cells, matches(cells.filled, _BASE64))
            before, number, after = pc.extract_regex(cells.filled, _MARKED).flatten()
            side = read_sides(pc.binary_join_element_wise(before, after, "")) * ~matches(cells.filled, _NO_MARK)
            cells = replace(cells, values=pc.if_else(side != 0, number, cells.texts), original=cells)
        return read_number("amount", cells, block, self._parser, self._config), side

    def _reject_base64(self, cells: Cells, ambiguous: Array) -> None:
        if ambiguous.any() and not matches(cells.filled.filter(~ambiguous), rf"^{CURRENCY} ?[\d.,]+$").any():
            cells.reject(ambiguous, "is not a number; it may be one in base64")

    def _unsigned(self, cells: Cells, values: Array, chosen: Array, side: int) -> Array:
        """Removes the sign that most amounts of this side have. One with the other sign is a reversal."""
        if side not in self._usual_signs:
            self._usual_signs[side] = -1 if np.nansum(np.sign(values[chosen])) < 0 else 1
        return values * self._usual_signs[side]

    def _count_signs(self, cells: Cells, values: Array, side: Array) -> None:
        if self._config.spending:
            return
        positive, negative = (side == 0) & (values > 0), (side == 0) & (values < 0)
        plus = positive & _has_plus(cells)
        self._counts.update(debit=int((side == DEBIT).sum()), credit=int((side == CREDIT).sum()))
        for name, rows in (("negative", negative), ("plus", plus), ("positive", positive)):
            self._counts[name] += int(rows.sum())
            if name not in self._sign_errors and rows.any():
                self._sign_errors[name] = cells.ambiguity(rows, *_SIGN_QUESTIONS[name])


class RecordAmountParser(AmountParser):
    """Parses a topic's amounts. It infers nothing: what the settings leave ambiguous is rejected."""

    # A record with no credit reads the same whether or not another in its batch has one.
    _debit_column = 0

    def _reject_base64(self, cells: Cells, ambiguous: Array) -> None:
        cells.reject(ambiguous, "is not a number; it may be one in base64")

    def _unsigned(self, cells: Cells, values: Array, chosen: Array, side: int) -> Array:
        if side == CREDIT or self._config.spending == "negative":
            return np.abs(values)
        if not self._config.spending:
            cells.reject(chosen & (values < 0), "is a negative debit, and mapping.spending is not set")
        return values

    def _count_signs(self, cells: Cells, values: Array, side: Array) -> None:
        """Counts nothing, since a topic has no last row at which to judge the counts."""
