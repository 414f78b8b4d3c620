"""Entities are the keys that group payments: the card, the merchant, the device, and any that a bank declares."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_core.hashing import ABSENT, fingerprints
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, KEYWORD_FIELDS, TEXT_FIELDS, Array, unpack_texts

# Stands between the fields' values in the value of an entity that has several.
SEPARATOR = "|"
OWN_FIELDS = (*TEXT_FIELDS, "bin", "kind", "outcome")
_ALIASES = {"card": "card_id", "merchant": "merchant_id", "device": "device_id"}


@dataclass(frozen=True)
class Entity:
    """A key made of one or more fields, each a transaction's own or else an attribute."""

    fields: tuple[str, ...]

    @classmethod
    def of(cls, *fields: str) -> "Entity":
        """Returns the entity of these fields, which may be written as in `card` or `attributes.email`."""
        return cls(tuple(_ALIASES.get(field) or field.removeprefix(ATTRIBUTE_PREFIX) for field in fields))

    @property
    def declaration(self) -> tuple[str, ...]:
        """The fields as `of` reads them back. An attribute named `device`, say, needs its prefix for that."""
        return tuple(
            field if Entity.of(field).fields == (field,) else ATTRIBUTE_PREFIX + field for field in self.fields
        )

    @property
    def columns(self) -> list[str]:
        """The columns of a batch from which `values` reads."""
        maps = [] if set(self.fields).issubset(TEXT_FIELDS) else ["attributes", "texts"]
        return list(dict.fromkeys([*(field for field in self.fields if field in OWN_FIELDS), *maps]))

    def values(self, rows: pa.RecordBatch) -> pa.Array:
        """Returns each row's value as text, which is null if any of its fields is missing."""
        return self.joined(_field_values(rows, self.fields))

    def joined(self, by_field: Mapping[str, pa.Array]) -> pa.Array:
        parts = [by_field[field] for field in self.fields]
        return parts[0] if len(parts) == 1 else pc.binary_join_element_wise(*parts, SEPARATOR)


BUILT_IN = {name: Entity((field,)) for name, field in _ALIASES.items()}
CARD, MERCHANT, DEVICE = BUILT_IN.values()
# These are hashed without the secret: a card's id is a token already, and a merchant's is not personal.
UNKEYED = CARD, MERCHANT


def field_values(rows: pa.RecordBatch, field: str) -> pa.Array:
    """Returns a field or an attribute as normalised text."""
    return _field_values(rows, [field])[field]


def _field_values(rows: pa.RecordBatch, fields: Collection[str]) -> dict[str, pa.Array]:
    """Reads the attributes among the fields together, since each reading goes through all of the rows' attributes."""
    columns = {field: rows[field] for field in fields if field in TEXT_FIELDS}
    while unread := [field for field in fields if field not in columns]:
        # Two spellings of one name cannot be read together.
        names = list({re.sub(r"[\W_]", "", field.lower()): field for field in unread}.values())
        for name, texts in zip(names, unpack_texts(rows, names), strict=True):
            columns[name] = pc.coalesce(rows[name], texts) if name in OWN_FIELDS else texts
    return {field: normalised(field, texts) for field, texts in columns.items()}


def normalised(field: str, texts: pa.Array) -> pa.Array:
    """Returns texts as they are compared. Ids stay as they are, others lose case and padding, and empty is null."""
    if field not in TEXT_FIELDS or field in KEYWORD_FIELDS:
        texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    empty = pc.equal(pc.binary_length(texts), 0)
    return pc.if_else(empty, None, texts) if empty.true_count else texts


class EntityKeys:
    """Hashes entities' values to int64 keys. `load_secret` is called only once an entity needs it."""

    def __init__(self, load_secret: Callable[[], bytes]) -> None:
        self._load_secret = load_secret

    def keys(self, entity: Entity, rows: pa.RecordBatch) -> Array:
        """Returns each row's key, which is `ABSENT` if the row has no value."""
        return self.of_values(entity, entity.values(rows))

    def of_entities(self, entities: Collection[Entity], rows: pa.RecordBatch) -> dict[Entity, Array]:
        """Returns what `keys` does for each entity, at about the cost of one."""
        by_field = _field_values(rows, dict.fromkeys(field for entity in entities for field in entity.fields))
        return {entity: self.of_values(entity, entity.joined(by_field)) for entity in entities}

    def of_values(self, entity: Entity, values: pa.Array) -> Array:
        """Returns the keys of values that are already normalised."""
        hashes = fingerprints(values)
        if entity in UNKEYED or values.null_count == len(values):
            return hashes
        from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

        # AES of one block is a keyed hash of it, and ECB does a whole column in one call.
        blocks = np.empty((len(hashes), 2), np.int64)
        blocks[:, 0], blocks[:, 1] = hashes, fingerprints(pa.array([SEPARATOR.join(entity.fields)]))
        encrypted = Cipher(algorithms.AES(self._secret), modes.ECB()).encryptor().update(blocks.tobytes())
        return np.where(hashes == ABSENT, ABSENT, np.frombuffer(encrypted, np.int64)[::2])

    @cached_property
    def _secret(self) -> bytes:
        return self._load_secret()
