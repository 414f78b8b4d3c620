"""Encodes payments as columns of integers, which is all that the search for links needs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from fraudstream_aggregator.features.entities import BUILT_IN, Entity
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import ROWS, Array, one_batch, times_ms, to_numpy

COLUMNS = ["transaction_id", "event_time", "amount", "card_id", "merchant_id", "device_id", "is_fraud"]
MISSING = -1
_ENTITY = "entity "


@dataclass(frozen=True)
class EncodedColumn:
    """A text column as integer codes. They follow the texts' sort order, so the order of the rows changes no result."""

    codes: Array
    texts: pa.Array

    @classmethod
    def of(cls, column: pa.ChunkedArray) -> "EncodedColumn":
        texts = pc.unique(column).drop_null().sort()
        texts = texts.filter(pc.not_equal(texts, ""))
        return cls(to_numpy(pc.index_in(column, texts).fill_null(MISSING)).astype(np.int64), texts)


@dataclass(frozen=True)
class Payments:
    """The distinct payments that have a card, in time order."""

    times: Array
    cents: Array
    cards: EncodedColumn
    merchants: EncodedColumn
    devices: EncodedColumn
    is_fraud: Array
    # The values of each further entity, by its name.
    entities: dict[str, EncodedColumn]

    @classmethod
    def of(
        cls,
        parts: Iterable[pa.RecordBatch | pa.Table],
        tokens: CardTokens | None = None,
        entities: Mapping[str, Entity] = {},
    ) -> "Payments":
        # No two cards share a key that includes the card.
        others = {
            name: each
            for name, each in entities.items()
            if each not in BUILT_IN.values() and "card_id" not in each.fields
        }
        tables = [_needed_columns(pa.table(part), others) for part in parts]
        rows = pa.concat_tables([ROWS.empty_table().select(COLUMNS), *tables], promote_options="default")
        rows = rows.filter(pc.not_equal(rows["card_id"], ""))
        ids = EncodedColumn.of(rows["transaction_id"]).codes
        _, firsts = np.unique(ids, return_index=True)
        rows = rows.take(firsts[np.argsort(times_ms(rows)[firsts], kind="stable")])
        cards, merchants, devices = (EncodedColumn.of(rows[name]) for name in ("card_id", "merchant_id", "device_id"))
        if tokens and tokens.fingerprint():
            # A transfer names the card that it goes to by its number.
            merchants = EncodedColumn(merchants.codes, tokens.resolve_payees(merchants.texts, cards.texts))
        cents = np.round(to_numpy(rows["amount"]) * 100).astype(np.int64)
        is_fraud = to_numpy(rows["is_fraud"].fill_null(False))
        encoded = {
            name: EncodedColumn.of(rows[_ENTITY + name]) for name in others if _ENTITY + name in rows.schema.names
        }
        return cls(times_ms(rows), cents, cards, merchants, devices, is_fraud, encoded)

    def __len__(self) -> int:
        return len(self.times)

    @property
    def card_count(self) -> int:
        return len(self.cards.texts)

    @cached_property
    def merchant_counts(self) -> csr_array:
        return self.per_card(self.merchants.codes)

    def per_card(self, keys: Array, values: Array | None = None) -> csr_array:
        """Returns a sparse table of cards by keys, with the number of payments or the sum of `values`."""
        known = keys != MISSING
        values = np.ones(len(self)) if values is None else values.astype(np.float64)
        shape = self.card_count, keys.max(initial=0) + 1
        table = csr_array((values[known], (self.cards.codes[known], keys[known])), shape)
        table.eliminate_zeros()
        return table


def _needed_columns(rows: pa.Table, entities: Mapping[str, Entity]) -> pa.Table:
    needed = rows.select([name for name in COLUMNS if name in rows.schema.names])
    batch = one_batch(rows) if entities else None
    for name, entity in entities.items():
        needed = needed.append_column(_ENTITY + name, entity.values(batch))
    return needed


def rows_by_card(cards: Array, card_count: int) -> tuple[Array, Array]:
    """Returns the rows in order of card, and where each card's rows start among them."""
    rows = np.argsort(cards, kind="stable")
    return rows, np.searchsorted(cards[rows], np.arange(card_count + 1))


def cards_per_column(uses: csr_array) -> Array:
    return np.bincount(uses.indices, minlength=uses.shape[1])


def uses_among(uses: csr_array, columns: Array) -> csr_array:
    """Returns a table of cards by the chosen columns, with 1 where a card uses one."""
    return csr_array(uses[:, np.flatnonzero(columns)] != 0, dtype=np.float64)
