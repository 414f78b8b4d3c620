"""What rules and lists can name, and the checks of what people type into them."""

import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from fraudstream.console.card_values import checked_condition, stored_values
from fraudstream.console.errors import RequestError, TooLarge
from fraudstream.investigation.known_features import known_features
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import BUILT_IN, OWN_FIELDS, Entity
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_retrainer.store.archive import concatenated
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.columns import (
    ATTRIBUTE_PREFIX,
    KEYWORD_FIELDS,
    TEXT_FIELDS,
    TRANSACTIONS,
    map_entries,
    one_batch,
)
from fraudstream_schemas.control import Rule
from fraudstream_schemas.errors import BadFile
from fraudstream_scorer.rules.conditions import NUMBER_FIELDS, Conditions, Uses
from fraudstream_scorer.rules.fields import CHOICES, TextField
from fraudstream_scorer.rules.hashing import HASH, TextHasher, is_hashed
from fraudstream_scorer.rules.rulebook import require_within_horizon
from fraudstream_scorer.rules.store import RuleSet

if TYPE_CHECKING:
    from fraudstream.console.rules.hashed_values import HashedValues

# What all rules together may request beyond the settings. Every worker holds each entity's windows in its memory.
MAX_FEATURES, MAX_WINDOWED_ENTITIES = 50, 8
_SAMPLED_DAYS, _SAMPLED_ROWS, _SAMPLE_SECONDS, _NAMED_ATTRIBUTES = 3, 10_000, 10, 40
# Values are common if this share of the sample has them, and this many payments.
_COMMON_SHARE, _COMMON_PAYMENTS = 0.01, 100


def read_condition(
    condition: str, known: FeatureSet, settings: Settings, tokens: CardTokens, not_card_numbers: bool
) -> tuple[str, Uses]:
    """Checks a condition, and returns it with tokens for its card numbers, and what it then names."""

    def uses_of(condition: str) -> Uses:
        return Conditions(TextHasher(tokens.entity_secret)).add(condition, known, any_feature=True)

    condition = checked_condition(condition, tokens, not_card_numbers)
    tokenise = partial(stored_values, tokens=tokens, not_card_numbers=not_card_numbers, where="A value of the rule")
    for literal in sorted(uses_of(condition).literals, key=lambda each: each.span, reverse=True):
        (start, end), field = literal.span, literal.field
        typed = pa.array([condition[start:end]])
        if not HASH.fullmatch(literal.text) and (safe := field.normalised(typed, tokenise)) != field.normalised(typed):
            condition = condition[:start] + safe[0].as_py() + condition[end:]
    uses = uses_of(condition)
    require_within_horizon(known.with_names(uses.features), settings.features)
    return condition, uses


def attribute_names(column: pa.Array) -> list[str]:
    return map_entries(column)[1].unique().to_pylist() if column.null_count < len(column) else []


def require_attributes(fields: Iterable[TextField], seen: Iterable[str], advice: str = "") -> None:
    """Raises `RequestError` if one of the fields reads an attribute that is not among those `seen`."""
    seen = sorted(seen)
    present = set(map(_folded, [*seen, *OWN_FIELDS]))
    for name in (name for field in fields for name in field.entity.fields):
        if _folded(name) not in present:
            listed = ", ".join(seen[:_NAMED_ATTRIBUTES]) + (" and more" if len(seen) > _NAMED_ATTRIBUTES else "")
            raise RequestError(f"No recent payment has the attribute {name}. They have {listed or 'none'}.{advice}")


class RuleLanguage:
    """Its answers follow the `RuleSet` that it was last given, so that a page can ask without reading Kafka."""

    def __init__(self, settings: Settings, tokens: CardTokens, values: "HashedValues") -> None:
        self._settings, self._tokens, self._values = settings, tokens, values
        self._latest = RuleSet()

    def follow(self, rule_set: RuleSet) -> None:
        self._latest = RuleSet(rules=rule_set.rules, live=rule_set.live)

    def known(self) -> FeatureSet:
        return known_features(self._settings, self._latest)

    def entities(self) -> dict[str, Entity]:
        return self.known().entities

    def names(self) -> list[str]:
        """Returns the names to offer in a condition. Any other feature of these entities can be named too."""
        known = self.known()
        examples = ("count_1h", "amount_sum_24h", "distinct_cards_24h", "declined_count_1h", "fraud_count_30d")
        features = [f"{entity}_{each}" for entity in known.entities for each in examples]
        features.remove("card_distinct_cards_24h")
        attributes = [ATTRIBUTE_PREFIX + (each if each.isidentifier() else f"`{each}`") for each in self._attributes()]
        return list(dict.fromkeys([*NUMBER_FIELDS, *OWN_FIELDS, *known.entities, *known.names, *features, *attributes]))

    def list_fields(self) -> list[str]:
        declared = (name for name in self.entities() if name not in BUILT_IN)
        texts = (ATTRIBUTE_PREFIX + name for name, is_text in self._attributes().items() if is_text)
        return list(dict.fromkeys([*(name for name in OWN_FIELDS if name not in CHOICES), *declared, *texts]))

    def checked(self, rule: Rule, others: Iterable[Rule], not_card_numbers: bool) -> Rule:
        """Returns the rule as it is stored, with tokens, hashes and its request. `others` will be in force with it.

        A rule that has a request already keeps its entities and its time zone.
        """
        known = self.known()
        if rule.features:
            known = FeatureSet.of((), rule.features.entities, rule.features.time_zone or "UTC") | known
        condition, uses = read_condition(rule.condition, known, self._settings, self._tokens, not_card_numbers)
        self._require_attributes(each.field for each in uses.literals if not HASH.fullmatch(each.text))
        rule = replace(rule, features=uses.request(known))
        self._require_within_limits([rule, *others])
        for text, (start, end), field, is_search in sorted(uses.literals, key=lambda each: each.span, reverse=True):
            values = self._values
            stored = (
                values.stored_search(field, text) if is_search else values.stored(field, pa.array([text]))[0].as_py()
            )
            if stored != text:
                condition = condition[:start] + stored + condition[end:]
        return replace(rule, condition=condition)

    def field(self, name: str, adding: bool = False) -> TextField:
        """Returns what a list's field means. It may be an entity, or fields and attributes with + between."""
        if name in TEXT_FIELDS:
            return TextField(name)
        attributes = {each: Entity((each,)) for each in self._attributes()}
        entities = attributes | self.entities()
        parts = [TextField.named(part, entities) for part in name.split("+")]
        if not all(parts) or name in CHOICES or name.endswith(ATTRIBUTE_PREFIX):
            raise RequestError(f"The field must be one of {', '.join(self.list_fields())}")
        first, *rest = filter(None, parts)
        field = TextField.of(Entity(sum((each.entity.fields for each in rest), first.entity.fields))) if rest else first
        if adding:
            self._require_attributes([field])
        return field

    def field_name(self, stored: str) -> str:
        """Returns the name by which people know an entry's field."""
        names = (name for name, entity in self.entities().items() if TextField.of(entity).name == stored)
        return stored if stored in OWN_FIELDS else next((name for name in names if name not in OWN_FIELDS), stored)

    def values(self, field: TextField, lines: pa.Array, not_card_numbers: bool | None) -> pa.Array:
        """Returns the lines as payments would have them. With None, for a removal, card numbers are not checked."""
        check = partial(stored_values, tokens=self._tokens, not_card_numbers=bool(not_card_numbers), where="Line {}")
        values = field.normalised(lines, self._tokens.lookup_values if not_card_numbers is None else check)
        values = pc.if_else(pc.or_(is_hashed(lines), pc.equal(lines, "")), lines, values)
        if values.null_count:
            raise RequestError(f"Line {pc.index(values.is_null(), True).as_py() + 1} is not {field.expected}")
        return values

    def is_shared_by_many(self, field: TextField, values: pa.Array) -> bool:
        """Whether the values name a kind of payment, such as a country, and not a card, a merchant or a person."""
        if field.entity in BUILT_IN.values():
            return False
        is_entity = field in map(TextField.of, self.entities().values())
        if not is_entity or {*KEYWORD_FIELDS, "bin"}.issuperset(field.entity.fields):
            return True
        if not (sample := self._sample()):
            return False
        payments = pc.is_in(field.values(sample.rows), values).true_count
        return payments > max(_COMMON_PAYMENTS, _COMMON_SHARE * len(sample.rows))

    def _require_within_limits(self, rules: list[Rule]) -> None:
        configured = self._settings.feature_set
        names = {name for rule in rules if rule.features for name in rule.features.names}.difference(configured.names)
        if len(names) > MAX_FEATURES:
            raise TooLarge(
                f"The rules would add {len(names)} features to the settings', and the limit is {MAX_FEATURES}"
            )
        windowed = {each.entity for each in FeatureSet(tuple(names), {}).entity_features}
        if len(windowed := windowed - {each.entity for each in configured.entity_features}) > MAX_WINDOWED_ENTITIES:
            raise TooLarge(
                f"The rules would add windows on {len(windowed)} entities, and the limit is {MAX_WINDOWED_ENTITIES}"
            )

    def _require_attributes(self, fields: Iterable[TextField]) -> None:
        if self._sample():
            declared = (name for each in self.entities().values() for name in each.fields if name not in OWN_FIELDS)
            require_attributes(
                fields, {*self._attributes(), *declared}, " To use it all the same, declare it in [entities]."
            )

    def _sample(self) -> "_Sample | None":
        return _recent_payments(self._settings.home, int(time.monotonic()) // _SAMPLE_SECONDS)

    def _attributes(self) -> dict[str, bool]:
        return sample.attributes if (sample := self._sample()) else {}


def _folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


class _Sample(NamedTuple):
    rows: pa.RecordBatch
    # Whether each attribute is text.
    attributes: dict[str, bool]


@lru_cache(maxsize=1)
def _recent_payments(home: Path, _period: int) -> _Sample | None:
    """Returns some of the latest archived payments, or None if none can be read."""
    with suppress(BadFile, OSError):
        archive = DataDir(home).history(0).transactions
        archive.restrict(days := archive.days()[-_SAMPLED_DAYS:], _SAMPLED_ROWS)
        if days:
            rows = one_batch(concatenated([archive.read(day).select(TRANSACTIONS.names) for day in days]))
            numbers, texts = (sorted(attribute_names(rows[name])) for name in ("attributes", "texts"))
            return _Sample(rows, dict.fromkeys(numbers, False) | dict.fromkeys(texts, True))
    return None
