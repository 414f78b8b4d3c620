"""Adds payments to a stream, made from the cards and merchants that it already has."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from fraudstream_core.hashing import fingerprints
from fraudstream_producer.simulator.fraud import payment_bursts
from fraudstream_producer.simulator.scenario_schema import Fraud, Holiday, Incidents, Pattern
from fraudstream_schemas.columns import PURCHASE, ROWS, TIME, Array, is_declined, kind_codes, times_ms, to_numpy
from fraudstream_schemas.errors import BadFile
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start

# Begins the id of every planted fraud, so that a rehearsal can tell it from the stream's own.
PLANTED = "planted-"
# The standard deviation of the logarithm of an incident's pace.
_PACE_SPREAD = 0.8


class Planter:
    """Makes new payments from a stream's genuine ones, taking the card from one and the merchant from another."""

    def __init__(self, rows: pa.RecordBatch) -> None:
        self._first_ms, self._last_ms = day_start(times_ms(rows)[0]), int(times_ms(rows)[-1])
        purchases = (kind_codes(rows) == PURCHASE) & ~is_declined(rows) & (to_numpy(rows["amount"]) > 0)
        self._rows = rows.filter(purchases & ~to_numpy(rows["is_fraud"].fill_null(False)))
        if not len(self._rows):
            raise BadFile("A scenario needs genuine payments to build on, and the stream has none")
        self._times, self._amounts = times_ms(self._rows), to_numpy(self._rows["amount"])
        cards = fingerprints(pc.coalesce(self._rows["card_id"], self._rows["transaction_id"]))
        _, self._card, self._payments = np.unique(cards, return_inverse=True, return_counts=True)

    def incidents(self, rng: Generator, incidents: Incidents, number: int) -> pa.RecordBatch:
        pattern = incidents.NAMED[incidents.pattern] if isinstance(incidents.pattern, str) else incidents.pattern
        days = incidents.incident_days(rng, len(self._payments), (self._last_ms - self._first_ms) // DAY_MS + 1)
        time_of_day = rng.choice(self._times, len(days)) % DAY_MS
        if pattern.hours:
            first, last = pattern.hours
            hours = (first + rng.random(len(days)) * ((last - first) % 24 or 24)) % 24
            time_of_day = (hours * HOUR_MS).astype(np.int64)
        starts = self._first_ms + days * DAY_MS + time_of_day
        incident, starts = _card_starts(rng, pattern, starts)
        card, times = payment_bursts(rng, starts, pattern.payments, pattern.gap.ms)
        # Cards that were in use at about that time.
        victims = (np.searchsorted(self._times, starts) - rng.integers(1, 2_000, len(starts))).clip(0)[card]
        shops = self._shops(rng, pattern, victims, incident[card])
        amounts = pattern.amount * self._typical(pattern, victims) * rng.lognormal(0, pattern.amount_spread, len(times))
        is_fraud = isinstance(incidents, Fraud)
        name = f"{PLANTED if is_fraud else 'lookalike-'}{number}"
        turn = np.arange(len(incident)) - np.searchsorted(incident, incident)
        device = np.cumsum(turn % (pattern.cards_per_device or len(turn) + 1) == 0) - 1
        devices = self._own_devices(victims) if pattern.own_device else serial_ids(f"{name}-device", device[card])
        return self._new_rows(name, times, amounts, victims, shops, devices, is_fraud)

    def holiday(self, rng: Generator, holiday: Holiday, number: int) -> pa.RecordBatch:
        during = np.flatnonzero(holiday.covers(self._times, self._first_ms))
        buyers = np.repeat(during, rng.poisson(holiday.more_payments, len(during)))
        times = self._times[buyers] + rng.integers(0, 6 * HOUR_MS, len(buyers))
        shops = self._nearby(rng, buyers)
        amounts = self._amounts[shops] * holiday.times_amount
        return self._new_rows(f"holiday-{number}", times, amounts, buyers, shops, self._own_devices(buyers), False)

    def _shops(self, rng: Generator, pattern: Pattern, victims: Array, incident: Array) -> Array:
        if pattern.merchants == "familiar":
            by_card, firsts = np.argsort(self._card, kind="stable"), np.cumsum(self._payments) - self._payments
            cards = self._card[victims]
            return by_card[firsts[cards] + rng.integers(0, self._payments[cards])]
        eligible = np.ones(len(self._rows), bool)
        for field, wanted in (("category", pattern.category), ("channel", pattern.channel)):
            if wanted and (both := eligible & to_numpy(pc.equal(self._rows[field], wanted).fill_null(False))).any():
                eligible = both
        shops = self._nearby(rng, victims) if eligible.all() else rng.choice(np.flatnonzero(eligible), len(incident))
        return shops[np.searchsorted(incident, incident)] if pattern.merchants == "one" else shops

    def _nearby(self, rng: Generator, rows: Array) -> Array:
        """Picks for each row another payment at a similar latitude, or any payment if the stream has no locations."""
        latitudes = to_numpy(self._rows["lat"])
        order = np.lexsort((rng.random(len(latitudes)), latitudes))
        reach = len(order) // 50 + 1
        return order[(np.argsort(order)[rows] + rng.integers(-reach, reach + 1, len(rows))).clip(0, len(order) - 1)]

    def _typical(self, pattern: Pattern, victims: Array) -> Array:
        if pattern.amount_of == "card":
            return np.exp(np.bincount(self._card, np.log(self._amounts)) / self._payments)[self._card[victims]]
        return np.full(len(victims), np.quantile(self._amounts, 0.95 if pattern.amount_of == "top" else 0.5))

    def _own_devices(self, rows: Array) -> pa.Array:
        """The device of each card's last payment that names one."""
        with_device = np.flatnonzero(to_numpy(self._rows["device_id"].is_valid()))
        last = np.zeros(len(self._payments), np.int64)
        np.maximum.at(last, self._card[with_device], with_device)
        return self._rows["device_id"].take(last[self._card[rows]])

    def _new_rows(
        self, name: str, times: Array, amounts: Array, holders: Array, shops: Array, devices: pa.Array, is_fraud: bool
    ) -> pa.RecordBatch:
        rows = self._rows.take(shops)
        columns = dict(zip(ROWS.names, rows.columns, strict=True)) | {
            "transaction_id": serial_ids(name, np.arange(len(times))),
            "event_time": pa.array(times, TIME),
            "amount": np.maximum(amounts, 0.01).round(2),
            **{field: self._rows[field].take(holders) for field in ("card_id", "bin", "texts")},
            "original_id": pa.nulls(len(times), pa.string()),
            "device_id": pc.if_else(rows["device_id"].is_valid(), devices, None),
            "is_fraud": np.full(len(times), is_fraud),
            "reported_at": pa.nulls(len(times), TIME),
        }
        return pa.record_batch(list(columns.values()), schema=ROWS).filter(times <= self._last_ms)


def _card_starts(rng: Generator, pattern: Pattern, starts: Array) -> tuple[Array, Array]:
    """Draws the cards of incidents that begin at these times. Returns each card's incident and starting time."""
    if pattern.cards == 1:
        return np.arange(len(starts)), starts
    incident, times = payment_bursts(rng, starts, pattern.cards, pattern.card_gap.ms)
    slowness = rng.lognormal(-(_PACE_SPREAD**2) / 2, _PACE_SPREAD, len(starts))[incident]
    return incident, starts[incident] + ((times - starts[incident]) * slowness).astype(np.int64)


def serial_ids(prefix: str, serials: Array | pa.Array) -> pa.Array:
    return pc.binary_join_element_wise(prefix, pc.cast(serials, pa.string()), "-")
