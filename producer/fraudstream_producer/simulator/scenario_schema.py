"""The schema of a scenario, which a TOML file follows too. Days count from the stream's first."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator
from pydantic import Field, field_validator, model_validator

from fraudstream_producer.simulator.fraud import USUAL_PATTERNS
from fraudstream_producer.simulator.world import START_MS
from fraudstream_schemas.columns import TEXT_FIELDS, TIME, Array, times_ms, with_column
from fraudstream_schemas.config import SettingsGroup
from fraudstream_schemas.time import DAY_MS, Duration

_MAX_CARD_DAYS = 20_000_000
_Hour = Annotated[float, Field(ge=0, le=24)]


class Pattern(SettingsGroup):
    """Describes an incident: about so many `payments` on each of its cards, about `gap` apart."""

    # The mean number of cards, and the mean time from one to the next. Some incidents are faster than others.
    cards: float = Field(default=1, ge=1, le=1_000)
    card_gap: Duration = Duration("1h")
    payments: float = Field(default=3, ge=1, le=100)
    gap: Duration = Duration("1h")
    # When it begins. Without `hours`, when people usually pay.
    hours: tuple[_Hour, _Hour] | None = None
    # The median amount, as a multiple of the stream's median, of the card's, or of the stream's 95th percentile.
    amount: float = Field(default=1, gt=0, le=1_000)
    amount_of: Literal["median", "card", "top"] = "median"
    amount_spread: float = Field(default=0.3, ge=0, le=2)
    # Where the stream has no such category or channel, any merchant will do.
    category: str | None = None
    channel: str | None = None
    merchants: Literal["any", "one", "familiar"] = "any"
    own_device: bool = True
    # Without their own, the cards share one device, unless it is changed after so many of them.
    cards_per_device: int | None = Field(default=None, ge=1)


# New kinds of fraud, which can be planted in any stream.
PATTERNS = {
    # Holders are talked into buying gift cards: on their own device, by day, and hours apart.
    "gift-cards": Pattern(gap=Duration("7h"), amount=2.2, amount_spread=0.35, category="digital", channel="online"),
    # Copied cards are used for ordinary amounts while their holders sleep.
    "night-shift": Pattern(payments=4, gap=Duration("40m"), hours=(0, 3), amount=1.2, amount_of="card"),
    # Thieves who have learnt what gets stopped stay just short of a large amount, and take their time.
    "just-under": Pattern(payments=4, gap=Duration("9h"), amount=0.9, amount_of="top", amount_spread=0.03),
    # A thief empties a card at one till, in a few minutes and in sums that are each unremarkable.
    "split-purchase": Pattern(gap=Duration("4m"), amount=1.8, amount_spread=0.1, merchants="one"),
    # Stolen shop accounts are used in the small hours, from a strange device, where the holder already shops.
    "account-takeover": Pattern(
        payments=2, hours=(3, 6), amount=2.0, amount_of="card", merchants="familiar", own_device=False
    ),
    # A script tries a list of stolen cards on one web shop's cheap goods, and poses as a new device for each.
    "card-testing": Pattern(
        cards=25,
        card_gap=Duration("90s"),
        payments=1.3,
        gap=Duration("30s"),
        hours=(0, 24),
        amount=0.3,
        amount_spread=0.7,
        channel="online",
        merchants="one",
        own_device=False,
        cards_per_device=1,
    ),
    # Each phone of a farm works through stolen cards for some days, with an ordinary purchase or two on each.
    "device-farm": Pattern(
        cards=15,
        card_gap=Duration("4h"),
        payments=1.5,
        gap=Duration("40m"),
        amount=1.3,
        amount_spread=0.7,
        channel="online",
        own_device=False,
    ),
}
# Genuine behaviour that looks like fraud on a merchant or a device.
LOOKALIKES = {
    # A sale or a release of tickets draws a crowd to one web shop.
    "flash-sale": Pattern(
        cards=25,
        card_gap=Duration("3m"),
        payments=1.1,
        gap=Duration("2m"),
        merchants="one",
        amount_spread=0.7,
        channel="online",
    ),
    # A household's cards take turns on one tablet for some weeks.
    "household": Pattern(
        cards=3,
        card_gap=Duration("1d"),
        payments=8,
        gap=Duration("4d"),
        own_device=False,
        amount_spread=0.7,
        channel="online",
    ),
    # Strangers pay at the computer of a hotel, a library or a travel agent.
    "public-computer": Pattern(
        cards=25, card_gap=Duration("16h"), payments=1.2, own_device=False, amount_spread=0.7, channel="online"
    ),
}


class Span(SettingsGroup):
    """A period of a scenario. Without `days`, it lasts to the end."""

    from_day: float = Field(default=0, ge=0, le=10_000)
    days: float | None = Field(default=None, gt=0, le=10_000)

    def covers(self, times: Array, first_ms: int) -> Array:
        elapsed = (times - first_ms) / DAY_MS - self.from_day
        return (elapsed >= 0) & (elapsed < (self.days or np.inf))

    def _overwrite(self, rows: pa.RecordBatch, first_ms: int, field: str, values: pa.Array) -> pa.RecordBatch:
        return with_column(rows, field, pc.if_else(self.covers(times_ms(rows), first_ms), values, rows[field]))


class Incidents(Span):
    """A pattern of which `incidents` begin each day for every 10,000 cards, once `ramp_days` have passed."""

    NAMED: ClassVar[Mapping[str, Any]] = LOOKALIKES
    pattern: str | Pattern
    incidents: float = Field(ge=0, le=1_000)
    ramp_days: float = Field(default=0, ge=0)
    # It comes back this often, for `days` each time.
    every_days: float | None = Field(default=None, gt=0)

    @field_validator("pattern", mode="before")
    @classmethod
    def _known(cls, pattern: Any) -> Any:
        if isinstance(pattern, str) and pattern not in cls.NAMED:
            raise ValueError(f"there is no pattern {pattern!r}; choose from {', '.join(cls.NAMED)}")
        return Pattern.model_validate(pattern) if isinstance(pattern, dict) else pattern

    def incident_days(self, rng: Generator, cards: int, stream_days: int) -> Array:
        days = np.arange(int(self.from_day), stream_days)
        elapsed = days - int(self.from_day)
        active = (elapsed % self.every_days if self.every_days else elapsed) < (self.days or np.inf)
        strength = active * np.minimum(1, (elapsed + 1) / (self.ramp_days or 1))
        return np.repeat(days, rng.poisson(self.incidents * cards / 10_000 * strength))


class Fraud(Incidents):
    NAMED: ClassVar[Mapping[str, Any]] = PATTERNS | USUAL_PATTERNS

    @property
    def usual(self) -> bool:
        """Whether it is the simulator's background fraud, which cannot be planted in another stream."""
        return self.pattern in USUAL_PATTERNS


class Holiday(Span):
    """A period of more frequent genuine payments, with the extra ones larger and at new merchants."""

    more_payments: float = Field(default=0.7, ge=0, le=5)
    times_amount: float = Field(default=2.0, gt=0, le=100)


class BrokenField(Span):
    """The field is multiplied by `times`, or without that goes missing."""

    field: str
    times: float | None = Field(default=None, ge=-1e4, le=1e4)

    @model_validator(mode="after")
    def _can_break(self) -> Self:
        fields = ("amount",) if self.times is not None else (*TEXT_FIELDS[1:], "lat", "lon", "attributes")
        if self.field not in fields:
            raise ValueError(f"{'without' if self.times is None else 'with'} `times`, choose from {', '.join(fields)}")
        return self

    def apply(self, rows: pa.RecordBatch, first_ms: int) -> pa.RecordBatch:
        column, factor = rows[self.field], self.times
        broken = pa.nulls(len(rows), column.type) if factor is None else pc.round(pc.multiply(column, factor), 2)
        return self._overwrite(rows, first_ms, self.field, broken)


class LabelFault(Span):
    """The labels of these days' payments come after `delay`, or without that never."""

    delay: Duration | None = None

    def apply(self, rows: pa.RecordBatch, first_ms: int) -> pa.RecordBatch:
        if self.delay is None:
            return self._overwrite(rows, first_ms, "is_fraud", pa.nulls(len(rows), pa.bool_()))
        labelled = pc.or_(rows["is_fraud"].fill_null(False), rows["reported_at"].is_valid())
        reported_at = pc.if_else(labelled, pa.array(times_ms(rows) + self.delay.ms, TIME), None)
        return self._overwrite(rows, first_ms, "reported_at", reported_at)


USUAL_FRAUD = (
    Fraud(pattern="stolen-cards", incidents=9),
    Fraud(pattern="tiny-charges", incidents=4),
    Fraud(pattern="compromised-merchants", incidents=0.3),
)
USUAL_LOOKALIKES = (
    Incidents(pattern="flash-sale", incidents=3),
    Incidents(pattern="household", incidents=10),
    Incidents(pattern="public-computer", incidents=2),
)


class Scenario(SettingsGroup):
    name: str
    cards: int = Field(default=2_000, ge=1)
    days: int = Field(default=180, ge=1, le=700)
    seed: int = Field(default=0, ge=0)
    # When a rehearsal trains its first model.
    live_from_day: int = Field(default=60, ge=1)
    fraud: tuple[Fraud, ...] = USUAL_FRAUD
    # Only the simulator adds these, since a real stream has its own.
    lookalikes: tuple[Incidents, ...] = ()
    holidays: tuple[Holiday, ...] = ()
    broken: tuple[BrokenField, ...] = ()
    labels: tuple[LabelFault, ...] = ()

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        if self.cards * self.days > _MAX_CARD_DAYS:
            raise ValueError(f"cards times days may be {_MAX_CARD_DAYS:,} at most")
        return self

    @property
    def onset_day(self) -> float | None:
        """The first day of any new fraud, holiday, broken field or label fault, or None."""
        new_fraud = (fraud for fraud in self.fraud if fraud.from_day or not fraud.usual)
        return min((span.from_day for span in (*new_fraud, *self.holidays, *self.broken, *self.labels)), default=None)

    @property
    def onset_ms(self) -> int | None:
        """The time of `onset_day` in a simulated stream."""
        return None if self.onset_day is None else START_MS + int(self.onset_day * DAY_MS)

    def without_faults(self) -> "Scenario":
        """Returns the scenario without broken fields and label faults, so with true amounts and labels."""
        return self.model_copy(update={"broken": (), "labels": ()})

    def fitted_to(self, days: int) -> "Scenario":
        """Scales the scenario to a stream of so many days, so that each event begins at the same share of it."""
        stretch = days / self.days
        moved = {
            group: tuple(span.model_copy(update={"from_day": span.from_day * stretch}) for span in getattr(self, group))
            for group in ("fraud", "holidays", "broken", "labels")
        }
        live_from_day = max(1, int(self.live_from_day * stretch))
        return self.model_copy(update=moved | {"days": days, "live_from_day": live_from_day})
