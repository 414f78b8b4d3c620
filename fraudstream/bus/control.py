"""Follows the control topic, and writes to it."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from typing import Self

import msgspec
from confluent_kafka import Message

from fraudstream.bus.commits import Outbox, transaction
from fraudstream.bus.control_index import ControlIndex, key_of
from fraudstream.bus.kafka import TIMEOUT_SECONDS, Kafka, at_end
from fraudstream.bus.sending import Records
from fraudstream_schemas.control import ControlRecord, KeyFingerprint, Release, Tick, TickAnswer, decode_control
from fraudstream_schemas.encoding import encode
from fraudstream_schemas.errors import Unreachable
from fraudstream_scorer.bundle import Bundle
from fraudstream_scorer.controls import Controls

log = logging.getLogger(__name__)


def wall_ms() -> int:
    return int(time.time() * 1000)


def control_records(kafka: Kafka, records: Iterable[ControlRecord]) -> Records:
    records = list(records)
    return Records(kafka.topics.control, encode(records), [record.key for record in records])


def add_control(outbox: Outbox, kafka: Kafka, records: Iterable[ControlRecord]) -> None:
    outbox.add(*control_records(kafka, records))


def publish_control(kafka: Kafka, records: Iterable[ControlRecord]) -> None:
    """All of the records or none."""
    with transaction(kafka, f"publisher-{secrets.token_hex(6)}") as outbox:
        add_control(outbox, kafka, records)


def readable_control(message: Message) -> ControlRecord | None:
    try:
        return decode_control(value) if (value := message.value()) else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        log.error("The control record at offset %s is ignored: %s", message.offset(), error)
        return None


def read_index(kafka: Kafka) -> ControlIndex:
    index = ControlIndex()
    for message in kafka.read_all(kafka.topics.control):
        index.note(message, readable_control(message) if key_of(message).startswith(ControlIndex.DECODED) else None)
    return index


def read_bundle(kafka: Kafka, release: Release) -> Bundle:
    controls = Controls(kafka.settings.features)
    for message in kafka.read_all(kafka.topics.control):
        wanted = key_of(message).rpartition("/")[0] in (release.blob, release.own_blob)
        if wanted and (record := readable_control(message)):
            controls.apply(record)
    return Bundle.unzipped(release.model, controls.releases.zipped_bundle(release))


class ControlListener:
    """Reads in a thread of its own, so that a model is loaded while the last one still scores."""

    def __init__(self, kafka: Kafka, load: bool = True) -> None:
        """Without `load`, `controls` stays empty, for a process that decides nothing."""
        self.controls, self.index, self._load = Controls(kafka.settings.features), ControlIndex(), load
        self.tick: Tick | None = None
        self.has_card_key = False
        # The last answer's tick and offset.
        self.answer: tuple[str, int] = ("", -1)
        self._kafka, self._position = kafka, 0
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._listen, name="control", daemon=True)
        self._consumer = kafka.reader(kafka.topics.control, **{"enable.partition.eof": True})

    def __enter__(self) -> Self:
        self._thread.start()
        try:
            self.catch_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        self._consumer.close()

    def catch_up(self) -> None:
        end = self._kafka.offsets(self._kafka.topics.control)[0]
        if not self.wait_for(lambda: self._position >= end, 3 * TIMEOUT_SECONDS):
            raise Unreachable(f"Cannot read {self._kafka.topics.control} to its end")

    def reach(self, offset: int) -> None:
        """Waits for the record at the offset, or for the topic's end if it has no such record."""
        if not self.wait_for(lambda: self._position > offset, 0.05):
            self.catch_up()

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            reached = self._changed.wait_for(lambda: self._failure is not None or condition(), seconds)
        self.check()
        return reached

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _listen(self) -> None:
        try:
            while not self._closing.is_set():
                if (first := self._consumer.poll(0.1)) is None:
                    continue
                position = self._position
                for message in (first, *self._consumer.consume(10_000, 0)):
                    position = (message.offset() or 0) + (not at_end(message))
                    if not at_end(message):
                        self._apply(message)
                if at_end(message):
                    self.controls.prepare()
                with self._changed:
                    self._position = position
                    self._changed.notify_all()
        except Exception as error:  # Raised again in the thread that depends on this one.
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _apply(self, message: Message) -> None:
        self.index.note(message, record := readable_control(message))
        if not message.value():
            self.controls.remove(key_of(message))
        elif isinstance(record, Tick):
            self.tick = record
        elif isinstance(record, KeyFingerprint):
            self.has_card_key = True
        elif isinstance(record, TickAnswer):
            self.answer = record.id, message.offset() or 0
        elif record and self._load:
            try:
                self.controls.apply(record)
            except (OSError, StopIteration, TypeError) as error:
                log.error("The control record %s is ignored: its data is damaged (%r)", record.key, error)
