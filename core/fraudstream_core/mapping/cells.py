"""A column of raw cells, the rejection of its bad rows, and the parsers of texts and labels."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.pan.masking import masked
from fraudstream_schemas.columns import Array, matches, to_numpy
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.limits import MAX_TEXT_LENGTH

# What databases, spreadsheets and data frames write for no value. `NA` is also Namibia.
_NO_ID = ("null", "NULL", "None", "nan", "NaN", "n/a", "N/A", "#N/A", r"\N", "<NA>")
_NO_VALUE = (*_NO_ID, "NA", "NaT", "-", "?")
_FRAUD = ("1", "true", "t", "yes", "y", "fraud", "fraudulent")
_GENUINE = ("0", "false", "f", "no", "n", "genuine", "legit", "legitimate", "not fraud", "non-fraud", "normal")
_NO_BREAK_SPACE = r"[\x{a0}\x{2007}\x{202f}]"
_SHOWN_CHARACTERS = 60
LOST_DIGITS = "has lost digits as a number; save the column as text"


class RowErrors:
    """Collects the rejected rows of a batch, each with its first reason. A file's reader has stricter rules."""

    def __init__(self, length: int) -> None:
        self.bad, self.reasons = np.zeros(length, bool), dict[int, str]()

    def reject(self, faulty: Array, why: Callable[[int], str], flag: str | None, always_skip: bool) -> None:
        """Marks rows as bad. For a file, `flag` is the option that would fix them, and `always_skip` reads on."""
        self.reasons |= {at: why(at) for at in np.flatnonzero(faulty & ~self.bad).tolist()}
        self.bad |= faulty

    def with_row(self, at: int, text: str) -> str:
        return text

    def error(self, text: str) -> BadFile:
        return BadFile(text)


@dataclass
class Cells:
    """One column of a block, as it was read. `index` is its position among the columns."""

    header: str
    index: int
    values: pa.Array
    errors: RowErrors
    # The zone of each row, for a column of times.
    zones: "Cells | None" = None
    # The whole cells, for messages, where `values` holds only a part of each.
    original: "Cells | None" = None

    @property
    def is_number(self) -> bool:
        kind = self.values.type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))

    @cached_property
    def texts(self) -> pa.Array:
        return as_text(self.values)

    @cached_property
    def filled(self) -> pa.Array:
        """The trimmed texts, with a null for each way of writing no value, such as `N/A`."""
        return _null_if(self.texts, _NO_VALUE)

    def reject(self, faulty: Array, problem: str, flag: str | None = None, always_skip: bool = False) -> None:
        self.errors.reject(faulty, lambda at: self._describe(at, problem), flag, always_skip)

    def ambiguity(self, ambiguous: Array, question: str, flags: str) -> BadFile:
        """Returns the error that asks the user to settle, with one of the `flags`, how these cells are read."""
        return self.errors.error(f"{self.describe_first(ambiguous, question)}. Settle it with {flags}.")

    def describe_first(self, chosen: Array, problem: str) -> str:
        at = int(np.argmax(chosen))
        return self.errors.with_row(at, self._describe(at, problem))

    def _describe(self, at: int, problem: str) -> str:
        if (value := as_text((self.original or self).values[at : at + 1])[0].as_py()) is None:
            return f"{self.header} is empty"
        value = masked(value)
        return f"{self.header} {value[:_SHOWN_CHARACTERS]!r}{'...' * (len(value) > _SHOWN_CHARACTERS)} {problem}"


def as_text(values: pa.Array) -> pa.Array:
    """Casts a column of any type to trimmed text, which is null where nothing is left."""
    try:
        texts = values.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # Lists, UUIDs and raw bytes.
        written = (value.hex() if isinstance(value, bytes) else value for value in values.to_pylist())
        texts = pa.array([None if value is None else str(value) for value in written], pa.string())
    return _null_if(pc.utf8_trim_whitespace(texts), ("",))


def raw_bytes(texts: pa.Array) -> Array:
    """Returns a text column's data buffer, for a quick scan that usually avoids a regular expression."""
    return np.frombuffer(texts.buffers()[2] or b"", np.uint8)


def present(values: pa.Array) -> Array:
    return to_numpy(values.is_valid())


def read_texts(cells: Cells, is_id: bool) -> pa.Array:
    """Parses ids or keywords. A whole number becomes its digits, even if a data frame wrote it as a float."""
    texts = cells.texts
    if pa.types.is_floating(cells.values.type):
        values = to_numpy(cells.values)
        whole = np.isfinite(values) & (values == np.floor(values))
        exact = whole & (np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1))
        cells.reject(whole & ~exact, LOST_DIGITS)
        digits = pa.array(np.where(exact, values, 0).astype(np.int64)).cast(pa.string())
        texts = pc.if_else(exact, digits, _null_if(texts, ("nan",)))
    elif not pa.types.is_integer(cells.values.type):
        characters = raw_bytes(texts)
        if is_id and ord("+") in characters:
            cells.reject(matches(texts, r"^\d([.,]\d+)?[eE]\+\d+$"), LOST_DIGITS)
        if ord(".") in characters:
            texts = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")
        if characters.max(initial=0) > 127:
            distinct = texts.dictionary_encode()
            spaced = pc.replace_substring_regex(distinct.dictionary, _NO_BREAK_SPACE, " ")
            composed = [unicodedata.normalize("NFC", text) for text in spaced.to_pylist()]
            texts = pa.array(composed, pa.string()).take(distinct.indices)
    too_long = to_numpy(pc.utf8_length(texts).fill_null(0)) > MAX_TEXT_LENGTH
    cells.reject(too_long, f"is longer than {MAX_TEXT_LENGTH} characters")
    return _null_if(texts, _NO_ID) if is_id else texts


def read_labels(cells: Cells) -> pa.Array:
    distinct = cells.filled.dictionary_encode()
    words = pc.replace_substring_regex(pc.utf8_lower(distinct.dictionary), r"^'|([.,]0*)?(e\+?0+)?'?$", "")
    found = pc.index_in(words, pa.array(_FRAUD + _GENUINE)).take(distinct.indices)
    unknown = present(cells.filled) & ~present(found)
    cells.reject(unknown, "is not a label such as 1, 0, true, false, yes or no", "--column is_fraud=NAME")
    return pc.less(found, len(_FRAUD))


def _null_if(texts: pa.Array, blanks: tuple[str, ...]) -> pa.Array:
    blank = pc.is_in(texts, pa.array(blanks))
    return pc.if_else(blank, None, texts) if blank.true_count else texts
