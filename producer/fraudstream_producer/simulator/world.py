"""The cards and merchants of a simulation, and the payments that they make."""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS

# Monday 2025-01-06. A simulated stream lies in the past, since a future time is a dead letter.
START_MS = 1_736_121_600_000


class Category(NamedTuple):
    name: str
    share: float
    median_amount: float
    online_share: float


CATEGORIES = (
    Category("grocery", 0.26, 32, 0.05),
    Category("dining", 0.18, 21, 0.15),
    Category("transport", 0.11, 6, 0.3),
    Category("fuel", 0.09, 48, 0.0),
    Category("clothing", 0.08, 55, 0.45),
    Category("digital", 0.08, 7, 1.0),
    Category("health", 0.06, 24, 0.1),
    Category("home", 0.05, 70, 0.35),
    Category("entertainment", 0.04, 30, 0.6),
    Category("electronics", 0.03, 160, 0.6),
    Category("travel", 0.02, 240, 0.85),
)
# Country, currency, latitude, longitude. The first is where the cards are from.
COUNTRIES = (
    ("FR", "EUR", 47.0, 2.5),
    ("ES", "EUR", 40.3, -3.7),
    ("DE", "EUR", 51.0, 10.0),
    ("GB", "GBP", 52.5, -1.5),
    ("US", "USD", 39.0, -90.0),
)
_TOWNS, _HOME_TOWNS = 30, 18
_FAVOURITES = 14
_HOUR_WEIGHTS = np.array([3, 2, 1, 1, 1, 2, 5, 12, 20, 22, 24, 28, 36, 32, 25, 24, 27, 34, 36, 30, 22, 15, 10, 6.0])
_WEEKDAY_WEIGHTS = np.array([0.9, 0.92, 0.97, 1.0, 1.15, 1.28, 0.78])


@dataclass(frozen=True)
class Payments:
    """Columns of equal length. `device` counts only at an online merchant."""

    time_ms: Array
    card: Array
    merchant: Array
    amount: Array
    device: Array

    def __len__(self) -> int:
        return len(self.time_ms)

    def __getitem__(self, rows: Array) -> "Payments":
        return Payments(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def concat(cls, parts: list["Payments"]) -> "Payments":
        return cls(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(cls)))


class World:
    def __init__(self, rng: Generator, cards: int, days: int) -> None:
        self.cards, self.days = cards, days
        self.merchants = merchants = max(10 * _TOWNS, cards // 2)
        town_country = np.r_[np.zeros(_HOME_TOWNS, int), rng.integers(1, len(COUNTRIES), _TOWNS - _HOME_TOWNS)]
        town_location = np.array([country[2:] for country in COUNTRIES])[town_country] + rng.normal(0, 1.4, (_TOWNS, 2))

        self.category = rng.choice(len(CATEGORIES), merchants, p=[category.share for category in CATEGORIES])
        self.online = rng.random(merchants) < np.array([c.online_share for c in CATEGORIES])[self.category]
        self.town = np.arange(merchants) % _TOWNS
        self.country = town_country[self.town]
        self.location = town_location[self.town] + rng.normal(0, 0.04, (merchants, 2))
        self.price = np.array([c.median_amount for c in CATEGORIES])[self.category] * rng.lognormal(0, 0.3, merchants)

        self.home_town = rng.integers(0, _HOME_TOWNS, cards)
        self.payments_a_day = rng.gamma(3, 0.6, cards)
        self.wealth = rng.lognormal(0, 0.4, cards)
        self.hour_shift = rng.normal(0, 1.3, cards)
        self.favourites = self.shops_in(rng, np.repeat(self.home_town, _FAVOURITES)).reshape(cards, _FAVOURITES)

    def shops_in(self, rng: Generator, towns: Array) -> Array:
        return towns + _TOWNS * rng.integers(0, self.merchants // _TOWNS, len(towns))

    def random_towns(self, rng: Generator, count: int) -> Array:
        return rng.integers(0, _TOWNS, count)

    def merchants_of(self, rng: Generator, count: int, *categories: str, online: bool | None = None) -> Array:
        wanted = [number for number, c in enumerate(CATEGORIES) if c.name in categories or not categories]
        eligible = np.isin(self.category, wanted) & (self.online == online if online is not None else True)
        return rng.choice(np.flatnonzero(eligible if eligible.any() else np.ones_like(eligible)), count)

    def usual_amounts(self, rng: Generator, cards: Array, merchants: Array) -> Array:
        return self.price[merchants] * self.wealth[cards] * rng.lognormal(0, 0.55, len(cards))

    def waking_times(self, rng: Generator, cards: Array, days: Array) -> Array:
        hours = rng.choice(24, len(cards), p=_HOUR_WEIGHTS / _HOUR_WEIGHTS.sum()) + rng.random(len(cards))
        return START_MS + days * DAY_MS + ((hours + self.hour_shift[cards]) % 24 * HOUR_MS).astype(np.int64)

    def genuine(self, rng: Generator) -> Payments:
        """Draws the genuine payments: habits, and the trips, sprees and new devices that can look like fraud."""
        cards = np.repeat(np.arange(self.cards), rng.poisson(self.payments_a_day * self.days))
        weights = _WEEKDAY_WEIGHTS[np.arange(self.days) % 7]
        days = rng.choice(self.days, len(cards), p=weights / weights.sum())
        merchants = self.favourites[cards, (rng.random(len(cards)) ** 2 * _FAVOURITES).astype(int)]

        on_trip = (days + rng.integers(0, 120, self.cards)[cards]) % 120 < 4
        towns = np.where(on_trip, self.random_towns(rng, self.cards)[cards], self.home_town[cards])
        draw = rng.random(len(cards))
        merchants = np.where(on_trip | (draw < 0.15), self.shops_in(rng, towns), merchants)
        merchants = np.where(draw > 0.93, self.merchants_of(rng, len(cards), online=True), merchants)
        times = self.waking_times(rng, cards, days)

        sprees = np.repeat(rng.integers(0, len(cards), len(cards) // 80), 3)
        times = np.r_[times, times[sprees] + rng.integers(0, 2 * HOUR_MS, len(sprees))]
        cards, merchants = np.r_[cards, cards[sprees]], np.r_[merchants, self.shops_in(rng, towns[sprees])]
        devices = np.where(rng.random(len(cards)) < 0.05, self.new_devices(rng, len(cards)), cards)
        return Payments(times, cards, merchants, self.usual_amounts(rng, cards, merchants), devices)

    def new_devices(self, rng: Generator, count: int) -> Array:
        return self.cards + rng.integers(0, 10**8, count)
