"""Keeps records that a wrong clock has dated in the future out of the archive and the registry."""

import logging
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.history import History
from fraudstream_schemas.columns import TIME, times_ms, to_numpy, with_column
from fraudstream_schemas.events import REPLAY_SOURCE
from fraudstream_schemas.limits import CLOCK_SKEW_MS, MAX_AHEAD_MS
from fraudstream_schemas.time import to_date, to_ms

log = logging.getLogger(__name__)


def without_future(payments: pa.RecordBatch, scored_at_ms: int) -> pa.RecordBatch:
    """Returns the payments without those dated too far after their scoring, which an older worker let through."""
    if not (ahead := times_ms(payments) > scored_at_ms + MAX_AHEAD_MS).any():
        return payments
    log.warning("%d payments dated in the future are not archived.", ahead.sum())
    return payments.filter(~ahead)


def clamp_report_times(labels: pa.RecordBatch | pa.Table, now_ms: int) -> pa.RecordBatch | pa.Table:
    """Moves future report times back to now. Labels from a replay keep theirs, as it sends them ahead on purpose."""
    ahead = (times_ms(labels, "reported_at") > now_ms + CLOCK_SKEW_MS) & ~to_numpy(_replayed(labels))
    if not ahead.any():
        return labels
    return with_column(labels, "reported_at", pc.if_else(ahead, pa.scalar(now_ms, TIME), labels["reported_at"]))


def redate_stored_labels(history: History, now_ms: int) -> list[int]:
    """Archives future-dated labels again under today, and returns the days to set aside after the commit."""
    days = []
    for day in history.labels.future_days(now_ms, MAX_AHEAD_MS):
        labels = history.labels.read(day)
        if len(misdated := labels.filter(pc.invert(_replayed(labels)))):
            history.labels.add(clamp_report_times(misdated, now_ms))
            days.append(day)
    return days


def set_aside_stored_payments(history: History, now_ms: int, folder: Path) -> None:
    for day in history.transactions.future_days(now_ms, MAX_AHEAD_MS):
        history.transactions.set_aside(day, folder)
        log.warning("The archived payments dated %s, in the future, are moved to %s.", to_date(day), folder)


def demote_future_models(registry: ModelRegistry, now_ms: int) -> None:
    """Marks the models trained on a future day as not promoted, since their releases have been withdrawn."""
    for record in registry.list_models():
        if record.promoted and to_ms(record.trained_at) > now_ms + CLOCK_SKEW_MS:
            registry.register(structs.replace(record, promoted=False, why="trained on a day in the future"))


def _replayed(labels: pa.RecordBatch | pa.Table) -> pa.Array:
    return pc.equal(labels["source"], REPLAY_SOURCE)
