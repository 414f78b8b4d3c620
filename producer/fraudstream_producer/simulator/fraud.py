"""The simulated market's usual fraud. Each kind takes the days on which incidents begin, and returns payments."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from fraudstream_producer.simulator.world import START_MS, Payments, World
from fraudstream_schemas.columns import Array
from fraudstream_schemas.time import DAY_MS, HOUR_MS, MINUTE_MS

_Pattern = Callable[[Generator, World, Payments, Array], Payments]


def payment_bursts(rng: Generator, starts: Array, mean_length: float, mean_gap_ms: float) -> tuple[Array, Array]:
    """Draws a burst of payments from each start. Returns each payment's incident number and time."""
    lengths = 1 + rng.poisson(mean_length - 1, len(starts))
    incident = np.repeat(np.arange(len(starts)), lengths)
    elapsed = np.cumsum(rng.exponential(mean_gap_ms, len(incident)))
    return incident, starts[incident] + (elapsed - elapsed[(np.cumsum(lengths) - lengths)[incident]]).astype(int)


def _any_hour(rng: Generator, days: Array) -> Array:
    return START_MS + days * DAY_MS + rng.integers(0, DAY_MS, len(days))


def stolen_cards(rng: Generator, world: World, _genuine: Payments, days: Array) -> Payments:
    """Simulates stolen cards: a few hours of large payments, in the shops of one town and online."""
    incident, times = payment_bursts(rng, _any_hour(rng, days), 5, 35 * MINUTE_MS)
    cards = rng.integers(0, world.cards, len(days))
    towns = np.where(rng.random(len(days)) < 0.5, world.home_town[cards], world.random_towns(rng, len(days)))
    resellable = world.merchants_of(rng, len(times), "electronics", "clothing", "travel", online=True)
    merchants = np.where(rng.random(len(times)) < 0.45, resellable, world.shops_in(rng, towns[incident]))
    amounts = world.usual_amounts(rng, cards[incident], merchants) * rng.lognormal(0.9, 0.4, len(times))
    return Payments(times, cards[incident], merchants, amounts, world.new_devices(rng, len(days))[incident])


def tiny_charges(rng: Generator, world: World, _genuine: Payments, days: Array) -> Payments:
    """Simulates card testing: a burst of very small online charges from a new device."""
    incident, times = payment_bursts(rng, _any_hour(rng, days), 7, 3 * MINUTE_MS)
    cards = rng.integers(0, world.cards, len(days))[incident]
    merchants = world.merchants_of(rng, len(times), "digital", "transport", online=True)
    devices = world.new_devices(rng, len(days))[incident]
    return Payments(times, cards, merchants, rng.lognormal(0.3, 0.7, len(times)), devices)


def compromised_merchants(rng: Generator, world: World, genuine: Payments, days: Array) -> Payments:
    """For some weeks a merchant's terminal bills its own customers again, for ordinary amounts."""
    merchants = genuine.merchant[rng.integers(0, len(genuine), len(days))]
    begins, ends = np.zeros((2, world.merchants), np.int64)
    begins[merchants] = START_MS + days * DAY_MS
    ends[merchants] = begins[merchants] + rng.integers(12, 40, len(days)) * DAY_MS
    exposed = (genuine.time_ms >= begins[genuine.merchant]) & (genuine.time_ms < ends[genuine.merchant])
    victims = genuine[exposed & (rng.random(len(genuine)) < 0.4)]
    times = victims.time_ms + rng.integers(HOUR_MS, 3 * DAY_MS, len(victims))
    amounts = world.usual_amounts(rng, victims.card, victims.merchant)
    return Payments(times, victims.card, victims.merchant, amounts, victims.device)


USUAL_PATTERNS: dict[str, _Pattern] = {
    "stolen-cards": stolen_cards,
    "tiny-charges": tiny_charges,
    "compromised-merchants": compromised_merchants,
}
