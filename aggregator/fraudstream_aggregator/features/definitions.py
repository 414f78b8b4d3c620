"""Names every feature, and holds the `[features]` settings. A windowed feature is named `ENTITY_MEASURE_WINDOW`.

To add a measure, add it to `CardMeasure` here, compute it in `windows._measure`, and give it words in the scorer's
`explain/wording.py`. A `LabelMeasure` is computed in the package `fraud_history` instead.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

from pydantic import Field, field_validator

from fraudstream_aggregator.features.entities import BUILT_IN, Entity
from fraudstream_core.mapping.config import TimeZone
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.control import MAX_DAILY_WINDOW, FeatureRequest, ReportWindow
from fraudstream_schemas.time import DAY_MS, Duration


class CardMeasure(IntEnum):
    """What can be measured over a window of a card's payments. `windows._measure` computes each."""

    COUNT = auto()
    AMOUNT_SUM = auto()
    AMOUNT_MEAN = auto()
    AMOUNT_STD = auto()
    AMOUNT_MAX = auto()
    AMOUNT_DEVIATION = auto()
    AMOUNT_ZSCORE = auto()
    AMOUNT_MEDIAN = auto()
    AMOUNT_RATIO = auto()
    # These five stay together, in the order of their fields in `state.layout`.
    SAME_MERCHANT_COUNT = auto()
    SAME_CATEGORY_COUNT = auto()
    SAME_CHANNEL_COUNT = auto()
    SAME_COUNTRY_COUNT = auto()
    SAME_DEVICE_COUNT = auto()
    DISTINCT_MERCHANTS = auto()
    SECONDS_SINCE_LAST = auto()
    TRAVEL_SPEED = auto()
    OUTSIZED_COUNT = auto()
    TINY_COUNT = auto()
    PEAK_RATIO = auto()
    MEAN_RATIO = auto()
    DECLINED_COUNT = auto()


# The measures that are sums of money. They travel as float64, so that rules compare them exactly.
_MONEY = (
    CardMeasure.AMOUNT_SUM,
    CardMeasure.AMOUNT_MEAN,
    CardMeasure.AMOUNT_STD,
    CardMeasure.AMOUNT_MAX,
    CardMeasure.AMOUNT_DEVIATION,
    CardMeasure.AMOUNT_MEDIAN,
)
# The measures that compare a window with the card's usual amount, which is its median over `USUAL_WINDOW`.
_NEEDS_USUAL = (CardMeasure.OUTSIZED_COUNT, CardMeasure.TINY_COUNT, CardMeasure.PEAK_RATIO, CardMeasure.MEAN_RATIO)


class EntityMeasure(IntEnum):
    """What can be measured over a window of any entity's payments, whatever their cards."""

    COUNT = auto()
    AMOUNT_SUM = auto()
    SECONDS_SINCE_LAST = auto()
    DECLINED_COUNT = auto()
    # Named with the plural of the entity whose values it counts, as in `device_distinct_cards_24h`.
    DISTINCT = auto()


class LabelMeasure(IntEnum):
    """What can be measured over a window of any entity's labelled payments."""

    LABELLED_COUNT = auto()
    FRAUD_COUNT = auto()
    FRAUD_RATE = auto()
    FRAUD_RUN = auto()
    RUN_DAYS = auto()
    DAYS_SINCE_FRAUD = auto()
    DAYS_SINCE_GENUINE = auto()


# These need only the frauds that have been reported. The others need genuine payments too, which are counted by day.
_OF_REPORTS = (LabelMeasure.FRAUD_COUNT, LabelMeasure.FRAUD_RATE, LabelMeasure.DAYS_SINCE_FRAUD)
MAX_REPORT_WINDOW = Duration("365d")

Measure = CardMeasure | EntityMeasure | LabelMeasure
_CARD_MEASURES = {each.name.lower(): each for each in CardMeasure}
_SHARED_MEASURES: dict[str, Measure] = {each.name.lower(): each for each in (*EntityMeasure, *LabelMeasure)}
del _SHARED_MEASURES["distinct"]
# The entity is as short as it can be, so that `email_fraud_count` is not the count of an `email_fraud`.
_NAME = re.compile(f"([a-z][a-z0-9_]*?)_(?:distinct_([a-z][a-z0-9_]*)|({'|'.join(_SHARED_MEASURES)}))")

MAX_ENTITIES, MAX_ENTITY_FIELDS = 64, 4
# Entity windows are rebuilt from the transactions topic, which must reach back this far.
MAX_ENTITY_WINDOW = Duration("30d")

USUAL_WINDOW = Duration("30d")
# A payment is outsized above the usual amount times the first, and tiny below it divided by the second.
OUTSIZED_TIMES, TINY_DIVISOR = 3, 10
CARD_EVENTS_LIMIT = 50_000

TRANSACTION_FEATURES = ("amount_log", "hour_sin", "hour_cos", "is_night", "is_weekend")

DEFAULT_FEATURES = (
    *TRANSACTION_FEATURES,
    "card_count_1h",
    "card_amount_sum_1h",
    "card_amount_mean_1h",
    "card_count_24h",
    "card_amount_sum_24h",
    "card_amount_mean_24h",
    "card_amount_std_24h",
    "card_same_category_count_24h",
    "card_distinct_merchants_24h",
    "card_tiny_count_24h",
    "card_travel_speed_24h",
    "card_count_7d",
    "card_mean_ratio_7d",
    "card_peak_ratio_7d",
    "card_outsized_count_7d",
    "card_count_30d",
    "card_amount_mean_30d",
    "card_amount_deviation_30d",
    "card_amount_zscore_30d",
    "card_amount_ratio_30d",
    "card_outsized_count_30d",
    "card_seconds_since_last_30d",
    "card_same_merchant_count_30d",
    "card_same_category_count_30d",
    "card_same_country_count_30d",
    "card_same_device_count_30d",
    "merchant_count_30d",
    "merchant_fraud_count_30d",
    "merchant_fraud_rate_7d",
    "merchant_fraud_rate_30d",
    "merchant_fraud_run_30d",
    "merchant_run_days_30d",
    "merchant_days_since_fraud_30d",
    "merchant_days_since_genuine_30d",
)


@dataclass(frozen=True)
class WindowedFeature:
    name: str
    entity: str
    measure: Measure
    window: Duration
    # For `DISTINCT`, the entity whose values are counted, in the plural.
    counted: str = ""

    @classmethod
    def parse(cls, name: str) -> "WindowedFeature":
        """Reads a name, without asking whether its entity has been declared."""
        stem, _, window = name.rpartition("_")
        if stem.startswith("card_") and (of_card := _CARD_MEASURES.get(stem.removeprefix("card_"))):
            feature = cls(name, "card", of_card, Duration(window))
        elif stem == "merchant_count" and window.endswith("d"):
            # Stored models, rules and archives have this spelling.
            feature = cls(name, "merchant", LabelMeasure.LABELLED_COUNT, Duration(window))
        elif match := _NAME.fullmatch(stem):
            measure = _SHARED_MEASURES.get(match[3], EntityMeasure.DISTINCT)
            feature = cls(name, match[1], measure, Duration(window), match[2] or "")
        else:
            measures = [*(_CARD_MEASURES if name.startswith("card_") else ()), *_SHARED_MEASURES, "distinct_cards"]
            raise ValueError(
                f"{name!r} is no feature; a name is like card_count_15m or device_fraud_count_30d, "
                f"with a measure from {', '.join(dict.fromkeys(measures))}"
            )
        if feature.window.ms == 0:
            raise ValueError(f"{name!r} has an empty window")
        if isinstance(feature.measure, EntityMeasure) and feature.window.ms > MAX_ENTITY_WINDOW.ms:
            raise ValueError(f"{name!r} has too long a window; over several cards the limit is {MAX_ENTITY_WINDOW}")
        if feature.is_daily and (feature.window.ms % DAY_MS or feature.window.ms > MAX_DAILY_WINDOW.ms):
            raise ValueError(f"{name!r} needs a window of whole days, up to {MAX_DAILY_WINDOW}")
        if isinstance(feature.measure, LabelMeasure) and feature.window.ms > MAX_REPORT_WINDOW.ms:
            raise ValueError(f"{name!r} needs a window of up to {MAX_REPORT_WINDOW}")
        return feature

    @property
    def is_daily(self) -> bool:
        """Whether it comes from the daily counts of known outcomes, and not from each fraud as it is reported."""
        # Stored models and rules have these names, and would score differently on the reports.
        stored = self.entity == "merchant" and not self.window.ms % DAY_MS and self.window.ms <= MAX_DAILY_WINDOW.ms
        return isinstance(self.measure, LabelMeasure) and (stored or self.measure not in _OF_REPORTS)

    @property
    def needs_usual(self) -> bool:
        return isinstance(self.measure, CardMeasure) and self.measure in _NEEDS_USUAL

    @property
    def is_money(self) -> bool:
        return (
            self.measure in _MONEY
            if isinstance(self.measure, CardMeasure)
            else self.measure is EntityMeasure.AMOUNT_SUM
        )

    @property
    def reach_ms(self) -> int:
        """Returns how far back the feature looks."""
        return max(self.window.ms, USUAL_WINDOW.ms if self.needs_usual else 0)


def respelt(names: Iterable[str]) -> dict[str, str]:
    """Returns today's name for each that meant labelled payments when merchants had no live windows."""
    counts = (name for name in names if re.fullmatch("merchant_count_.*[^d]", name))
    whole_days = (name for name in counts if WindowedFeature.parse(name).window.ms % DAY_MS == 0)
    return {name: name.replace("_count_", "_labelled_count_") for name in whole_days}


def plural(entity: str) -> str:
    return entity + ("es" if entity.endswith(("s", "x")) else "s")


def declared_entities(declarations: Mapping[str, Sequence[str]]) -> dict[str, Entity]:
    """Returns the built-in entities and those declared, each as a name with its fields."""
    if len(declarations) > MAX_ENTITIES:
        raise ValueError(f"there are {len(declarations)} entities, and the limit is {MAX_ENTITIES}")
    for name, fields in declarations.items():
        if not re.fullmatch("[a-z][a-z0-9_]{0,39}", name):
            raise ValueError(f"{name!r} cannot name an entity; use up to 40 small letters, digits and _")
        if not 0 < len(fields) <= MAX_ENTITY_FIELDS or not all(fields):
            raise ValueError(f"the entity {name} needs from 1 to {MAX_ENTITY_FIELDS} fields")
        if BUILT_IN.get(name, entity := Entity.of(*fields)) != entity:
            raise ValueError(f"the entity {name} is built in; to read it from another column, use the field mapping")
        if any(WindowedFeature.parse(f"{name}_{measure}_24h").entity != name for measure in _SHARED_MEASURES):
            raise ValueError(f"{name!r} cannot name an entity, since its features' names would be another's")
    return BUILT_IN | {name: Entity.of(*fields) for name, fields in declarations.items()}


@dataclass(frozen=True)
class FeatureSet:
    """The names of features to compute, and the entities that are known, which include all that the names need."""

    names: tuple[str, ...]
    entities: dict[str, Entity]
    # The zone of the hours and days. None leaves it to another set, and otherwise means UTC.
    time_zone: str | None = None

    @classmethod
    def of(
        cls, names: Iterable[str], declarations: Mapping[str, Sequence[str]] | None = None, time_zone: str | None = None
    ) -> "FeatureSet":
        """Raises `ValueError` for a name that is no feature, or whose entity is unknown."""
        return cls((), declared_entities(declarations or {}), time_zone).with_names(names)

    def __or__(self, other: "FeatureSet") -> "FeatureSet":
        """Returns the union. Where both name an entity or a time zone, this set's holds."""
        names = tuple(dict.fromkeys(self.names + other.names))
        return FeatureSet(names, other.entities | self.entities, self.time_zone or other.time_zone)

    def with_names(self, names: Iterable[str]) -> "FeatureSet":
        """Returns a set of other features over the same entities. It raises as `of` does."""
        features = FeatureSet(tuple(dict.fromkeys(names)), self.entities, self.time_zone)
        for feature in features.windowed:
            features.entities_of(feature)
        return features

    def entities_of(self, feature: WindowedFeature) -> list[str]:
        """Returns the feature's entity, and then the one whose distinct values it counts, if it does."""
        names = [feature.entity]
        if counted := feature.counted:
            names.append(next((name for name in self.entities if plural(name) == counted), counted))
        if unknown := next((name for name in names if name not in self.entities), None):
            raise ValueError(
                f"{feature.name!r} needs the entity {unknown!r}, and the known ones are {', '.join(self.entities)}. "
                "Declare others in [entities], or with --entity NAME=COLUMN"
            )
        return names

    def request(self) -> FeatureRequest:
        """Returns the features and the declarations that they need, as a release or a rule carries them."""
        used = {name for feature in self.windowed for name in self.entities_of(feature)}
        declarations = {name: self.entities[name].declaration for name in sorted(used - BUILT_IN.keys())}
        return FeatureRequest(self.names, declarations, self.time_zone)

    @cached_property
    def transaction_features(self) -> list[str]:
        return [name for name in TRANSACTION_FEATURES if name in self.names]

    @cached_property
    def windowed(self) -> list[WindowedFeature]:
        return [WindowedFeature.parse(name) for name in self.names if name not in TRANSACTION_FEATURES]

    @cached_property
    def card_features(self) -> list[WindowedFeature]:
        return [each for each in self.windowed if isinstance(each.measure, CardMeasure)]

    @cached_property
    def entity_features(self) -> list[WindowedFeature]:
        return [each for each in self.windowed if isinstance(each.measure, EntityMeasure)]

    @cached_property
    def label_features(self) -> list[WindowedFeature]:
        return [each for each in self.windowed if isinstance(each.measure, LabelMeasure)]

    @cached_property
    def daily_entities(self) -> tuple[Entity, ...]:
        entities = {self.entities[each.entity] for each in self.label_features if each.is_daily}
        return tuple(sorted(entities, key=lambda entity: entity.fields))

    @cached_property
    def report_features(self) -> list[WindowedFeature]:
        return [each for each in self.label_features if not each.is_daily]

    @cached_property
    def report_windows(self) -> tuple[ReportWindow, ...]:
        windows = set(map(self.report_window, self.report_features))
        return tuple(sorted(windows, key=lambda window: (window.fields, window.ms)))

    def report_window(self, feature: WindowedFeature) -> ReportWindow:
        return ReportWindow(self.entities[feature.entity].fields, feature.window.ms)

    @cached_property
    def horizon_ms(self) -> int:
        """Returns the longest card window, and at least the day that the card figures in Redis cover."""
        return max([DAY_MS, *(feature.reach_ms for feature in self.card_features)])


class FeaturePolicy(SettingsGroup):
    """The `[features]` settings: which features are computed, and how much history a card keeps."""

    base: tuple[str, ...] = DEFAULT_FEATURES
    extra: tuple[str, ...] = ()
    lateness: Duration = Duration("2d")
    max_card_events: int = Field(default=5_000, ge=1, le=CARD_EVENTS_LIMIT)
    # Without it, the zone in which the mapping or a file's options read times, or else the live model's.
    time_zone: TimeZone | None = None

    @field_validator("base", "extra")
    @classmethod
    def _must_parse(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in TRANSACTION_FEATURES:
                WindowedFeature.parse(name)
        return names

    @cached_property
    def card_features(self) -> list[WindowedFeature]:
        return self._named.card_features

    @property
    def built_in(self) -> FeatureSet:
        """The features whose entities need no declaration."""
        declared = {each.name for each in self._named.windowed if each.entity not in BUILT_IN}
        return FeatureSet(tuple(name for name in self.names if name not in declared), BUILT_IN)

    @cached_property
    def names(self) -> list[str]:
        named = self._named
        windowed = named.card_features + named.label_features + named.entity_features
        return named.transaction_features + [feature.name for feature in windowed]

    @cached_property
    def horizon_ms(self) -> int:
        return self._named.horizon_ms

    @property
    def retention_ms(self) -> int:
        return self.horizon_ms + self.lateness.ms

    def with_features(self, names: list[str]) -> "FeaturePolicy":
        """Returns a copy of these settings that computes only the named features."""
        return FeaturePolicy.model_validate(self.model_dump() | {"base": tuple(names), "extra": ()})

    @cached_property
    def _named(self) -> FeatureSet:
        return FeatureSet(tuple(dict.fromkeys(self.base + self.extra)), BUILT_IN)
