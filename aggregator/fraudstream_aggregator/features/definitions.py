"""Names every feature, and holds the `[features]` settings. A windowed feature is named `ENTITY_MEASURE_WINDOW`.

To add a measure, add it to `CardMeasure` here, compute it in `windows._measure`, and give it words in the scorer's
`explain/wording.py`. A `MerchantMeasure` is computed in `merchants._build_table` instead.
"""

from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property

from pydantic import Field, field_validator

from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.control import MAX_MERCHANT_WINDOW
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


class MerchantMeasure(IntEnum):
    """What can be measured over a window of a merchant's labelled payments."""

    COUNT = auto()
    FRAUD_COUNT = auto()
    FRAUD_RATE = auto()
    FRAUD_RUN = auto()
    RUN_DAYS = auto()
    DAYS_SINCE_FRAUD = auto()
    DAYS_SINCE_GENUINE = auto()


_MEASURES: dict[str, type[CardMeasure | MerchantMeasure]] = {"card": CardMeasure, "merchant": MerchantMeasure}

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
    measure: CardMeasure | MerchantMeasure
    window: Duration

    @classmethod
    def parse(cls, name: str) -> "WindowedFeature":
        entity, _, rest = name.partition("_")
        measure, _, window = rest.rpartition("_")
        if entity not in _MEASURES:
            raise ValueError(f"{name!r} is no feature; a name is like card_count_15m or merchant_count_7d")
        measures = _MEASURES[entity].__members__
        if measure.upper() not in measures:
            raise ValueError(f"{name!r} has no known measure; choose from {', '.join(measures).lower()}")
        feature = cls(name, measures[measure.upper()], Duration(window))
        if feature.window.ms == 0:
            raise ValueError(f"{name!r} has an empty window")
        if entity == "merchant" and (feature.window.ms % DAY_MS or feature.window.ms > MAX_MERCHANT_WINDOW.ms):
            raise ValueError(f"{name!r} needs a window of whole days, up to {MAX_MERCHANT_WINDOW}")
        return feature

    @property
    def needs_usual(self) -> bool:
        return isinstance(self.measure, CardMeasure) and self.measure in _NEEDS_USUAL

    @property
    def is_money(self) -> bool:
        return isinstance(self.measure, CardMeasure) and self.measure in _MONEY

    @property
    def reach_ms(self) -> int:
        """Returns how far back the feature looks."""
        return max(self.window.ms, USUAL_WINDOW.ms if self.needs_usual else 0)


class FeaturePolicy(SettingsGroup):
    """The `[features]` settings: which features are computed, and how much history a card keeps."""

    base: tuple[str, ...] = DEFAULT_FEATURES
    extra: tuple[str, ...] = ()
    lateness: Duration = Duration("2d")
    max_card_events: int = Field(default=5_000, ge=1, le=CARD_EVENTS_LIMIT)

    @field_validator("base", "extra")
    @classmethod
    def _must_parse(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if name not in TRANSACTION_FEATURES:
                WindowedFeature.parse(name)
        return names

    @cached_property
    def transaction_features(self) -> list[str]:
        return [name for name in TRANSACTION_FEATURES if name in self.base + self.extra]

    @cached_property
    def card_features(self) -> list[WindowedFeature]:
        return self._parsed("card_")

    @cached_property
    def merchant_features(self) -> list[WindowedFeature]:
        return self._parsed("merchant_")

    @cached_property
    def names(self) -> list[str]:
        return self.transaction_features + [feature.name for feature in self.card_features + self.merchant_features]

    @cached_property
    def horizon_ms(self) -> int:
        """Returns the longest card window, and at least the day that the card figures in Redis cover."""
        return max([DAY_MS, *(feature.reach_ms for feature in self.card_features)])

    @property
    def retention_ms(self) -> int:
        return self.horizon_ms + self.lateness.ms

    def with_features(self, names: list[str]) -> "FeaturePolicy":
        """Returns a copy of these settings that computes only the named features."""
        return FeaturePolicy.model_validate(self.model_dump() | {"base": tuple(names), "extra": ()})

    def _parsed(self, prefix: str) -> list[WindowedFeature]:
        names = dict.fromkeys(self.base + self.extra)
        return [WindowedFeature.parse(name) for name in names if name.startswith(prefix)]
