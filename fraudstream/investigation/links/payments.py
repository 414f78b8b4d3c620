"""Payments as numbered columns, which is all that the search for links needs of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import ROWS, Array, times_ms, to_numpy

COLUMNS = ["transaction_id", "event_time", "amount", "card_id", "merchant_id", "device_id", "is_fraud"]
MISSING = -1


@dataclass(frozen=True)
class Names:
    """A text column as numbers. They follow the texts' order, so that the order of the rows changes no result."""

    codes: Array
    texts: pa.Array

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "Names":
        texts = pc.unique(column).drop_null().sort()
        texts = texts.filter(pc.not_equal(texts, ""))
        return cls(to_numpy(pc.index_in(column, texts).fill_null(MISSING)).astype(np.int64), texts)


@dataclass(frozen=True)
class Payments:
    """In time order, each once, and each with a card."""

    times: Array
    cents: Array
    cards: Names
    merchants: Names
    devices: Names
    is_fraud: Array

    @classmethod
    def of(cls, parts: Iterable[pa.RecordBatch | pa.Table], tokens: CardTokens | None = None) -> "Payments":
        tables = [pa.table(part.select([name for name in COLUMNS if name in part.schema.names])) for part in parts]
        rows = pa.concat_tables([ROWS.empty_table().select(COLUMNS), *tables], promote_options="default")
        rows = rows.filter(pc.not_equal(rows["card_id"], ""))
        ids = Names.of(rows["transaction_id"]).codes
        _, firsts = np.unique(ids, return_index=True)
        rows = rows.take(firsts[np.argsort(times_ms(rows)[firsts], kind="stable")])
        cards, merchants, devices = (Names.of(rows[name]) for name in ("card_id", "merchant_id", "device_id"))
        if tokens and tokens.fingerprint():
            # A transfer names the card that it goes to by its number.
            merchants = Names(merchants.codes, tokens.resolve_payees(merchants.texts, cards.texts))
        cents = np.round(to_numpy(rows["amount"]) * 100).astype(np.int64)
        return cls(times_ms(rows), cents, cards, merchants, devices, to_numpy(rows["is_fraud"].fill_null(False)))

    def __len__(self) -> int:
        return len(self.times)

    @property
    def card_count(self) -> int:
        return len(self.cards.texts)

    @cached_property
    def at_merchants(self) -> csr_array:
        return self.tally(self.merchants.codes)

    def tally(self, keys: Array, values: Array | None = None) -> csr_array:
        """A row for each card and a column for each key, with the number of payments or the sum of `values`."""
        known = keys != MISSING
        values = np.ones(len(self)) if values is None else values.astype(np.float64)
        shape = self.card_count, keys.max(initial=0) + 1
        table = csr_array((values[known], (self.cards.codes[known], keys[known])), shape)
        table.eliminate_zeros()
        return table


def users_of(uses: csr_array) -> Array:
    return np.bincount(uses.indices, minlength=uses.shape[1])


def only(uses: csr_array, columns: Array) -> csr_array:
    """1 where a card uses one of the chosen columns."""
    return csr_array(uses[:, np.flatnonzero(columns)] != 0, dtype=np.float64)
