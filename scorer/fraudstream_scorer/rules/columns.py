"""A batch's columns in the forms that conditions test."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.transaction import CALENDAR, MINUTES_A_DAY, minutes_of_week
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, Array, text_attribute, to_numpy, unpack_attributes
from fraudstream_scorer.rules.fields import TextField

# A text value is coded as its index among the values that the rules name, or as one of these.
OTHER, MISSING = -1, -2
# By the minute of the week. A rule reads these in its own time zone, from the column `NAME ZONE`.
OF_TIME = {name: values.astype(np.float32) for name, values in CALENDAR.items()}
OF_TIME["hour"] = np.arange(7 * MINUTES_A_DAY) % MINUTES_A_DAY // 60 * 1.0
_NUMERAL = r"^-?[0-9]{1,18}(\.[0-9]+)?$"


class Columns(dict[str, Array]):
    """The numeric columns as NumPy arrays. These and the texts are converted on first use, and shared by all rules."""

    def __init__(self, batch: pa.RecordBatch, scores: Array, named: Callable[[str], pa.Array]) -> None:
        super().__init__(score=scores)
        self.batch, self._named = batch, named
        self._texts: dict[str, pa.Array] = {}
        self._codes: dict[str, Array] = {}
        self._hashes: dict[str, Array] = {}

    def __missing__(self, name: str) -> Array:
        batch = self.batch
        if name.startswith(ATTRIBUTE_PREFIX):
            values = self._attribute(name.removeprefix(ATTRIBUTE_PREFIX))
        elif " " in name:
            name_in_zone, zone = name.split()
            values = OF_TIME[name_in_zone][minutes_of_week(batch, zone)]
        elif not self.has(name):
            values = np.full(len(batch), np.nan)
        else:
            values = to_numpy(batch[name].cast(pa.float32()) if name == "partial_history" else batch[name])
        self[name] = values
        return values

    def has(self, name: str) -> bool:
        return self.batch.schema.get_field_index(name) >= 0

    @property
    def has_texts(self) -> bool:
        return self.batch["texts"].null_count < len(self.batch)

    def texts(self, field: TextField) -> pa.Array:
        if field.name not in self._texts:
            self._texts[field.name] = field.values(self.batch)
        return self._texts[field.name]

    def codes(self, field: TextField) -> Array:
        if (values := self._codes.get(field.name)) is None:
            column = self.texts(field)
            codes = pc.index_in(column, self._named(field.name))
            unnamed = codes.null_count == len(codes)
            values = np.full(len(codes), OTHER, np.int32) if unnamed else to_numpy(codes.fill_null(OTHER))
            if column.null_count:
                values = np.where(to_numpy(column.is_null()), MISSING, values)
            self._codes[field.name] = values
        return values

    def hashes(self, field: TextField, hash_texts: Callable[[pa.Array], Array]) -> Array:
        if field.name not in self._hashes:
            self._hashes[field.name] = hash_texts(self.texts(field))
        return self._hashes[field.name]

    def _attribute(self, name: str) -> Array:
        """Returns an attribute as a number, also where it came as text, as a code such as "5411" may."""
        values = unpack_attributes(self.batch["attributes"], [name])[0]
        if self.has_texts and (absent := np.isnan(values)).any():
            texts = text_attribute(self.batch, name)
            numerals = pc.if_else(pc.match_substring_regex(texts, _NUMERAL), texts, None)
            values = np.where(absent, to_numpy(numerals.cast(pa.float64())), values)
        return values
