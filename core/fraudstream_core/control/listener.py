"""Follows the control topic in a thread of its own, so that a model is loaded while the last one still scores."""

import threading
from collections.abc import Callable
from typing import Self

from fraudstream_core.control.handler import ControlHandler
from fraudstream_core.control.index import ControlIndex, key_of
from fraudstream_core.control.records import try_decode_control
from fraudstream_core.kafka.records import Record, TopicPartition
from fraudstream_core.kafka.transport import BEGINNING, TIMEOUT_SECONDS, Transport
from fraudstream_schemas.control import Barrier, BarrierAck, KeyFingerprint
from fraudstream_schemas.errors import Unreachable


class ControlListener:
    """Passes each record to the handlers. Entering it waits until the topic has been read to its end."""

    def __init__(self, kafka: Transport, *handlers: ControlHandler) -> None:
        self.index, self.has_card_key = ControlIndex(), False
        self.barrier: Barrier | None = None
        # The id of the last barrier that the retrainer has acknowledged, and the offset of that record.
        self.acknowledged_id, self.acknowledged_offset = "", -1
        self._kafka, self._handlers, self._position = kafka, handlers, 0
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._listen, name="control", daemon=True)

    def __enter__(self) -> Self:
        self._first_end = self._kafka.offsets(self._kafka.topics.control)[0]
        tps, self._reader = self._kafka.topic_partitions(self._kafka.topics.control), self._kafka.open_reader()
        self._reader.assign(dict.fromkeys(tps, BEGINNING))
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
        self._reader.close()

    def catch_up(self) -> None:
        end = self._kafka.offsets(self._kafka.topics.control)[0]
        if not self.wait_for(lambda: self._position >= end, 3 * TIMEOUT_SECONDS):
            raise Unreachable(f"Cannot read {self._kafka.topics.control} to its end")

    def wait_for_offset(self, offset: int) -> None:
        """Waits for the record at the offset, or for the topic's end if it has no such record."""
        if offset and not self.wait_for(lambda: self._position > offset, 0.05):
            self.catch_up()

    def wait_for(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            reached = self._changed.wait_for(lambda: self._failure is not None or condition(), seconds)
        self.check()
        return reached

    def check(self) -> None:
        """Raises whatever has ended the listener's thread."""
        if self._failure:
            raise self._failure

    def _listen(self) -> None:
        tp, started = TopicPartition(self._kafka.topics.control, 0), False
        try:
            while not self._closing.is_set():
                for batch in self._reader.poll(0.1).values():
                    for record in batch:
                        self._apply(record)
                    started |= tp in self._reader.at_end or self._reader.positions[tp] >= self._first_end
                    for handler in self._handlers if started else ():
                        handler.prepare()
                    with self._changed:
                        self._position = max(0, self._reader.positions[tp])
                        self._changed.notify_all()
        except Exception as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _apply(self, record: Record) -> None:
        self.index.add(record, control := try_decode_control(record))
        if isinstance(control, Barrier):
            self.barrier = control
        elif isinstance(control, BarrierAck):
            # The offset comes first, as another thread waits for the id.
            self.acknowledged_offset, self.acknowledged_id = record.offset, control.id
        self.has_card_key |= isinstance(control, KeyFingerprint)
        for handler in self._handlers:
            if control:
                handler.apply(control)
            elif not record.value:
                handler.remove(key_of(record))
