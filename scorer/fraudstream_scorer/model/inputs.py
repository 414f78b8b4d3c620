"""A model's inputs, and how they are read from a batch of features into a matrix."""

import sys
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, structs

from fraudstream_aggregator.features.definitions import CardMeasure, FeatureSet
from fraudstream_aggregator.features.transaction import CALENDAR, minutes_of_week, signed_amounts
from fraudstream_schemas.columns import (
    ATTRIBUTE_PREFIX,
    KEYWORD_FIELDS,
    TRANSACTIONS,
    Array,
    to_numpy,
    unpack_attributes,
)

PERCENTILE = "amount_percentile"
# Frequency-encoded text fields, by input name. The input is the share of genuine traffic that has the row's value.
SHARES = {f"{field}_share": field for field in KEYWORD_FIELDS}

# The optional transaction fields that an input is computed from besides its entities', by the prefix of its name.
_FIELDS_BY_PREFIX = {
    "card_same_merchant_": ("merchant_id",),
    "card_distinct_merchants_": ("merchant_id",),
    "card_same_device_": ("device_id",),
    "card_travel_speed_": ("lat", "lon"),
    **{f"card_same_{field}_": (field,) for field in KEYWORD_FIELDS},
    **{name: (field,) for name, field in SHARES.items()},
}
_MAX_ATTRIBUTE_VALUE = float(np.finfo(np.float32).max) / 2


class Inputs(Struct, frozen=True, omit_defaults=True, dict=True):
    """The input names in the model's order, with the amount quantiles and text frequencies from training."""

    names: list[str]
    amount_quantiles: list[float]
    shares: dict[str, dict[str, float]]
    # The fields of each entity that the inputs need and that is not built in.
    entities: dict[str, tuple[str, ...]] = {}
    # The zone of the hours and days that it was trained on.
    time_zone: str = "UTC"

    def __post_init__(self) -> None:
        # A default is left out of the manifest, and so of the version, only if it is the very same object.
        structs.force_setattr(self, "time_zone", sys.intern(self.time_zone))

    @property
    def features(self) -> list[str]:
        """The inputs that the aggregator must provide."""
        derived = {"amount", PERCENTILE, *SHARES}
        return [name for name in self.names if name not in derived and not name.startswith(ATTRIBUTE_PREFIX)]

    @cached_property
    def feature_set(self) -> FeatureSet:
        return FeatureSet.of(self.features, self.entities, self.time_zone)

    @property
    def needs_card(self) -> bool:
        return any(each.entity == "card" for each in self.feature_set.windowed)

    def required_fields(self) -> dict[str, tuple[str, ...]]:
        """Returns the fields and attributes that each input needs besides the time, the amount and the card."""
        needed = {
            name: next((fields for prefix, fields in _FIELDS_BY_PREFIX.items() if name.startswith(prefix)), ())
            for name in self.names
        }
        features = self.feature_set
        for each in features.windowed:
            if not isinstance(each.measure, CardMeasure):
                fields = (field for name in features.entities_of(each) for field in features.entities[name].fields)
                needed[each.name] = tuple(_as_column(field) for field in fields if field != "card_id")
        return needed | {name: (name,) for name in self.names if name.startswith(ATTRIBUTE_PREFIX)}


def _as_column(field: str) -> str:
    return field if field in TRANSACTIONS.names else ATTRIBUTE_PREFIX + field


class InputReader:
    def __init__(self, inputs: Inputs, columns: Mapping[str, str] | None = None) -> None:
        """`columns` names the column of each input that is not read from the column of its own name."""
        self._names = [(columns or {}).get(name, name) for name in inputs.names]
        self._quantiles, self._time_zone = np.array(inputs.amount_quantiles), inputs.time_zone
        attributes = (name for name in inputs.names if name.startswith(ATTRIBUTE_PREFIX))
        self._attributes = {name.removeprefix(ATTRIBUTE_PREFIX): inputs.names.index(name) for name in attributes}
        self._texts = {name: pc.ascii_lower(pa.array(list(each), pa.string())) for name, each in inputs.shares.items()}
        self._shares = {name: np.array([*each.values(), 0, np.nan], np.float32) for name, each in inputs.shares.items()}

    def matrix(self, batch: pa.RecordBatch) -> Array:
        """Returns a float32 matrix with a row for each input and a column for each transaction. NaN is missing."""
        matrix = np.empty((len(self._names), len(batch)), np.float32)
        present, amounts = set(batch.schema.names), signed_amounts(batch)
        # The batch's own hours are in the workers' zone, which need not be the model's.
        minutes = minutes_of_week(batch, self._time_zone) if CALENDAR.keys() & self._names else None
        for row, name in enumerate(self._names):
            if name == PERCENTILE:
                matrix[row] = np.searchsorted(self._quantiles, amounts, side="right") * (100 / len(self._quantiles))
            elif name == "amount":
                matrix[row] = amounts
            elif name in CALENDAR:
                matrix[row] = CALENDAR[name][minutes]
            elif name in SHARES:
                matrix[row] = self._share(name, batch[SHARES[name]])
            else:
                matrix[row] = to_numpy(batch[name]) if name in present else np.nan
        if self._attributes:
            values = unpack_attributes(batch["attributes"], list(self._attributes))
            matrix[list(self._attributes.values())] = values.clip(-_MAX_ATTRIBUTE_VALUE, _MAX_ATTRIBUTE_VALUE)
        return matrix

    def _share(self, name: str, texts: pa.Array) -> Array:
        known, shares = self._texts[name], self._shares[name]
        positions = to_numpy(pc.index_in(pc.ascii_lower(texts), known).fill_null(len(known)))
        return shares[positions + to_numpy(texts.is_null()) if texts.null_count else positions]
