"""Drives the retrainer from Kafka."""

import logging
import time
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

import numpy as np
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, TopicPartition
from filelock import FileLock, Timeout

from fraudstream_core.control.listener import ControlListener, wall_ms
from fraudstream_core.control.records import add_control
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_core.kafka import headers
from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka, at_end
from fraudstream_core.kafka.commits import Committer, OutputBatch
from fraudstream_core.kafka.consumer import Membership
from fraudstream_core.kafka.new_partitions import NewPartitions
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.dead_letters import dead_letter
from fraudstream_core.worker.loop import keep_running
from fraudstream_core.worker.sizing import letter_values
from fraudstream_retrainer.deployment.manual import copy_to_home, release_lock, tidy_releases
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
from fraudstream_schemas.time import DAY_MS, six_hour_start, to_date, to_datetime, to_ms
from fraudstream_schemas.validation import Rejection

log = logging.getLogger(__name__)

_FLUSH_SECONDS, _FLUSH_BYTES = 5.0, 256 * 2**20
# Training happens between two polls.
_MAX_POLL_MS = 4 * 3_600_000


def run_retrainer(kafka: Kafka, health: RoleHealth, stop: Event) -> None:
    home = DataDir(kafka.settings.home)
    try:
        lock = FileLock(home.folder / "retrainer.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            log.info("Another retrainer is using %s; this one stands by.", home.folder)
            health.trouble = None
            lock.acquire(cancel_check=stop.is_set)
        try:
            home.discard_drafts()
            keep_running(lambda: _Session(kafka, home, health).run(stop), stop, health)
        finally:
            lock.release()
    except Timeout:
        return
    except OSError as error:
        raise FraudstreamError(
            f"The retrainer cannot write to {home.folder}: {error.strerror or error}. It has stopped and lost "
            "nothing; scoring goes on. Mend that and start it again."
        ) from error


class _Session:
    """The journal on disk is the commit point. What it says to publish then goes to Kafka exactly once."""

    def __init__(self, kafka: Kafka, home: DataDir, health: RoleHealth) -> None:
        self._kafka, self._home, self._topics, self._health = kafka, home, kafka.topics, health
        self._clock, self._leading, self._entry = WatermarkTracker(), False, ingest_serde(kafka)
        self._letters: list[DeadLetter] = []
        self._flushed_at, self._unflushed = time.monotonic(), False
        self._copied = ReleaseHistory()

    def run(self, stop: Event) -> None:
        with ExitStack() as stack:
            # Whichever member of the group holds the control topic's partition is the one retrainer at work.
            # The sticky strategy leaves it there when another joins.
            options = {
                "max.poll.interval.ms": _MAX_POLL_MS,
                "partition.assignment.strategy": "cooperative-sticky",
                "auto.offset.reset": "latest",
            }
            membership = stack.enter_context(closing(Membership(self._kafka, "retrainer", **options)))
            self._member = membership.consumer
            membership.join(self._topics.control, self._elected, self._deposed, self._deposed)
            while not self._leading:
                membership.poll(0.1)
                if stop.is_set():
                    return
            self._committer = stack.enter_context(closing(Committer(self._kafka, self._kafka.group("retrainer"))))
            tidy_releases(self._kafka, self._home.registry)
            self._listener = stack.enter_context(ControlListener(self._kafka))
            self._open()
            self._repair_home()
            self._reader = stack.enter_context(closing(self._open_reader()))
            self._new_partitions = NewPartitions(
                self._kafka, self._reader, [self._topics.features, self._topics.labels]
            )
            log.info("The retrainer is at work in %s", self._home.folder)
            while self._leading and not stop.is_set():
                with self._health.excused():
                    self._step()
                membership.poll(0)
            if self._leading:
                self._commit(DayClose())

    def _elected(self, places: list[TopicPartition]) -> None:
        self._member.incremental_assign(places)
        self._member.pause(places)
        self._leading = self._leading or any(place.partition == 0 for place in places)
        self._health.trouble, self._health.levels["leading"] = None, self._leading
        if not self._leading:
            log.info("Another retrainer is at work; this one stands by.")

    def _deposed(self, _places: list[TopicPartition]) -> None:
        self._leading = self._health.levels["leading"] = False

    def _open(self) -> None:
        settings, topic_ids = self._kafka.settings, self._kafka.topic_id(self._topics.features)
        self._journal = Journal.read(self._home.journal).on_cluster(topic_ids)
        unsent = self._journal.settle(self._published_receipt())
        self._sealed_for_key = self._listener.has_card_key
        self._entry.tokens.agree(needed=self._sealed_for_key)
        self._sealer = ArchiveTokeniser(self._entry.tokens)
        self._sealer.seal(self._home.folder / "archive")
        self._history = self._home.history(settings.label_delay.ms, self._journal.flushed)
        trainer = Trainer(self._history, settings.features.names, settings.training, settings.budget)
        registry, progress = self._home.registry, self._journal.progress
        attempts_file = self._home.folder / "training-attempts"
        self._retrainer = Retrainer(trainer, registry, settings.retrain, settings.drift, progress, attempts_file)
        if progress.closed_until_ms > wall_ms() + CLOCK_SKEW_MS:
            self._journal.close = DayClose()
        self._publish(unsent)

    def _repair_home(self) -> None:
        now_ms, folder = wall_ms(), self._home.folder / "archive" / "future"
        future_dates.set_aside_stored_payments(self._history, now_ms, folder)
        if days := future_dates.redate_stored_labels(self._history, now_ms):
            self._commit(DayClose())
        for day in days:
            self._history.labels.set_aside(day, folder)

    def _rewind(self, now_ms: int) -> bool:
        """Goes back from a day that was closed in the future, to the newest one that has payments."""
        index, progress = self._listener.index, self._journal.progress
        times = [each.effective_from for each in index.history().releases]
        times += [each.effective_from for each in index.merchant_versions()]
        published_ms = max(map(to_ms, filter(None, times)), default=0)
        if published_ms > now_ms + CLOCK_SKEW_MS:
            return False  # Those records were not in the future when they were sent, so our own clock is behind.
        midnight_ms = max(self._history.days(0, now_ms), default=0)
        log.warning("Days were closed until %s, in the future. They are open again.", to_date(progress.closed_until_ms))
        future_dates.demote_future_models(self._home.registry, now_ms)
        progress.rewind(max(published_ms, midnight_ms - DAY_MS))
        if midnight_ms > published_ms:
            self._close_day(midnight_ms)
        else:
            self._retrainer.report_merchants(published_ms, close := DayClose())
            self._commit(close)
        return True

    def _open_reader(self) -> Consumer:
        reader = self._kafka.consumer("reader", **{"enable.partition.eof": True})
        places = []
        for role, topic in (("features", self._topics.features), ("labels", self._topics.labels)):
            for partition, first in self._kafka.offsets(topic, end=False).items():
                offset = self._journal.offsets.setdefault(role, {}).get(partition)
                if offset is not None and offset < first:
                    log.error(
                        "Offsets %d to %d of %s were deleted before they were archived",
                        offset,
                        first - 1,
                        topic,
                    )
                places.append(
                    TopicPartition(topic, partition, OFFSET_BEGINNING if offset is None else max(offset, first))
                )
        reader.assign(places)
        self._unread = {(place.topic, place.partition) for place in places}
        # Those whose end has not been reached since the start.
        self._catching_up = set(self._unread)
        return reader

    def _step(self) -> None:
        self._listener.check()
        self._unread.update(self._new_partitions.assign())
        # Compared with None, since a record without a value is false too.
        first = self._reader.poll(0.01)
        self._take_in([] if first is None else [first, *self._reader.consume(2_000, 0)])
        if self._listener.has_card_key and not self._sealed_for_key:
            # The first card number has come, so the labels that are already archived may hold some.
            self._commit(DayClose())
            self._open()
        self._adopt_seeds()
        if (history := self._listener.index.history()) != self._copied:
            copy_to_home(self._kafka, self._home.registry, history)
            self._copied = history
        present_ms, tick = wall_ms(), self._listener.tick
        in_future = self._journal.progress.closed_until_ms > present_ms + CLOCK_SKEW_MS
        if in_future and not self._catching_up and self._rewind(present_ms):
            return
        if tick and tick.id != self._listener.answer[0] and self._reached(tick):
            # A tick from the future is answered, and closes nothing.
            self._close_day(to_ms(tick.time) if to_ms(tick.time) <= present_ms else 0, BarrierAck(tick.id))
        elif (now_ms := self._quarter_ms(present_ms)) > self._journal.progress.closed_until_ms:
            self._close_day(now_ms)
        elif self._unflushed and (
            time.monotonic() - self._flushed_at > _FLUSH_SECONDS
            or self._history.transactions.buffered_bytes > _FLUSH_BYTES
        ):
            self._commit(DayClose())

    def _adopt_seeds(self) -> None:
        if not (waiting := list(self._home.folder.glob("seeds/[0-9a-f]*"))):
            return
        for seed in waiting:
            self._sealer.seal(seed)
        seeds = self._home.adopt_seeds(self._history)
        self._commit(DayClose())
        self._home.discard_seeds(seeds)

    def _quarter_ms(self, present_ms: int) -> int:
        """By the events' own clock, once the labels that have arrived are read."""
        labels_unread = any(topic == self._topics.labels for topic, _ in self._unread)
        behind = {partition for topic, partition in self._unread if topic == self._topics.features}
        return 0 if labels_unread else six_hour_start(min(self._clock.now_ms(time.monotonic(), behind), present_ms))

    def _take_in(self, messages: list[Any]) -> None:
        labels = []
        for message in messages:
            place = message.topic(), message.partition()
            role = "labels" if message.topic() == self._topics.labels else "features"
            offsets, position = self._journal.offsets[role], message.offset() + (not at_end(message))
            # The notice of the end counts too, since it moves the position past a commit marker.
            self._unflushed |= offsets.get(message.partition()) != position
            offsets[message.partition()] = position
            if at_end(message):
                self._unread.discard(place)
                self._catching_up.discard(place)
                continue
            self._unread.add(place)
            if role == "labels":
                labels.append(message)
            elif (marks := headers.highest([message])).get(headers.SCORED) == 1:
                self._archive(message, marks)
        if labels:
            decoded = self._entry.labels(labels)
            self._health.counts["skipped_records"] += len(labels) - len(decoded.batch) - len(decoded.rejections)
            self._history.labels.add(future_dates.dated_by(self._sealer.labels(decoded.batch), wall_ms()))
            self._health.counts["labels"] += len(decoded.batch)
            self._letters += [dead_letter(self._entry, labels[each.position], each) for each in decoded.rejections]

    def _archive(self, message: Any, marks: dict[str, int]) -> None:
        try:
            batch = read_batch(message.value())
        except InvalidBatch as error:
            self._letters.append(dead_letter(self._entry, message, Rejection(0, "malformed", str(error))))
            return
        scored_at_ms = message.timestamp()[1]
        if len(batch := future_dates.without_future(batch, scored_at_ms)):
            self._history.transactions.add(self._sealer.transactions(batch))
            self._clock.observe(message.partition(), np.minimum(times_ms(batch), scored_at_ms), time.monotonic())
            self._health.counts["archived_rows"] += len(batch)
        source, reached = marks.get(headers.SOURCE, 0), self._journal.reached
        reached[source] = max(reached.get(source, 0), marks.get(headers.SOURCE_OFFSET, 0))

    def _reached(self, tick: Barrier) -> bool:
        goals = ((tick.transactions, self._journal.reached), (tick.labels, self._journal.offsets["labels"]))
        return all(at.get(partition, 0) >= end for ends, at in goals for partition, end in ends.items())

    def _close_day(self, now_ms: int, *answer: BarrierAck) -> None:
        self._listener.catch_up()
        self._retrainer.merchants.check_against(self._listener.index.merchant_versions(), now_ms)
        close = self._retrainer.close_day(now_ms, self._listener.controls.releases.latest())
        close.control += answer
        self._commit(close)

    def _commit(self, close: DayClose) -> None:
        journal, letters = self._journal, self._letters
        journal.flushed += 1
        journal.stage(close, letters)
        self._history.flush(journal.flushed)
        journal.write(self._home.journal)
        self._letters, self._flushed_at, self._unflushed = [], time.monotonic(), False
        self._publish(unsent=True)
        self._health.counts.update(
            dead_letters=len(letters),
            promotions=sum(each.promoted for each in close.models),
            day_close_errors=len(close.errors),
        )
        for report in close.drift:
            self._health.levels.update(drift_alarm=report.status == "alarm", budget_overrun=bool(report.budget_overrun))
        self._history.transactions.tidy()
        self._history.labels.tidy()

    def _publish(self, unsent: bool) -> None:
        """The commit carries the journal's receipt, so a restart can tell whether this has been done."""
        journal, close = self._journal, self._journal.close
        if unsent and close.release:
            with release_lock(self._kafka) as committer:
                self._listener.catch_up()
                journal.defer_to(self._listener.index.history())
                journal.write(self._home.journal)
                self._send(committer, self._listener.index.retired_keys(wall_ms()))
        elif unsent:
            self._send(self._committer, [])
        self._health.levels["closed_until_seconds"] = journal.progress.closed_until_ms / 1000
        for entry in close.models:
            self._home.registry.register(entry)
            log.info(
                "Model %s (%s) %s: %s",
                entry.version,
                entry.trigger,
                "is live" if entry.promoted else "is refused",
                entry.why,
            )
        if journal.has_news:
            # Kafka forgets an idle group's receipt, and another retrainer's replaces it.
            journal.stage(DayClose(), [])
            journal.write(self._home.journal)

    def _send(self, committer: Committer, retired_keys: list[str]) -> None:
        journal, index, output = self._journal, self._listener.index, OutputBatch()
        records, keys = journal.close.control, [*retired_keys, *index.expired_keys(wall_ms())]
        release, live = journal.close.release, index.history().live
        if release and live and live.model == release.model and f"{release.blob}/0" in index:
            # New thresholds need no second copy of the bundle.
            records = [each for each in records if not (isinstance(each, Chunk) and each.blob == release.blob)]
        if (closed_until_ms := journal.progress.closed_until_ms) != index.watermark_ms():
            records = [Watermark(to_datetime(closed_until_ms)), *records]
        output.add(self._topics.control, [None] * len(keys), keys)
        add_control(output, self._kafka, records)
        output.add(self._topics.drift, encode(journal.close.drift))
        output.add(self._topics.dead_letters, letter_values(self._kafka, journal.letters))
        output.offsets = [TopicPartition(self._topics.control, 0, 0, journal.receipt)] + [
            TopicPartition(getattr(self._topics, role), partition, offset)
            for role, offsets in journal.offsets.items()
            for partition, offset in offsets.items()
        ]
        committer.commit(output, self._member.consumer_group_metadata())
        committer.wait()
        if records or keys:
            self._listener.catch_up()

    def _published_receipt(self) -> str:
        (place,) = self._member.committed([TopicPartition(self._topics.control, 0)], 3 * TIMEOUT_SECONDS)
        if place.error and place.error.code() != KafkaError.NO_ERROR:
            raise KafkaException(place.error)
        # Kafka forgets the offsets of an idle group, which leaves the watermark to go by.
        watermark_ms = self._listener.index.watermark_ms()
        return place.metadata or (f"forgotten {watermark_ms}" if watermark_ms else "")
