"""The texts that rules and lists can test: a payment's own fields, its attributes, and entities' values."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream_aggregator.features.entities import OWN_FIELDS, SEPARATOR, Entity, normalised
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, KEYWORD_FIELDS, TEXT_FIELDS, kind_codes
from fraudstream_schemas.events import KINDS, OUTCOMES

# The fields that have only these values.
CHOICES: dict[str, tuple[str, ...]] = {"kind": KINDS, "outcome": OUTCOMES}


@dataclass(frozen=True)
class TextField:
    """Its name says how to read it, as in `country`, `attributes.email` or `bin+attributes.postcode`.

    A list entry stores that name, and so keeps its meaning when the entity that it was made for is gone.
    """

    name: str

    @classmethod
    def named(cls, name: str, entities: Mapping[str, Entity]) -> "TextField | None":
        """Returns the field, entity or attribute of this name, if there is one."""
        if name in OWN_FIELDS:
            return cls(name)
        if name.startswith(ATTRIBUTE_PREFIX):
            return cls.of(Entity((name.removeprefix(ATTRIBUTE_PREFIX),)))
        return cls.of(entities[name]) if name in entities else None

    @classmethod
    def of(cls, entity: Entity) -> "TextField":
        # An entity's keywords lose their case, as attributes do. The fields of those names keep it.
        bare = set(OWN_FIELDS).difference(KEYWORD_FIELDS)
        names = (each if each in bare else ATTRIBUTE_PREFIX + each.lower().replace("+", " ") for each in entity.fields)
        return cls("+".join(names))

    @cached_property
    def entity(self) -> Entity:
        return Entity(tuple(each.removeprefix(ATTRIBUTE_PREFIX) for each in self.name.split("+")))

    @property
    def label(self) -> str:
        return "+".join(self.entity.fields)

    @property
    def expected(self) -> str:
        """Says how a value is written."""
        return f"a value like {SEPARATOR.join(self.entity.fields).upper()}" if "+" in self.name else "some text"

    def normalised(self, typed: pa.Array, prepare: Callable[[str, pa.Array], pa.Array] | None = None) -> pa.Array:
        """Returns typed values as `values` would give them, or null for one that lacks a part.

        `prepare` is first given each part, with the name of its field.
        """
        fields, parts = self.entity.fields, []
        pieces = pc.split_pattern(typed, SEPARATOR, max_splits=len(fields) - 1)
        pieces = pc.if_else(pc.equal(pc.list_value_length(pieces), len(fields)), pieces, None)
        for index, field in enumerate(fields):
            part = pc.list_element(pieces, index).fill_null("")
            part = prepare(field if field in OWN_FIELDS else ATTRIBUTE_PREFIX + field, part) if prepare else part
            parts.append(part if self.name in TEXT_FIELDS else normalised(field, part))
        return pc.binary_join_element_wise(*parts, SEPARATOR)

    def values(self, batch: pa.RecordBatch) -> pa.Array:
        if self.name in TEXT_FIELDS:
            return batch[self.name]
        return pa.array(KINDS).take(kind_codes(batch)) if self.name == "kind" else self.entity.values(batch)
