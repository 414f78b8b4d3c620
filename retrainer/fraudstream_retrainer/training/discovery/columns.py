"""Finds the columns that group payments, as a key or a category does."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from fraudstream_aggregator.features.entities import BUILT_IN, Entity
from fraudstream_core.mapping.layouts import LABEL_LEAKAGE
from fraudstream_retrainer.training.dataset import Examples
from fraudstream_retrainer.training.feature_selection import attribute_names
from fraudstream_schemas.columns import KEYWORD_FIELDS, Array, is_declined, matches, to_numpy

MISSING = -1
_FIELDS = ("card_id", "merchant_id", "device_id", "bin", *KEYWORD_FIELDS, "kind")
# With more values than this, a column is a key. Trees can tell fewer whole numbers apart by themselves.
_MAX_CATEGORIES = 30
# In an id, less than this share of the rows repeats an earlier value.
_MIN_REPEATS = 0.01
_TIMESTAMP = r"^\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}($|[ t])|^\d{1,2}:\d\d|^\d{1,2}[ -][a-z]{3,9}[ -]\d{2,4}\b"
_SENTENCE = r"(\S+\s+){3}\S"
_PROTECTED = re.compile(r"(^|[^a-z])(gender|sex|race|ethnicity|religion|disability)($|[^a-z])")
_MIN_LEAKED_ROWS, _LEAK_PURITY = 10, 0.98


@dataclass(frozen=True, eq=False)
class Grouping:
    """An entity, with a code from 0 up for each row's value, or `MISSING`."""

    entity: Entity
    codes: Array
    # Whether the model takes the column as a number already.
    is_number: bool = False

    @classmethod
    def of(cls, entity: Entity, values: pa.Array, is_number: bool = False) -> "Grouping":
        return cls(entity, to_numpy(values.dictionary_encode().indices.fill_null(MISSING)), is_number)

    def __and__(self, other: "Grouping") -> "Grouping":
        codes = self.codes.astype(np.int64) * other.distinct + other.codes
        values = pa.array(codes, mask=(self.codes == MISSING) | (other.codes == MISSING))
        return Grouping.of(Entity(self.entity.fields + other.entity.fields), values)

    @cached_property
    def distinct(self) -> int:
        return int(self.codes.max(initial=MISSING)) + 1

    @property
    def is_key(self) -> bool:
        return self.distinct > _MAX_CATEGORIES or self.entity in BUILT_IN.values()

    def same_as(self, other: "Grouping") -> bool:
        """Returns whether the two put the same rows together. Codes follow the order of first appearance."""
        return self.distinct == other.distinct and np.array_equal(self.codes, other.codes)


def text_columns(rows: pa.RecordBatch) -> list[str]:
    """Returns the text fields and the text attributes that any row has, the latter with the commonest first."""
    return list(dict.fromkeys([*present_fields(rows, *_FIELDS), *attribute_names(rows["texts"])]))


def present_fields(rows: pa.RecordBatch, *fields: str) -> list[str]:
    return [field for field in fields if rows[field].null_count < len(rows)]


def integer_codes(numbers: dict[str, Array], is_fraud: Array) -> Iterator[Grouping]:
    """Yields the numeric attributes that could be keys: those with many whole numbers, some of which come again."""
    for name, values in numbers.items():
        missing = np.isnan(values)
        if not _PROTECTED.search(name.lower()) and (missing | (values == np.rint(values))).all():
            grouping = Grouping.of(Entity((name,)), pa.array(values, mask=missing), is_number=True)
            if grouping.is_key and not _is_id(grouping.codes, is_fraud):
                yield grouping


def why_unusable(grouping: Grouping, texts: pa.Array, examples: Examples) -> str | None:
    """Returns why a text column is neither a key nor a category, or None."""
    if grouping.codes.min() == grouping.codes.max():
        return "the same in every row"
    if grouping.entity in BUILT_IN.values():
        return None
    if _PROTECTED.search(grouping.entity.fields[0].lower()):
        return "its name suggests a protected characteristic"
    if _leaks(grouping, examples.is_fraud):
        return LABEL_LEAKAGE
    if not grouping.is_key and _leaks(grouping, is_declined(examples.rows)):
        return "it tells the issuer's decision, which comes after the score"
    present = texts.drop_null()
    if matches(present.unique(), _TIMESTAMP).mean() > 0.9:
        return "a date or a time"
    if grouping.distinct > len(present) / 2 and matches(present, _SENTENCE).mean() > 0.5:
        return "free text"
    return "an id: its values hardly ever come again" if _is_id(grouping.codes, examples.is_fraud) else None


def _is_id(codes: Array, is_fraud: Array) -> bool:
    # Frauds are judged apart, since sampling the genuine rows hides most of their repeats.
    samples = codes[codes != MISSING], codes[(codes != MISSING) & is_fraud]
    return all(len(each) - len(np.unique(each)) <= _MIN_REPEATS * len(each) for each in samples)


def _leaks(grouping: Grouping, outcome: Array) -> bool:
    """Returns whether half the rows with this outcome have a mark that others lack: a category, any value, or none."""
    for marks in (grouping.codes != MISSING, *(() if grouping.is_key else (grouping.codes + 1,))):
        hits, rows = np.bincount(marks, outcome), np.bincount(marks)
        if hits[hits >= _LEAK_PURITY * rows].sum() >= max(_MIN_LEAKED_ROWS, outcome.sum() / 2):
            return True
    return False
