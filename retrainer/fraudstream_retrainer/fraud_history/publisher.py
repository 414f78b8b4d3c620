"""Publishes fraud reports from a thread with its own consumer, so that a label counts even while a model is trained."""

import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import control_records, tombstones
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.commits import Committer, transaction
from fraudstream_core.kafka.records import OutputBatch, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, TIMEOUT_SECONDS, Reader, Transport
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_retrainer.fraud_history.reports import FraudReporter
from fraudstream_retrainer.store import future_dates
from fraudstream_retrainer.store.tokenise import ArchiveTokeniser
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.control import FraudReports
from fraudstream_schemas.errors import Unreachable
from fraudstream_schemas.time import wall_clock_ms

# All publishers share this transactional id, so a new one fences the last.
_TRANSACTIONS = "fraud-reports"
# The labels that come within this time share one record.
_PAUSE_SECONDS = 0.1


class _Goal(NamedTuple):
    time_ms: int
    positions: Mapping[TopicPartition, int]


class ReportPublisher:
    """Reads the scored payments and the labels from `starts` on, where what `reporter` holds ends.

    It stores nothing. Its first record replaces all of that day's, so after a crash no report is lost or doubled.
    """

    def __init__(
        self,
        kafka: Transport,
        listener: ControlListener,
        reporter: FraudReporter,
        starts: Mapping[TopicPartition, int],
        now_ms: int,
    ) -> None:
        self.windows, self._kafka, self._listener, self._reporter = reporter.windows, kafka, listener, reporter
        self._serde = ingest_serde(kafka)
        self._tokeniser, self._now_ms = ArchiveTokeniser(self._serde.tokens), now_ms
        self._goal: _Goal | None = None
        self._failure: Exception | None = None
        self._read_at = time.monotonic()
        self._reached, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, args=(dict(starts),), name="fraud-reports", daemon=True)
        self._thread.start()

    def advance(self, now_ms: int, positions: Mapping[TopicPartition, int]) -> None:
        """Waits until all before these offsets is published, for the day of `now_ms` if that is a later one."""
        self._reached.clear()
        self._goal, self._read_at = _Goal(now_ms, dict(positions)), time.monotonic()
        while not self._reached.wait(0.1):
            self.check()
            if time.monotonic() - self._read_at > 12 * TIMEOUT_SECONDS:
                raise Unreachable(f"Cannot read {self._kafka.topics.features} and {self._kafka.topics.labels}")

    def check(self) -> None:
        """Raises whatever has ended the thread."""
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def withdraw(self) -> None:
        """Stops, and removes all reports from the topic, since nothing names them any more."""
        self.close()
        self._listener.catch_up()
        index = self._listener.index
        with transaction(self._kafka, _TRANSACTIONS) as output:
            output.add(tombstones(self._kafka, index.report_keys(index.report_versions())))

    def _run(self, starts: dict[TopicPartition, int]) -> None:
        try:
            with (
                closing(Committer(self._kafka, self._kafka.group(_TRANSACTIONS))) as committer,
                closing(self._kafka.open_reader()) as reader,
            ):
                reader.assign(starts)
                self._follow(reader, committer)
        except Exception as error:
            self._failure = error

    def _follow(self, reader: Reader, committer: Committer) -> None:
        # The last publisher may have read further than the archive, and its reports must not be taken back meanwhile.
        catching_up, due = set(reader.positions), 0.0
        while not self._closing.is_set():
            self._read(reader)
            catching_up -= reader.at_end
            if catching_up:
                continue
            goal = self._goal
            if goal and all(reader.positions.get(tp, BEGINNING) >= offset for tp, offset in goal.positions.items()):
                self._now_ms, self._goal = max(self._now_ms, goal.time_ms), None
                self._publish(committer)
                self._reached.set()
            elif time.monotonic() >= due and self._publish(committer):
                due = time.monotonic() + _PAUSE_SECONDS

    def _read(self, reader: Reader) -> None:
        reader.assign_new_partitions()
        if batches := reader.poll(0.02, 2_000):
            self._read_at = time.monotonic()
        # The archiving consumer sends what is malformed to the dead letters.
        for record in batches.get(self._kafka.topics.features, ()):
            if headers.numbers(record).get(headers.SCORED) == 1:
                with suppress(InvalidBatch):
                    payments = future_dates.without_future(read_batch(record.value), record.timestamp_ms)
                    self._reporter.add_payments(self._tokeniser.transactions(payments))
        if records := batches.get(self._kafka.topics.labels):
            labels = self._tokeniser.labels(self._serde.labels(records).batch)
            self._reporter.add_labels(future_dates.clamp_report_times(labels, wall_clock_ms()))

    def _publish(self, committer: Committer) -> bool:
        """Commits what has changed, and returns whether anything had."""
        if not (records := self._reporter.report(self._now_ms)):
            return False
        output, record = OutputBatch(), records[-1]
        if isinstance(record, FraudReports) and record.number == 0:
            self._listener.catch_up()
            replaced = set(self._listener.index.report_keys([record])).difference(each.key for each in records)
            output.add(tombstones(self._kafka, sorted(replaced)))
        output.add(control_records(self._kafka, records))
        committer.commit(output)
        committer.wait()
        return True
