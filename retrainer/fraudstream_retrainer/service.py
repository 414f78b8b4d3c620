"""The retrainer on Kafka: it archives scored batches and labels, closes each day, and publishes the results."""

import logging
import time
from contextlib import ExitStack, closing
from threading import Event

import numpy as np
from filelock import FileLock, Timeout

from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.features.requests import FeatureRequests
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import control_records, tombstones
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.commits import Committer
from fraudstream_core.kafka.records import Commit, OutputBatch, Record, Records, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, Reader, Transport
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.serde.ingest import ingest_serde, skipped
from fraudstream_core.worker.dead_letters import dead_letter, dead_letters
from fraudstream_core.worker.outputs import dead_letter_records
from fraudstream_core.worker.restarts import keep_running
from fraudstream_retrainer.deployment.manual import copy_to_home, release_lock, tidy_releases
from fraudstream_retrainer.fraud_history.publisher import ReportPublisher
from fraudstream_retrainer.fraud_history.reports import FraudReporter
from fraudstream_retrainer.settings import RetrainerSettings
from fraudstream_retrainer.stage import DayClose, Retrainer
from fraudstream_retrainer.store import future_dates
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.journal import Journal
from fraudstream_retrainer.store.tokenise import ArchiveTokeniser
from fraudstream_retrainer.training.trainer import Trainer
from fraudstream_retrainer.watermark import WatermarkTracker
from fraudstream_schemas.codecs.arrow import InvalidBatch, read_batch
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.columns import times_ms
from fraudstream_schemas.control import Barrier, BarrierAck, Chunk, Watermark
from fraudstream_schemas.errors import FraudstreamError
from fraudstream_schemas.events import DeadLetter
from fraudstream_schemas.limits import CLOCK_SKEW_MS
from fraudstream_schemas.time import DAY_MS, six_hour_start, to_date, to_datetime, to_ms, wall_clock_ms
from fraudstream_schemas.validation import Rejection
from fraudstream_scorer.controls import ScorerControls

log = logging.getLogger(__name__)

_FLUSH_SECONDS, _FLUSH_BYTES = 5.0, 256 * 2**20
# Training happens between two polls.
_MAX_POLL_MS = 4 * 3_600_000


def run_retrainer(kafka: Transport[RetrainerSettings], health: RoleHealth, stop: Event) -> None:
    home = DataDir(kafka.settings.home)
    try:
        lock = FileLock(home.folder / "retrainer.lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            log.info("Another retrainer is using %s; this one stands by.", home.folder)
            health.error = None
            held = lock.acquire(cancel_check=stop.is_set)
        with held:
            home.remove_temporary_files()
            keep_running(lambda: _Session(kafka, home, health).run(stop), stop, health)
    except Timeout:
        return
    except OSError as error:
        raise FraudstreamError(
            f"The retrainer cannot write to {home.folder}: {error.strerror or error}. It has stopped and lost "
            "nothing; scoring goes on. Mend that and start it again."
        ) from error


class _Session:
    """One term as the leader. The journal is the commit point, and what it says to publish goes out exactly once."""

    def __init__(self, kafka: Transport[RetrainerSettings], home: DataDir, health: RoleHealth) -> None:
        self._kafka, self._home, self._topics, self._health = kafka, home, kafka.topics, health
        self._watermark, self._leading, self._serde = WatermarkTracker(), False, ingest_serde(kafka)
        self._letters: list[DeadLetter] = []
        self._flushed_at, self._unflushed = time.monotonic(), False
        self._copied, self._keys = ReleaseHistory(), EntityKeys(self._serde.tokens.entity_secret)
        self._requests = FeatureRequests(kafka.settings.feature_set)
        self._reports: ReportPublisher | None = None

    def run(self, stop: Event) -> None:
        with ExitStack() as stack:
            # Whichever member of the group holds the control topic's partition is the one retrainer at work.
            # The sticky strategy leaves it there when another joins.
            options = {"max.poll.interval.ms": _MAX_POLL_MS, "partition.assignment.strategy": "cooperative-sticky"}
            member = self._kafka.join_group("retrainer", self._topics.control, self, options)
            self._member = stack.enter_context(closing(member))
            while not self._leading:
                member.poll(0.1)
                if stop.is_set():
                    return
            self._committer = stack.enter_context(closing(Committer(self._kafka, self._kafka.group("retrainer"))))
            tidy_releases(self._kafka, self._home.registry)
            self._controls = ScorerControls(self._kafka.settings.features)
            self._listener = stack.enter_context(ControlListener(self._kafka, self._controls, self._requests))
            self._open()
            self._repair_future_dates()
            self._reader = stack.enter_context(closing(self._open_reader()))
            stack.callback(self._stop_reports)
            log.info("The retrainer is at work in %s", self._home.folder)
            while self._leading and not stop.is_set():
                with self._health.suspend_watchdog():
                    self._step()
                member.poll(0)
            if self._leading:
                self._commit(DayClose())

    def on_assign(self, partitions: list[int]) -> dict[int, int]:
        self._leading, self._health.error = self._leading or 0 in partitions, None
        self._health.set_gauges(leading=self._leading)
        if not self._leading:
            log.info("Another retrainer is at work; this one stands by.")
        return {}

    def on_revoke(self) -> None:
        self._leading = False
        self._health.set_gauges(leading=False)

    on_lost = on_revoke

    def _open(self) -> None:
        """Loads the journal and the archive, and publishes whatever the last run committed to disk alone."""
        settings, topic_id = self._kafka.settings, self._kafka.topic_id(self._topics.features)
        self._journal = Journal.read(self._home.journal).for_topic(topic_id)
        unsent = self._journal.reconcile(self._published_receipt())
        self._tokenised = self._listener.has_card_key
        self._serde.tokens.check_key(needed=self._tokenised)
        self._tokeniser = ArchiveTokeniser(self._serde.tokens)
        self._tokeniser.tokenise_folder(self._home.folder / "archive")
        self._history = self._home.history(settings.label_delay.ms, self._journal.flushed)
        trainer = Trainer(self._history, settings.feature_set, settings.training, settings.budget, self._keys)
        registry, state = self._home.registry, self._journal.state
        attempts_file = self._home.folder / "training-attempts"
        self._retrainer = Retrainer(
            trainer, registry, settings.retrain, settings.drift, state, self._requests, self._keys, attempts_file
        )
        if state.closed_until_ms > wall_clock_ms() + CLOCK_SKEW_MS:
            self._journal.close = DayClose()
        self._publish(unsent)

    def _repair_future_dates(self) -> None:
        now_ms, folder = wall_clock_ms(), self._home.folder / "archive" / "future"
        future_dates.set_aside_stored_payments(self._history, now_ms, folder)
        if days := future_dates.redate_stored_labels(self._history, now_ms):
            self._commit(DayClose())
        for day in days:
            self._history.labels.set_aside(day, folder)

    def _rewind(self, now_ms: int) -> bool:
        """Goes back from a day that was closed in the future, to the newest one that has payments."""
        index, state = self._listener.index, self._journal.state
        times = [each.effective_from for each in index.history().releases]
        times += [each.effective_from for each in index.outcome_versions()]
        published_ms = max(map(to_ms, filter(None, times)), default=0)
        if published_ms > now_ms + CLOCK_SKEW_MS:
            return False  # Those records were not in the future when they were sent, so our own clock is behind.
        midnight_ms = max(self._history.days(0, now_ms), default=0)
        log.warning("Days were closed until %s, in the future. They are open again.", to_date(state.closed_until_ms))
        future_dates.demote_future_models(self._home.registry, now_ms)
        state.rewind(max(published_ms, midnight_ms - DAY_MS))
        if midnight_ms > published_ms:
            self._close_day(midnight_ms)
        else:
            self._retrainer.report_outcomes(published_ms, close := DayClose())
            self._commit(close)
        return True

    def _open_reader(self) -> Reader:
        starts = {}
        for name, topic in (("features", self._topics.features), ("labels", self._topics.labels)):
            for partition, first in self._kafka.offsets(topic, end=False).items():
                offset = self._journal.offsets.setdefault(name, {}).get(partition)
                if offset is not None and offset < first:
                    log.error("Offsets %d to %d of %s were deleted before they were archived", offset, first - 1, topic)
                starts[TopicPartition(topic, partition)] = BEGINNING if offset is None else max(offset, first)
        reader = self._kafka.open_reader({"auto.offset.reset": "error"})
        reader.assign(starts)
        # The partitions whose end has not been reached since the start.
        self._catching_up = set(starts)
        return reader

    def _step(self) -> None:
        self._listener.check()
        self._poll()
        if self._listener.has_card_key and not self._tokenised:
            # The first card number has come, so the labels that are already archived may hold some.
            self._commit(DayClose())
            self._stop_reports()
            self._open()
        self._merge_imports()
        self._follow_requests()
        if (history := self._listener.index.history()) != self._copied:
            copy_to_home(self._kafka, self._home.registry, history)
            self._copied = history
        present_ms, barrier = wall_clock_ms(), self._listener.barrier
        in_future = self._journal.state.closed_until_ms > present_ms + CLOCK_SKEW_MS
        if in_future and not self._catching_up and self._rewind(present_ms):
            return
        if barrier and barrier.id != self._listener.acknowledged_id and self._reached(barrier):
            # A barrier from the future is answered, and closes nothing.
            self._close_day(to_ms(barrier.time) if to_ms(barrier.time) <= present_ms else 0, BarrierAck(barrier.id))
        elif (now_ms := self._watermark_ms(present_ms)) > self._journal.state.closed_until_ms:
            self._close_day(now_ms)
        elif self._unflushed and (
            time.monotonic() - self._flushed_at > _FLUSH_SECONDS
            or self._history.transactions.buffered_bytes > _FLUSH_BYTES
        ):
            self._commit(DayClose())

    def _merge_imports(self) -> None:
        if imports := self._home.pending_imports():
            for folder in imports:
                self._tokeniser.tokenise_folder(folder)
                self._history.add_archive(folder)
            self._commit(DayClose())
            self._home.discard_imports(imports)
            self._stop_reports()

    def _follow_requests(self) -> None:
        """Publishes the fraud history that the settings, the models and the rules name, as soon as that changes."""
        if (close := self._retrainer.report_new_entities()).control:
            self._commit(close)
        windows = self._requests.current.report_windows
        if self._reports and self._reports.windows == windows:
            self._reports.check()
        elif windows:
            reporter, now_ms = FraudReporter(windows, self._keys, self._home.folder), self._reports_time_ms()
            reporter.add_history(self._history, now_ms)
            self._stop_reports()
            self._reports = ReportPublisher(self._kafka, self._listener, reporter, self._reader.positions, now_ms)
        elif self._reports:
            self._reports.withdraw()
            self._reports = None

    def _reports_time_ms(self) -> int:
        """The time that is closed, or that of a promoted model's later reports once their payments are archived."""
        archived_until_ms = max(self._history.transactions.days(), default=0) + DAY_MS
        published = (to_ms(each.effective_from) for each in self._listener.index.report_versions())
        times = (self._journal.state.closed_until_ms, *(each for each in published if each <= archived_until_ms))
        return min(max(times), wall_clock_ms())

    def _stop_reports(self) -> None:
        if self._reports:
            self._reports.close()
        self._reports = None

    def _watermark_ms(self, present_ms: int) -> int:
        """The start of the six hours that event time has reached, or 0 while labels wait to be read."""
        unread = self._reader.positions.keys() - self._reader.at_end
        if any(tp.topic == self._topics.labels for tp in unread):
            return 0
        watermark_ms = self._watermark.now_ms(time.monotonic(), {tp.partition for tp in unread})
        return six_hour_start(min(watermark_ms, present_ms))

    def _poll(self) -> None:
        self._reader.assign_new_partitions()
        batches = self._reader.poll(0.01, 2_000)
        self._catching_up -= self._reader.at_end
        for tp, position in self._reader.positions.items():
            offsets = self._journal.offsets["labels" if tp.topic == self._topics.labels else "features"]
            if position not in (BEGINNING, offsets.get(tp.partition)):
                offsets[tp.partition], self._unflushed = position, True
        for record in batches.get(self._topics.features, ()):
            if headers.numbers(record).get(headers.SCORED) == 1:
                self._archive(record)
        if labels := batches.get(self._topics.labels):
            rows = self._serde.labels(labels)
            self._history.labels.add(
                future_dates.clamp_report_times(self._tokeniser.labels(rows.batch), wall_clock_ms())
            )
            self._letters += dead_letters(self._serde, labels, rows.rejections)
            self._health.count(labels=len(rows.batch), skipped_records=int(skipped(rows, len(labels)).sum()))

    def _archive(self, record: Record) -> None:
        try:
            batch = read_batch(record.value)
        except InvalidBatch as error:
            self._letters.append(dead_letter(self._serde, record, Rejection(0, "malformed", str(error))))
            return
        header, scored_at_ms = headers.numbers(record), record.timestamp_ms
        if len(batch := future_dates.without_future(batch, scored_at_ms)):
            self._history.transactions.add(self._tokeniser.transactions(batch))
            self._watermark.observe(record.partition, np.minimum(times_ms(batch), scored_at_ms), time.monotonic())
            self._health.count(archived_rows=len(batch))
        source, reached = header.get(headers.SOURCE, 0), self._journal.source_offsets
        reached[source] = max(reached.get(source, 0), header.get(headers.SOURCE_OFFSET, 0))

    def _reached(self, barrier: Barrier) -> bool:
        journal = self._journal
        goals = (barrier.transactions, journal.source_offsets), (barrier.labels, journal.offsets["labels"])
        return all(at.get(partition, 0) >= end for ends, at in goals for partition, end in ends.items())

    def _close_day(self, now_ms: int, *acks: BarrierAck) -> None:
        self._listener.catch_up()
        self._advance_reports(now_ms)
        if now_ms > self._journal.state.closed_until_ms:
            self._retrainer.outcomes.resync_with(self._listener.index.outcome_versions(), now_ms)
        close = self._retrainer.close_day(now_ms, self._controls.releases.latest())
        if acks and close.release and close.release.features:
            # A replay must not go on until the history that the new model takes has been published.
            self._commit(close)
            self._advance_reports(now_ms)
            close = DayClose()
        close.control += acks
        self._commit(close)

    def _advance_reports(self, now_ms: int) -> None:
        self._follow_requests()
        if self._reports:
            self._reports.advance(now_ms, self._reader.positions)

    def _commit(self, close: DayClose) -> None:
        """Flushes the archive, writes the journal with what the close has to publish, and then publishes that."""
        journal, letters = self._journal, self._letters
        journal.flushed += 1
        journal.stage(close, letters)
        self._history.flush(journal.flushed)
        journal.write(self._home.journal)
        self._letters, self._flushed_at, self._unflushed = [], time.monotonic(), False
        self._publish(unsent=True)
        self._health.count(
            dead_letters=len(letters),
            promotions=sum(each.promoted for each in close.models),
            day_close_errors=len(close.errors),
        )
        for report in close.drift:
            self._health.set_gauges(drift_alarm=report.status == "alarm", budget_overrun=bool(report.budget_overrun))
        self._history.transactions.compact()
        self._history.labels.compact()

    def _publish(self, unsent: bool) -> None:
        """Sends what the journal holds. The commit carries its receipt, by which a restart knows that it was sent."""
        journal, close = self._journal, self._journal.close
        if unsent and close.release:
            with release_lock(self._kafka) as committer:
                self._listener.catch_up()
                journal.withdraw_if_overruled(self._listener.index.history())
                journal.write(self._home.journal)
                self._send(committer, self._listener.index.retired_keys(wall_clock_ms()))
        elif unsent:
            self._send(self._committer, [])
        self._health.set_gauges(closed_until_seconds=journal.state.closed_until_ms / 1000)
        for model in close.models:
            self._home.registry.register(model)
            outcome = "is live" if model.promoted else "is refused"
            log.info("Model %s (%s) %s: %s", model.version, model.trigger, outcome, model.why)
        if journal.has_output:
            # Kafka forgets an idle group's receipt, and another retrainer's replaces it.
            journal.stage(DayClose(), [])
            journal.write(self._home.journal)

    def _send(self, committer: Committer, retired_keys: list[str]) -> None:
        journal, index, output = self._journal, self._listener.index, OutputBatch()
        records, keys = journal.close.control, [*retired_keys, *index.expired_keys(wall_clock_ms())]
        release, live = journal.close.release, index.history().live
        if release and live and live.model == release.model and f"{release.blob}/0" in index:
            # New thresholds need no second copy of the bundle.
            records = [each for each in records if not (isinstance(each, Chunk) and each.blob == release.blob)]
        if (closed_until_ms := journal.state.closed_until_ms) != index.watermark_ms():
            records = [Watermark(to_datetime(closed_until_ms)), *records]
        output.add(tombstones(self._kafka, keys))
        output.add(control_records(self._kafka, records))
        output.add(Records(self._topics.drift, encode(journal.close.drift)))
        output.add(dead_letter_records(self._kafka, journal.letters))
        output.offsets = {TopicPartition(self._topics.control, 0): Commit(0, journal.receipt)} | {
            TopicPartition(getattr(self._topics, name), partition): Commit(offset)
            for name, offsets in journal.offsets.items()
            for partition, offset in offsets.items()
        }
        committer.commit(output, self._member.group_metadata())
        committer.wait()
        if records or keys:
            self._listener.catch_up()

    def _published_receipt(self) -> str:
        commit = self._member.commits([0]).get(0, Commit(0))
        # Kafka forgets the offsets of an idle group, which leaves the watermark to go by.
        watermark_ms = self._listener.index.watermark_ms()
        return commit.metadata or (f"forgotten {watermark_ms}" if watermark_ms else "")
