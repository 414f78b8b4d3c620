"""Sends a stream to Kafka, and waits at each day's end for the retrainer."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from threading import Event
from typing import Protocol

import numpy as np
import pyarrow as pa

from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import control_records
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.records import Records
from fraudstream_core.kafka.transport import TIMEOUT_SECONDS, Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_producer.pacing import Pace
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import Boundary, Labels, Transactions, timeline
from fraudstream_schemas.codecs.json import encode, to_structs
from fraudstream_schemas.columns import slices, times_ms
from fraudstream_schemas.control import Barrier
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.events import Label
from fraudstream_schemas.limits import CLOCK_SKEW_MS
from fraudstream_schemas.time import to_datetime, wall_clock_ms

log = logging.getLogger(__name__)

_ROWS_AT_ONCE, _MAX_UNSENT = 10_000, 100_000


@dataclass
class Replayed:
    transactions: int = 0
    warmed: int = 0
    labels: int = 0


class HistorySink(Protocol):
    """Takes the rows that only fill the windows. The aggregator's `Backfill` is one."""

    def add(self, batch: pa.RecordBatch) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class Replay:
    """Sends the rows from `decide_from_ms` as payments, and those from `warm_from_ms` until then as history."""

    def __init__(
        self,
        kafka: Transport,
        open_history: Callable[[Transport], HistorySink],
        pace: Pace,
        warm_from_ms: int = 0,
        decide_from_ms: int = 0,
        on_sent: Callable[[int], None] = lambda rows: None,
    ) -> None:
        self._kafka, self._pace, self._on_sent = kafka, pace, on_sent
        self._warm_from_ms, self._decide_from_ms = warm_from_ms, decide_from_ms
        self._producer, self._serde, self._open_history = kafka.open_producer(), ingest_serde(kafka), open_history
        self._listener: ControlListener | None = None
        self._history: HistorySink | None = None
        self._control_offset, self._started, self._deciding = 0, 0.0, False
        # Whether a label may have yet to reach the workers, and whether any was sent since the last batch.
        self._unconfirmed = self._labelled_batch = False
        self._cancelled, self.sent = Event(), Replayed()
        # The event time and the Kafka timestamp of the last transaction.
        self._last_sent = 0, 0

    def run(self, stream: Stream, label_delay_ms: int) -> Replayed:
        self._serde.tokens.check_key()
        with ExitStack() as stack:
            stack.callback(lambda: self._history.close() if self._history else None)
            if stream.times[-1] >= self._decide_from_ms:
                self._follow_retrainer(stack)
            for step in timeline(stream, label_delay_ms, (self._warm_from_ms, self._decide_from_ms)):
                if self._cancelled.is_set():
                    return self.sent
                if isinstance(step, Boundary):
                    self._end_day(step.time_ms)
                elif isinstance(step, Labels):
                    self._send_labels(step.batch)
                elif self._listener and self._listener.index.report_versions():
                    self._send_after_reports(step)
                else:
                    self._send_transactions(step.batch)
            self._finish_warming()
            self._flush()
        return self.sent

    def cancel(self) -> None:
        """Makes `run` return early, from another thread."""
        self._cancelled.set()

    def _follow_retrainer(self, stack: ExitStack) -> None:
        if not self._kafka.members("retrainer"):
            log.info("No retrainer is running, so the replay does not wait at each day's end.")
            return
        listener = stack.enter_context(ControlListener(self._kafka))
        if self._kafka.members("aggregator") and listener.index.history().live:
            self._listener, self._first_offsets = listener, self._end_offsets()
        else:
            log.info("No worker or no model is live, so the replay does not wait at each day's end.")

    def _send_after_reports(self, step: Transactions) -> None:
        """Sends each piece once the workers have every fraud that was reported by its time."""
        for number, piece in enumerate(step.pieces()):
            if (number or self._unconfirmed) and times_ms(piece)[0] >= self._decide_from_ms:
                self._await_retrainer(0)
            self._send_transactions(piece)
        # A label that was sent ahead of its payment counts only once the retrainer has both.
        self._unconfirmed = self._labelled_batch
        self._labelled_batch = False

    def _send_transactions(self, batch: pa.RecordBatch) -> None:
        first_ms = times_ms(batch)[0]
        if first_ms < self._warm_from_ms:
            return
        if first_ms < self._decide_from_ms:
            self._history = self._history or self._open_history(self._kafka)
            self._history.add(batch)
            self.sent.warmed += len(batch)
            self._on_sent(len(batch))
            return
        if not self._deciding:
            self._finish_warming()
            self._started, self._deciding = time.monotonic(), True
        header = {headers.CONTROL: str(self._control_offset)} if self._control_offset else None
        for due, piece in self._pace.schedule(batch):
            if self._cancelled.wait(max(0.0, self._started + due - time.monotonic())):
                return
            self._send(piece, header)
            self.sent.transactions += len(piece)

    def _finish_warming(self) -> None:
        if self._history:
            self._history.finish()
        self._history = None

    def _send(self, batch: pa.RecordBatch, header: dict[str, str] | None) -> None:
        for piece in slices(batch, _ROWS_AT_ONCE):
            partitions = self._kafka.partition_count(self._kafka.topics.transactions)
            records = self._serde.encode_transactions(self._serde.tokens.tokenise(piece), partitions)
            self._producer.send(Records(self._kafka.topics.transactions, *records, header, self._timestamps(piece)))
            if self._producer.unsent > _MAX_UNSENT:
                self._flush()
            self._on_sent(len(piece))

    def _timestamps(self, batch: pa.RecordBatch) -> list[int]:
        """Returns Kafka timestamps that rise among rows of one event time, by which workers keep the file's order."""
        times, rows, now_ms = times_ms(batch), np.arange(len(batch)), wall_clock_ms()
        timestamps = now_ms + rows - times.searchsorted(times)
        last_time_ms, last_timestamp_ms = self._last_sent
        timestamps[times == last_time_ms] += max(0, last_timestamp_ms + 1 - now_ms)
        self._last_sent = int(times[-1]), int(timestamps[-1])
        return timestamps.clip(now_ms, now_ms + CLOCK_SKEW_MS).tolist()

    def _send_labels(self, batch: pa.RecordBatch) -> None:
        values = self._serde.frame_labels(encode(to_structs(Label, batch)))
        self._producer.send(Records(self._kafka.topics.labels, values, batch["transaction_id"].to_pylist()))
        self.sent.labels += len(batch)
        self._unconfirmed = self._labelled_batch = True

    def _end_day(self, time_ms: int) -> None:
        if self._decide_from_ms < time_ms <= wall_clock_ms():
            self._await_retrainer(time_ms)

    def _await_retrainer(self, time_ms: int) -> None:
        """Waits until the retrainer has read all that was sent, and has closed the days up to this time."""
        if not (listener := self._listener):
            return
        self._flush()
        transactions, labels = (
            {partition: end for partition, end in ends.items() if end > firsts.get(partition, 0)}
            for ends, firsts in zip(self._end_offsets(), self._first_offsets, strict=True)
        )
        barrier = Barrier(secrets.token_hex(8), to_datetime(time_ms), transactions, labels)
        self._producer.send(control_records(self._kafka, [barrier]))
        self._flush()
        paused_at = checked_at = time.monotonic()
        while not listener.wait_for(lambda: listener.acknowledged_id == barrier.id, 0.5):
            if self._cancelled.is_set():
                return
            if time.monotonic() - checked_at < 3 * TIMEOUT_SECONDS:
                continue
            checked_at = time.monotonic()
            if not self._kafka.members("retrainer"):
                log.warning("The retrainer has gone, so the replay no longer waits at each day's end.")
                self._listener = None
                return
            log.info(
                "Waiting for the workers and the retrainer to reach %s", barrier.time.date() if time_ms else "a label"
            )
        self._control_offset, self._unconfirmed = listener.acknowledged_offset, False
        self._started += time.monotonic() - paused_at

    def _end_offsets(self) -> list[dict[int, int]]:
        return [self._kafka.offsets(topic) for topic in (self._kafka.topics.transactions, self._kafka.topics.labels)]

    def _flush(self) -> None:
        if cause := self._producer.flush(6 * TIMEOUT_SECONDS):
            raise Unreachable(f"Kafka at {self._kafka.settings.kafka} did not take every record: {cause}")
