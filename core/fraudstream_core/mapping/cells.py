"""One column of a block, the way to refuse its cells, and the simple kinds of cell: texts and labels."""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.mapping.source import Block, SetAside, Source
from fraudstream_core.pan.masking import masked
from fraudstream_schemas.columns import Array, to_numpy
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


class Faults:
    """A block's bad rows. The first one ends the reading, unless the user asked to skip them."""

    def __init__(self, source: Source, block: Block, set_aside: SetAside, skipping: bool) -> None:
        self._file, self._rows, self._set_aside, self._skipping = source.name, block.rows, set_aside, skipping
        self.bad = np.zeros(len(block.rows), bool)
        if block.torn:
            self._note(len(block.torn), (f"row {row:,}: {why}" for row, why in block.torn), None, False)

    def refuse(self, faulty: Array, why: Callable[[int], str], flag: str | None, always_skip: bool) -> None:
        if len(places := np.flatnonzero(faulty & ~self.bad)):
            self._note(len(places), (self.about(at, why(at)) for at in map(int, places)), flag, always_skip)
            self.bad |= faulty

    def about(self, at: int, text: str) -> str:
        return f"row {self._rows[at]:,}: {text}"

    def error(self, text: str) -> BadFile:
        return BadFile(f"{self._file}, {text}")

    def _note(self, count: int, reasons: Iterable[str], flag: str | None, always_skip: bool) -> None:
        if not (self._skipping or always_skip):
            settle = f"Settle it with {flag}, or" if flag else "Mend it, or"
            raise self.error(f"{next(iter(reasons))}. {settle} set such rows aside with --skip-bad-rows.")
        self._set_aside.add(count, reasons)


@dataclass
class Cells:
    header: str
    place: int
    values: pa.Array
    faults: Faults
    # The zone of each row, for a column of times.
    zones: "Cells | None" = None
    # The cells as the file has them, where `values` holds a part of each.
    shown: "Cells | None" = None

    @property
    def is_number(self) -> bool:
        kind = self.values.type
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))

    @cached_property
    def texts(self) -> pa.Array:
        return as_text(self.values)

    @cached_property
    def filled(self) -> pa.Array:
        """The texts, with a null for each way of writing no value."""
        return _without(self.texts, _NO_VALUE)

    def refuse(self, faulty: Array, problem: str, flag: str | None = None, always_skip: bool = False) -> None:
        self.faults.refuse(faulty, lambda at: self._say(at, problem), flag, always_skip)

    def ambiguity(self, doubtful: Array, question: str, flags: str) -> BadFile:
        return self.faults.error(f"{self.first(doubtful, question)}. Settle it with {flags}.")

    def first(self, chosen: Array, problem: str) -> str:
        at = int(np.argmax(chosen))
        return self.faults.about(at, self._say(at, problem))

    def _say(self, at: int, problem: str) -> str:
        if (value := as_text((self.shown or self).values[at : at + 1])[0].as_py()) is None:
            return f"{self.header} is empty"
        value = masked(value)
        return f"{self.header} {value[:_SHOWN_CHARACTERS]!r}{'...' * (len(value) > _SHOWN_CHARACTERS)} {problem}"


def as_text(values: pa.Array) -> pa.Array:
    """Trimmed, and null where nothing is left."""
    try:
        texts = values.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        # Lists, UUIDs and raw bytes.
        spelled = (value.hex() if isinstance(value, bytes) else value for value in values.to_pylist())
        texts = pa.array([None if value is None else str(value) for value in spelled], pa.string())
    return _without(pc.utf8_trim_whitespace(texts), ("",))


def matches(texts: pa.Array, pattern: str) -> Array:
    return to_numpy(pc.match_substring_regex(texts, pattern).fill_null(False))


def present(values: pa.Array) -> Array:
    return to_numpy(values.is_valid())


def read_texts(cells: Cells, is_id: bool) -> pa.Array:
    """A whole number is its digits, whatever type or spelling a data frame gave it."""
    texts = cells.texts
    if pa.types.is_floating(cells.values.type):
        values = to_numpy(cells.values)
        whole = np.isfinite(values) & (values == np.floor(values))
        exact = whole & (np.abs(values) <= 2.0 ** (np.finfo(values.dtype).nmant + 1))
        cells.refuse(whole & ~exact, LOST_DIGITS)
        digits = pa.array(np.where(exact, values, 0).astype(np.int64)).cast(pa.string())
        texts = pc.if_else(exact, digits, _without(texts, ("nan",)))
    elif not pa.types.is_integer(cells.values.type):
        characters = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
        # A look at the bytes spares most columns the patterns.
        if is_id and ord("+") in characters:
            cells.refuse(matches(texts, r"^\d([.,]\d+)?[eE]\+\d+$"), LOST_DIGITS)
        if ord(".") in characters:
            texts = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")
        if characters.max(initial=0) > 127:
            distinct = texts.dictionary_encode()
            spaced = pc.replace_substring_regex(distinct.dictionary, _NO_BREAK_SPACE, " ")
            composed = [unicodedata.normalize("NFC", text) for text in spaced.to_pylist()]
            texts = pa.array(composed, pa.string()).take(distinct.indices)
    too_long = to_numpy(pc.utf8_length(texts).fill_null(0)) > MAX_TEXT_LENGTH
    cells.refuse(too_long, f"is longer than {MAX_TEXT_LENGTH} characters")
    return _without(texts, _NO_ID) if is_id else texts


def read_labels(cells: Cells) -> pa.Array:
    distinct = cells.filled.dictionary_encode()
    words = pc.replace_substring_regex(pc.utf8_lower(distinct.dictionary), r"^'|([.,]0*)?(e\+?0+)?'?$", "")
    found = pc.index_in(words, pa.array(_FRAUD + _GENUINE)).take(distinct.indices)
    unknown = present(cells.filled) & ~present(found)
    cells.refuse(unknown, "is not a label such as 1, 0, true, false, yes or no", "--column is_fraud=NAME")
    return pc.less(found, len(_FRAUD))


def _without(texts: pa.Array, blanks: tuple[str, ...]) -> pa.Array:
    blank = pc.is_in(texts, pa.array(blanks))
    return pc.if_else(blank, None, texts) if blank.true_count else texts
