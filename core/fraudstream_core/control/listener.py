"""Follows the control topic, and writes to it."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from confluent_kafka import Message

from fraudstream_core.control.index import ControlIndex, key_of
from fraudstream_core.control.records import readable_control
from fraudstream_core.kafka.cluster import TIMEOUT_SECONDS, Kafka, at_end
from fraudstream_schemas.control import Barrier, BarrierAck, KeyFingerprint
from fraudstream_schemas.errors import Unreachable
from fraudstream_scorer.controls import Controls

log = logging.getLogger(__name__)


def wall_ms() -> int:
    return int(time.time() * 1000)


class ControlListener:
    """Reads in a thread of its own, so that a model is loaded while the last one still scores."""

    def __init__(self, kafka: Kafka, load: bool = True) -> None:
        """Without `load`, `controls` stays empty, for a process that decides nothing."""
        self.controls, self.index, self._load = Controls(kafka.settings.features), ControlIndex(), load
        self.tick: Barrier | None = None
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
        elif isinstance(record, Barrier):
            self.tick = record
        elif isinstance(record, KeyFingerprint):
            self.has_card_key = True
        elif isinstance(record, BarrierAck):
            self.answer = record.id, message.offset() or 0
        elif record and self._load:
            try:
                self.controls.apply(record)
            except (OSError, StopIteration, TypeError) as error:
                log.error("The control record %s is ignored: its data is damaged (%r)", record.key, error)
