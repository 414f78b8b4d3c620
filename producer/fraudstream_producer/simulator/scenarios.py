"""The built-in scenarios, and the functions that turn a scenario into a stream."""

import tomllib
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import ValidationError

from fraudstream_producer.simulator.fraud import USUAL_PATTERNS
from fraudstream_producer.simulator.planting import Planter, serial_ids
from fraudstream_producer.simulator.scenario_schema import (
    USUAL_FRAUD,
    USUAL_LOOKALIKES,
    BrokenField,
    Fraud,
    Holiday,
    Incidents,
    LabelFault,
    Scenario,
)
from fraudstream_producer.simulator.world import CATEGORIES, COUNTRIES, START_MS, Payments, World
from fraudstream_producer.stream import Stream
from fraudstream_schemas.columns import ROWS, TIME, Array, batch_with_nulls
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import DAY_MS, Duration, day_start

__all__ = ["SCENARIOS", "Fraud", "Scenario", "apply_scenario", "scenario_named", "simulate"]


def _new_fraud(name: str, fraud: Fraud, days: int = 130, lookalikes: tuple[Incidents, ...] = ()) -> Scenario:
    return Scenario(name=name, days=days, live_from_day=60, fraud=(*USUAL_FRAUD, fraud), lookalikes=lookalikes)


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario(name="steady", cards=1_500, days=365, live_from_day=60),
        _new_fraud("new-fraud", Fraud(pattern="gift-cards", incidents=25, from_day=80), days=120),
        _new_fraud("gradual-fraud", Fraud(pattern="night-shift", incidents=25, from_day=80, ramp_days=30), days=150),
        _new_fraud(
            "recurring-fraud", Fraud(pattern="night-shift", incidents=25, from_day=80, days=14, every_days=45), days=200
        ),
        _new_fraud("under-threshold", Fraud(pattern="just-under", incidents=25, from_day=80)),
        *(
            _new_fraud(name, Fraud(pattern=name, incidents=incidents, from_day=80), 180, USUAL_LOOKALIKES)
            for name, incidents in (("card-testing", 2.5), ("device-farm", 3.5))
        ),
        Scenario(name="holiday", days=150, live_from_day=60, holidays=(Holiday(from_day=80, days=14),)),
        *(
            Scenario(name=name, days=150, live_from_day=60, broken=(broken,))
            for name, broken in (
                ("amounts-in-cents", BrokenField(field="amount", times=100, from_day=80.6, days=6)),
                ("missing-field", BrokenField(field="merchant_id", from_day=80.6, days=6)),
            )
        ),
        *(
            Scenario(name=name, days=150, live_from_day=60, labels=(LabelFault(from_day=75, days=20, delay=delay),))
            for name, delay in (("late-labels", Duration("25d")), ("missing-labels", None))
        ),
    )
}


def scenario_named(name: str) -> Scenario:
    """Returns one of `SCENARIOS`, or reads a scenario from the path of a TOML file."""
    if name in SCENARIOS:
        return SCENARIOS[name]
    if not name.endswith(".toml"):
        raise BadSetting(f"There is no scenario {name!r}; give a .toml file, or choose from {', '.join(SCENARIOS)}")
    try:
        written = Scenario.model_validate({"name": Path(name).stem} | tomllib.loads(Path(name).read_text("utf-8")))
    except (OSError, tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BadSetting(f"Cannot read {name}: {error}") from error
    except ValidationError as error:
        path, why = (first := error.errors()[0])["loc"], first["msg"].removeprefix("Value error, ")
        raise BadSetting(f"Bad scenario {name}: {'.'.join(map(str, path))}{': ' if path else ''}{why}") from error
    if any(fraud.usual for fraud in written.fraud):
        return written
    return written.model_copy(update={"fraud": (*USUAL_FRAUD, *written.fraud)})


def simulate(scenario: Scenario) -> Stream:
    # A generator for each part, so that adding a kind of fraud leaves the rest as it was.
    rng, *fraud_rngs = np.random.default_rng(scenario.seed).spawn(1 + len(scenario.fraud))
    world = World(rng, scenario.cards, scenario.days)
    parts = [genuine := world.genuine(rng)]
    for fraud, fraud_rng in zip(scenario.fraud, fraud_rngs, strict=True):
        if fraud.usual:
            days = fraud.incident_days(fraud_rng, scenario.cards, scenario.days)
            parts.append(USUAL_PATTERNS[str(fraud.pattern)](fraud_rng, world, genuine, days))
    payments = Payments.concat(parts)
    order = np.argsort(payments.time_ms, kind="stable")
    order = order[payments.time_ms[order] < START_MS + scenario.days * DAY_MS]
    rows = _rows(scenario, world, payments[order], is_fraud=order >= len(genuine))
    if scenario.lookalikes:
        planter, rngs = Planter(rows), np.random.default_rng([scenario.seed, 3]).spawn(len(scenario.lookalikes))
        rows = pa.concat_batches([rows, *map(planter.incidents, rngs, scenario.lookalikes, count())])
    return apply_scenario(scenario, Stream.of(scenario.name, rows))


def apply_scenario(scenario: Scenario, stream: Stream) -> Stream:
    """Adds the scenario's new fraud, holidays and faults to a stream, whose first day is day 0."""
    if scenario.onset_day is None:
        return stream
    parts, first_ms = [stream.whole()], day_start(stream.times[0])
    planter = Planter(parts[0])
    for number, fraud in enumerate(each for each in scenario.fraud if not each.usual):
        parts.append(planter.incidents(np.random.default_rng([scenario.seed, 1, number]), fraud, number))
    for number, holiday in enumerate(scenario.holidays):
        parts.append(planter.holiday(np.random.default_rng([scenario.seed, 2, number]), holiday, number))
    rows = pa.concat_batches(parts)
    for fault in scenario.broken + scenario.labels:
        rows = fault.apply(rows, first_ms)
    laid = Stream.of(stream.name, rows)
    return replace(stream, times=laid.times, batches=laid.batches, labelled=laid.labelled)


def _rows(scenario: Scenario, world: World, payments: Payments, is_fraud: Array) -> pa.RecordBatch:
    online, country = world.online[payments.merchant], world.country[payments.merchant]
    location = world.location[payments.merchant].round(4)
    columns = {
        "transaction_id": serial_ids(f"t{scenario.seed}", np.arange(len(payments))),
        "event_time": pa.array(payments.time_ms, TIME),
        "amount": np.maximum(payments.amount, 0.01).round(2),
        "card_id": serial_ids("c", payments.card),
        "merchant_id": serial_ids("m", payments.merchant),
        "category": pa.array([category.name for category in CATEGORIES]).take(world.category[payments.merchant]),
        "channel": pc.if_else(online, "online", "store"),
        "country": pa.array([code for code, *_ in COUNTRIES]).take(country),
        "currency": pa.array([currency for _, currency, *_ in COUNTRIES]).take(country),
        "device_id": serial_ids("d", pa.array(payments.device, mask=~online)),
        "lat": pa.array(location[:, 0], mask=online),
        "lon": pa.array(location[:, 1], mask=online),
        "is_fraud": is_fraud,
    }
    return batch_with_nulls(ROWS, columns)
