"""Caches a result that takes seconds to compute, so that pages need not wait for it."""

import logging
import time
from collections.abc import Callable
from threading import Event, Lock, Thread
from typing import Generic, TypeVar

from fraudstream_schemas.errors import FraudstreamError

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MIN_INTERVAL_SECONDS = 10.0
# A result stays fresh for this many times as long as it took, which leaves the CPU to the decisions.
_INTERVAL_FACTOR = 20


class BackgroundCache(Generic[Result]):
    """Returns its last result at once, and recomputes it in a thread when it is asked for and stale."""

    def __init__(self, name: str, compute: Callable[[], Result | None]) -> None:
        self._name, self._compute = name, compute
        self._lock, self._stale_at = Lock(), 0.0
        self._result: Result | None = None
        self.ready = Event()

    def latest(self) -> Result | None:
        """Returns the last result, which is None until `ready` is set."""
        if time.monotonic() >= self._stale_at and self._lock.acquire(blocking=False):
            Thread(target=self._refresh, name=self._name, daemon=True).start()
        return self._result

    def _refresh(self) -> None:
        began = time.monotonic()
        try:
            self._result = self._compute()
        except FileNotFoundError:
            pass  # The retrainer has merged the files that were listed.
        except (FraudstreamError, OSError) as error:
            log.warning("Cannot find the %s: %s", self._name, error)
        finally:
            ended = time.monotonic()
            self._stale_at = ended + max(_MIN_INTERVAL_SECONDS, _INTERVAL_FACTOR * (ended - began))
            self.ready.set()
            self._lock.release()
