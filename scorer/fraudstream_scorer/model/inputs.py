"""What a model takes in, and how it is drawn from a batch of features."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from fraudstream_schemas.columns import KEYWORD_FIELDS, Array, to_numpy, unpack_attributes

ATTRIBUTE_PREFIX = "attributes."
PERCENTILE = "amount_percentile"
# Inputs that stand for a text field: the share of all traffic that has the row's value.
SHARES = {f"{field}_share": field for field in KEYWORD_FIELDS}

# The optional fields that inputs are made from, by how the inputs' names begin.
_FIELDS = {
    "merchant_": ("merchant_id",),
    "card_same_merchant_": ("merchant_id",),
    "card_distinct_merchants_": ("merchant_id",),
    "card_same_device_": ("device_id",),
    "card_travel_speed_": ("lat", "lon"),
    **{f"card_same_{field}_": (field,) for field in KEYWORD_FIELDS},
    **{name: (field,) for name, field in SHARES.items()},
}
_LARGEST = float(np.finfo(np.float32).max) / 2


class Inputs(Struct, frozen=True):
    """The inputs in the model's order, with the figures over all traffic that some of them need."""

    names: list[str]
    amount_quantiles: list[float]
    shares: dict[str, dict[str, float]]

    @property
    def features(self) -> list[str]:
        """The inputs that the aggregator must provide."""
        derived = {"amount", PERCENTILE, *SHARES}
        return [name for name in self.names if name not in derived and not name.startswith(ATTRIBUTE_PREFIX)]

    @property
    def needs_card(self) -> bool:
        return any(name.startswith("card_") for name in self.names)


def required_fields(name: str) -> tuple[str, ...]:
    """What a transaction needs for this input, beyond its time, amount and card."""
    if name.startswith(ATTRIBUTE_PREFIX):
        return (name,)
    return next((fields for start, fields in _FIELDS.items() if name.startswith(start)), ())


class InputReader:
    def __init__(self, inputs: Inputs) -> None:
        self._names = inputs.names
        self._quantiles = np.array(inputs.amount_quantiles)
        self._attributes = {
            name.removeprefix(ATTRIBUTE_PREFIX): row
            for row, name in enumerate(inputs.names)
            if name.startswith(ATTRIBUTE_PREFIX)
        }
        self._shares = {
            name: (
                pc.ascii_lower(pa.array(list(shares), pa.string())),
                np.array([*shares.values(), 0, np.nan], np.float32),
            )
            for name, shares in inputs.shares.items()
        }

    def matrix(self, batch: pa.RecordBatch) -> Array:
        """A row of float32 for each input and a column for each transaction, with NaN for missing."""
        matrix = np.empty((len(self._names), len(batch)), np.float32)
        present = set(batch.schema.names)
        for row, name in enumerate(self._names):
            if name == PERCENTILE:
                ranks = np.searchsorted(self._quantiles, to_numpy(batch["amount"]), side="right")
                matrix[row] = ranks * (100 / len(self._quantiles))
            elif name in SHARES:
                matrix[row] = self._share(name, batch[SHARES[name]])
            else:
                matrix[row] = to_numpy(batch[name]) if name in present else np.nan
        if self._attributes:
            values = unpack_attributes(batch["attributes"], list(self._attributes))
            matrix[list(self._attributes.values())] = values.clip(-_LARGEST, _LARGEST)
        return matrix

    def _share(self, name: str, texts: pa.Array) -> Array:
        known, shares = self._shares[name]
        positions = to_numpy(pc.index_in(pc.ascii_lower(texts), known).fill_null(len(known)))
        return shares[positions + to_numpy(texts.is_null()) if texts.null_count else positions]
