"""Amounts with our sign, whichever way the bank marks a credit: spending is positive, and a credit is negative."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.cells import Cells, matches, present
from fraudstream_core.mapping.config import FieldMapping
from fraudstream_core.mapping.currencies import CURRENCY
from fraudstream_core.mapping.numerals import Numerals, read_number
from fraudstream_core.mapping.source import Block
from fraudstream_schemas.columns import Array, to_numpy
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
SPENDING_FLAGS = "--spending negative (they are purchases) or --spending positive (they are refunds)"


def sides(marks: pa.Array, credit_marks: tuple[str, ...] = ()) -> Array:
    """DEBIT or CREDIT for each mark, and 0 for an empty or unknown one. With `credit_marks`, any other is a debit."""
    words = pc.utf8_rtrim(pc.utf8_lower(marks), ".")
    if credit_marks:
        debits, credits = np.ones(len(words), bool), [mark.lower().rstrip(".") for mark in credit_marks]
    else:
        debits, credits = to_numpy(pc.is_in(words, pa.array(_DEBIT_WORDS.split()))), _CREDIT_WORDS.split()
    return np.where(to_numpy(pc.is_in(words, pa.array(credits))), CREDIT, np.where(debits, DEBIT, 0))


def _has_plus(cells: Cells) -> Array:
    if cells.is_number or ord("+") not in np.frombuffer(cells.texts.buffers()[2] or b"", np.uint8):
        return np.zeros(len(cells.values), bool)
    return matches(cells.texts, r"^\D*\+|\+\D*$")


class Amounts:
    """For a file, whose rows together show how the bank signs them. Call `require_known_signs` after the last."""

    # The side of an amount that stands beside a column of credits.
    _debit_column = DEBIT

    def __init__(self, form: FieldMapping, numerals: Numerals) -> None:
        self._form, self._numerals = form, numerals
        self._usual_signs: dict[int, int] = {}
        self._counts: Counter[str] = Counter()
        self._questions: dict[str, BadFile] = {}

    def read(self, cells: Mapping[str, Cells], block: Block) -> Array:
        """`cells` has the amount, and any other of the `AMOUNT_FIELDS`."""
        amount = cells["amount"]
        values, side = self._numbers(amount, block)
        if "+" in self._form.credit_marks:
            side = np.where(_has_plus(amount), CREDIT, side)
        if marks := cells.get("debit_credit"):
            stated = sides(marks.texts, self._form.credit_marks)
            marks.refuse(present(marks.texts) & (stated == 0), "marks neither a debit nor a credit", "--credit-mark")
            marks.refuse(stated * side < 0, f"contradicts {amount.header}", "--column debit_credit=")
            side = np.where(side == 0, stated, side)
        if credit := cells.get("credit"):
            credits, _ = self._numbers(credit, block)
            is_debit, is_credit = np.abs(values) > 0, np.abs(credits) > 0
            credit.refuse(is_debit & is_credit, f"stands beside a debit in {amount.header}", "--column credit=")
            is_credit |= np.isnan(values) & (credits == 0)
            values = np.where(is_credit, credits, values)
            side = np.where(is_credit, CREDIT, np.where(side == 0, self._debit_column, side))
        if (missing := np.isnan(values)).any() and not credit:
            amount.refuse(missing & ~present(amount.texts), "is empty", "--column credit=NAME if it is a credit")
        amount.refuse(missing, "is not a number")
        self._tally(amount, values, side)
        signed = -values if self._form.spending == "negative" else values
        for each in (each for each in (DEBIT, CREDIT) if (side == each).any()):
            signed = np.where(side == each, each * self._unsigned(amount, values, side == each, each), signed)
        return signed + 0.0

    def require_known_signs(self, refunds: int) -> None:
        """`refunds` counts the negative amounts that another column calls refunds."""
        counts = self._counts
        if counts["negative"] - refunds > max(counts["positive"], 1):
            raise self._questions["negative"]
        if counts["plus"] and counts["plus"] < counts["positive"] and not counts["negative"]:
            raise self._questions["plus"]
        if counts["debit"] and counts["positive"] and not counts["credit"]:
            raise self._questions["positive"]

    def _numbers(self, cells: Cells, block: Block) -> tuple[Array, Array]:
        """The values as they are signed, and the side that a mark such as `CR` in the cell gives each."""
        side = np.zeros(len(cells.values), np.int64)
        if pa.types.is_binary(cells.values.type) or pa.types.is_fixed_size_binary(cells.values.type):
            cells.refuse(present(cells.values) & ~matches(cells.values, r"^[ -~]*$"), "is raw bytes, and no number")
        if not cells.is_number and np.frombuffer(cells.texts.buffers()[2] or b"", np.uint8).max(initial=0) >= ord("A"):
            self._refuse_base64(cells, matches(cells.filled, _BASE64))
            before, number, after = pc.extract_regex(cells.filled, _MARKED).flatten()
            side = sides(pc.binary_join_element_wise(before, after, "")) * ~matches(cells.filled, _NO_MARK)
            cells = replace(cells, values=pc.if_else(side != 0, number, cells.texts), shown=cells)
        return read_number("amount", cells, block, self._numerals, self._form), side

    def _refuse_base64(self, cells: Cells, doubtful: Array) -> None:
        if doubtful.any() and not matches(cells.filled.filter(~doubtful), rf"^{CURRENCY} ?[\d.,]+$").any():
            cells.refuse(doubtful, "is not a number; it may be one in base64")

    def _unsigned(self, cells: Cells, values: Array, chosen: Array, side: int) -> Array:
        """Banks write each side with or without a minus. The other sign than most have is a reversal, and stays."""
        if side not in self._usual_signs:
            self._usual_signs[side] = -1 if np.nansum(np.sign(values[chosen])) < 0 else 1
        return values * self._usual_signs[side]

    def _tally(self, cells: Cells, values: Array, side: Array) -> None:
        if self._form.spending:
            return
        positive, negative = (side == 0) & (values > 0), (side == 0) & (values < 0)
        plus = positive & _has_plus(cells)
        self._counts.update(debit=int((side == DEBIT).sum()), credit=int((side == CREDIT).sum()))
        for name, rows, question, flags in (
            ("negative", negative, "is negative, as most amounts are", SPENDING_FLAGS),
            ("plus", plus, "has a plus that others lack", "--credit-mark + (it is a credit) or --spending positive"),
            (
                "positive",
                positive,
                "lacks the debit mark that others have",
                "--spending negative (it is a credit) or --spending positive",
            ),
        ):
            self._counts[name] += int(rows.sum())
            if name not in self._questions and rows.any():
                self._questions[name] = cells.ambiguity(rows, question, flags)


class StatedAmounts(Amounts):
    """For a topic, where no other row can show how the bank signs amounts. The settings say, or it is refused."""

    # A record with no credit reads the same whether or not another in its batch has one.
    _debit_column = 0

    def _refuse_base64(self, cells: Cells, doubtful: Array) -> None:
        cells.refuse(doubtful, "is not a number; it may be one in base64")

    def _unsigned(self, cells: Cells, values: Array, chosen: Array, side: int) -> Array:
        if side == CREDIT or self._form.spending == "negative":
            return np.abs(values)
        if not self._form.spending:
            cells.refuse(chosen & (values < 0), "is a negative debit, and mapping.spending is not set")
        return values

    def _tally(self, cells: Cells, values: Array, side: Array) -> None:
        """A stream has no last row at which to ask."""
