"""Block and allow lists: exact values of a text field, each with an optional expiry in event time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import ABSENT, fingerprints, index_in
from fraudstream_core.kernels import kernel
from fraudstream_schemas.columns import TIME, Array, times_ms, to_numpy
from fraudstream_scorer.rules.fields import TextField
from fraudstream_scorer.rules.hashing import TextHasher, as_numbers

LIST_NAMES = ("block", "allow")
_TOKEN_LENGTH = 41
ENTRIES = pa.schema(
    {"list": "string", "field": "string", "value": "string", "expires_at": TIME, "note": "string", "author": "string"}
)


class ValueList:
    """The entries of one list for one field: either those in clear, or with a `hasher` those that are hashed."""

    def __init__(self, entries: pa.RecordBatch, name: str, field: str, hasher: TextHasher | None = None) -> None:
        self.name, self.field, self._hasher = name, TextField(field), hasher
        entries = entries.filter(pc.and_(pc.equal(entries["list"], name), pc.equal(entries["field"], field)))
        self._values = entries["value"]
        self._expiries = to_numpy(entries["expires_at"].cast(pa.int64()).fill_null(2**62))
        self._table = np.zeros(2 << len(entries).bit_length(), np.int64)
        self._entries = _fill(self._table, as_numbers(self._values) if hasher else fingerprints(self._values))
        self._blocks_tokens = (name, field) == ("block", "card_id") and pc.starts_with(self._values, "tok_").true_count

    def matches(self, batch: pa.RecordBatch) -> Array:
        """Returns which rows are on the list. A blocked card token also matches any card id that contains it."""
        texts = self.field.values(batch)
        matched = self._contains(batch, texts)
        if self._blocks_tokens and (pc.max(pc.binary_length(texts)).as_py() or 0) > _TOKEN_LENGTH:
            if pc.starts_with(texts, "tok_").false_count:
                texts = pc.replace_substring_regex(texts, "(?s)^.*?tok_", "tok_", max_replacements=1)
            tokens = pc.if_else(pc.starts_with(texts, "tok_"), pc.utf8_slice_codeunits(texts, 0, _TOKEN_LENGTH), texts)
            matched |= self._contains(batch, tokens)
        return matched

    def _contains(self, batch: pa.RecordBatch, texts: pa.Array) -> Array:
        rows, entries = _find(
            self._table, self._entries, (self._hasher.numbers if self._hasher else fingerprints)(texts)
        )
        matched = np.zeros(len(batch), bool)
        if len(rows):
            # A fingerprint can be forged, and must not get a card onto the allow list.
            same = True if self._hasher else to_numpy(pc.equal(texts.take(rows), self._values.take(entries)))
            matched[rows] = same & (times_ms(batch)[rows] < self._expiries[entries])
        return matched


@kernel
def _fill(table: Array, values: Array) -> Array:
    entries = np.zeros(len(table), np.int32)
    for entry, value in enumerate(values):
        slot = index_in(table, value)
        table[slot], entries[slot] = value, entry
    return entries


@kernel
def _find(table: Array, entries: Array, values: Array) -> tuple[Array, Array]:
    """Returns the rows whose value is in the hash table, and the list entry of each."""
    rows, found, count = np.empty(len(values), np.int64), np.empty(len(values), np.int64), 0
    for row, value in enumerate(values):
        slot = index_in(table, value)
        if table[slot] != ABSENT:
            rows[count], found[count] = row, entries[slot]
            count += 1
    return rows[:count], found[:count]
