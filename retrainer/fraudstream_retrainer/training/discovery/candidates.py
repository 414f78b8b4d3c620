"""The features that are tried for an entity, in groups that are kept or left out together."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from fraudstream_aggregator.features.definitions import declared_entities, plural
from fraudstream_aggregator.features.entities import OWN_FIELDS, Entity

HISTORY, VELOCITY, CARDS = "fraud history", "velocity", "distinct cards"
# Half a year, since a value is often used again long after its first fraud.
_HISTORY_WINDOW = "180d"


@dataclass(frozen=True)
class Group:
    entity: str
    kind: str
    names: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.entity}, {self.kind}"


def history_group(entity: str, is_key: bool = True) -> Group:
    """Returns an entity's fraud history. Every value of a category has had fraud of late, so it gets only a rate."""
    measures = ("fraud_count", "fraud_rate", "days_since_fraud") if is_key else ("fraud_rate",)
    return Group(entity, HISTORY, tuple(f"{entity}_{measure}_{_HISTORY_WINDOW}" for measure in measures))


def window_groups(entity: str, fields: Collection[str]) -> Iterator[Group]:
    """Yields an entity's windows, for payments that have these fields. The card's are features by default."""
    if entity == "card":
        return
    # In days, the merchant's count is that of its labelled payments.
    week = "168h" if entity == "merchant" else "7d"
    measures = ["count_1h", "count_24h", f"count_{week}", "amount_sum_24h", "seconds_since_last_7d"]
    measures += ["declined_count_1h", "declined_count_24h"] * ("outcome" in fields)
    yield Group(entity, VELOCITY, tuple(f"{entity}_{measure}" for measure in measures))
    if "card_id" in fields:
        names = (f"{entity}_distinct_cards_{window}" for window in ("1h", "24h", "7d"))
        # A card's distinct merchants are among its own windows, which cannot be computed afterwards.
        of_card = () if entity == "merchant" else (f"card_distinct_{plural(entity)}_7d",)
        yield Group(entity, CARDS, (*names, *of_card))


def name_for(entity: Entity, taken: Mapping[str, Entity]) -> str:
    """Returns the entity's name among those taken, or else a free one made of its fields, as in `card_and_postcode`."""
    if known := next((name for name, each in taken.items() if each == entity), None):
        return known
    stem = re.sub("^(?![a-z])", "column", "_and_".join(map(_word_for, entity.fields)))[:34].rstrip("_")
    names = (stem if number == 1 else f"{stem if number < 9 else 'column'}_{number}" for number in count(1))
    return next(name for name in names if _is_free(name, entity, taken))


def _word_for(field: str) -> str:
    plain = unicodedata.normalize("NFKD", field).encode("ascii", "ignore").decode().lower()
    word = re.sub("[^a-z0-9]+", "_", plain).strip("_")
    # In a rule or a list, `category` is the payment's own field, so it cannot stand for a `category_id`.
    return word if word.removesuffix("_id") in OWN_FIELDS else word.removesuffix("_id")


def _is_free(name: str, entity: Entity, taken: Collection[str]) -> bool:
    with suppress(ValueError):
        return name in declared_entities({name: entity.declaration}) and plural(name) not in map(plural, taken)
    return False
