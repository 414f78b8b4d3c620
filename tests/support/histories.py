"""Histories written row by row, and small rehearsals, for the retrainer's tests."""

import numpy as np
import pyarrow as pa

from fraudstream.evaluation.rehearsal import RehearsalData, RehearsalRun
from fraudstream.settings import Settings
from fraudstream_producer.simulator.scenario_schema import Fraud, Scenario
from fraudstream_producer.simulator.world import START_MS
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import LABELS, TIME, TRANSACTIONS, batch_with_nulls, with_columns
from fraudstream_schemas.time import DAY_MS

DELAY_DAYS = 7
USUAL = (Fraud(pattern="stolen-cards", incidents=50), Fraud(pattern="tiny-charges", incidents=20))
LIGHT = {"training": {"max_genuine_rows": 3_000, "discover": False}, "budget": {"share": 0.05}}


def at(day):
    return START_MS + round(day * DAY_MS)


def empty_history(folder):
    return History(folder, DELAY_DAYS * DAY_MS)


def add_day(history, day, rows=400, decision="allow", **fields):
    """Row `n` has the id `day-n` and the card `c-n`. A field may be a function of its usual values."""
    rng = np.random.default_rng(day)
    columns = {
        "transaction_id": [f"{day}-{row}" for row in range(rows)],
        "event_time": pa.array(at(day) + np.arange(rows) * (DAY_MS // rows), TIME),
        "amount": rng.lognormal(3, 1, rows),
        "card_id": [f"c-{row}" for row in range(rows)],
        "merchant_id": [f"m-{(row + 31 * day) % 1000}" for row in range(rows)],
        "category": rng.choice(["food", "fuel", "books"], rows).tolist(),
    }
    columns |= {name: value(columns.get(name)) if callable(value) else value for name, value in fields.items()}
    history.transactions.add(
        with_columns(batch_with_nulls(TRANSACTIONS, columns), {"decision": pa.repeat(decision, rows)})
    )


def report(history, day, rows, on_day=None, is_fraud=True, source="bank"):
    reported_at = at((day + DELAY_DAYS if on_day is None else on_day) + 0.5)
    labels = [
        {"transaction_id": f"{day}-{row}", "is_fraud": is_fraud, "reported_at": reported_at, "source": source}
        for row in rows
    ]
    if labels:
        history.labels.add(pa.RecordBatch.from_pylist(labels, LABELS))


def small_scenario(*new_fraud, days=80, **events):
    return Scenario(name="small", cards=400, days=days, live_from_day=46, fraud=(*USUAL, *new_fraud), **events)


def started(scenario, folder, **settings):
    """A run under `auto`, as far as its first model."""
    return RehearsalRun(RehearsalData.of(scenario), Settings(**LIGHT | settings), folder)
