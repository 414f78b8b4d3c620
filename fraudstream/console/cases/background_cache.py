"""A result that takes seconds to work out, kept fresh for pages that must not wait so long."""

import logging
import time
from collections.abc import Callable
from threading import Event, Lock, Thread
from typing import Generic, TypeVar

from fraudstream_schemas.errors import FraudstreamError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MIN_INTERVAL_SECONDS = 10.0
# Resting this many times as long as the work took leaves the processor to the decisions.
_REST = 20


class BackgroundCache(Generic[Result]):
    """The work is done in a thread of its own, and only when someone asks and the last result is old."""

    def __init__(self, name: str, work: Callable[[], Result | None]) -> None:
        self._name, self._work = name, work
        self._lock, self._due = Lock(), 0.0
        self._result: Result | None = None
        self.ready = Event()

    def latest(self) -> Result | None:
        """At once, so None until `ready`."""
        if time.monotonic() >= self._due and self._lock.acquire(blocking=False):
            Thread(target=self._refresh, name=self._name, daemon=True).start()
        return self._result

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            self._result = self._work()
        except FileNotFoundError:
            pass  # The retrainer has merged the files that were listed.
        except (FraudstreamError, OSError) as error:
            log.warning("Cannot find the %s: %s", self._name, error)
        finally:
            ended = time.monotonic()
            self._due = ended + max(_MIN_INTERVAL_SECONDS, _REST * (ended - began))
            self.ready.set()
            self._lock.release()
