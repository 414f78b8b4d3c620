"""Keeps what a wrong clock has dated in the future out of the retrainer's work."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import TIME, times_ms, to_numpy
from fraudstream_schemas.events import REPLAY_SOURCE
from fraudstream_schemas.limits import CLOCK_SKEW_MS, MAX_AHEAD_MS
from fraudstream_schemas.time import to_date, to_ms

log = logging.getLogger(__name__)


def without_future(payments: pa.RecordBatch, scored_at_ms: int) -> pa.RecordBatch:
    """Workers refuse such payments, but the features topic may still hold some."""
    if not (ahead := times_ms(payments) > scored_at_ms + MAX_AHEAD_MS).any():
        return payments
    log.warning("%d payments dated in the future are not archived.", ahead.sum())
    return payments.filter(~ahead)


def dated_by(labels: pa.RecordBatch | pa.Table, now_ms: int) -> pa.RecordBatch | pa.Table:
    """A label that has arrived is known now, whatever its date. Only a replay sends labels ahead of their time."""
    ahead = (times_ms(labels, "reported_at") > now_ms + CLOCK_SKEW_MS) & ~to_numpy(_replayed(labels))
    if not ahead.any():
        return labels
    place = labels.schema.get_field_index("reported_at")
    return labels.set_column(place, labels.schema[place], pc.if_else(ahead, pa.scalar(now_ms, TIME), labels[place]))


def redate_stored_labels(history: History, now_ms: int) -> list[int]:
    """Adds them again under today's date, and returns the days to set aside once that is committed."""
    days = []
    for day in history.labels.future_days(now_ms, MAX_AHEAD_MS):
        labels = history.labels.read(day)
        if len(misdated := labels.filter(pc.invert(_replayed(labels)))):
            history.labels.add(dated_by(misdated, now_ms))
            days.append(day)
    return days


def set_aside_stored_payments(history: History, now_ms: int, folder: Path) -> None:
    for day in history.transactions.future_days(now_ms, MAX_AHEAD_MS):
        history.transactions.set_aside(day, folder)
        log.warning("The archived payments dated %s, in the future, are moved to %s.", to_date(day), folder)


def demote_future_models(registry: ModelRegistry, now_ms: int) -> None:
    """Their releases have been withdrawn from the control topic."""
    for entry in registry.list_models():
        if entry.promoted and to_ms(entry.trained_at) > now_ms + CLOCK_SKEW_MS:
            registry.register(structs.replace(entry, promoted=False, why="trained on a day in the future"))


def _replayed(labels: pa.RecordBatch | pa.Table) -> pa.Array:
    return pc.equal(labels["source"], REPLAY_SOURCE)
