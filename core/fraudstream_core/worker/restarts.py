"""Restarts a role from its last commit after an outage."""

import gc
import logging
from collections.abc import Callable
from threading import Event

from fraudstream_core.metrics import RoleHealth
from fraudstream_core.redis_client import REDIS_ERRORS
from fraudstream_schemas.errors import Unreachable

log = logging.getLogger(__name__)

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.1, 3.0


def keep_running(session: Callable[[], None], stop: Event, health: RoleHealth | None = None) -> None:
    """Calls `session` until told to stop, with backoff. Each call starts from what is stored, as after a crash."""
    health, seconds = health or RoleHealth(), _FIRST_WAIT_SECONDS
    while not stop.is_set():
        health.watched = False
        try:
            session()
            continue
        except REDIS_ERRORS as error:
            cause = f"Redis: {error}"
        except Unreachable as error:
            cause = str(error)
        health.heartbeat()
        if cause != health.error:
            log.warning("Waiting to start again from the last commit. %s", cause)
        seconds = min(2 * seconds, _LONGEST_WAIT_SECONDS) if health.error else _FIRST_WAIT_SECONDS
        health.error = cause
        health.count(restarts=1)
        # The collector runs seldom, and a failed session's models and cards must not pile up.
        gc.collect()
        stop.wait(seconds)
    health.watched = False
