"""Re-executes the process when a role hangs, since the Kafka client does not honour all its timeouts."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from threading import Event, Thread

from fraudstream_core.metrics import RoleHealth

log = logging.getLogger(__name__)

# Longer than any wait with a timeout of its own.
HUNG_SECONDS = 45
_RESTARTED = "_FRAUDSTREAM_RESTARTED"


def restarted() -> bool:
    return _RESTARTED in os.environ


def watch(roles: Mapping[str, RoleHealth], stop: Event) -> None:
    Thread(target=_watch, args=(roles, stop), name="watchdog", daemon=True).start()


def _watch(roles: Mapping[str, RoleHealth], stop: Event) -> None:
    # It counts its own wakings, so the time for which the whole process was paused does not count.
    while True:
        time.sleep(1)
        for name, health in roles.items():
            health.silent_seconds += 1
            if health.watched and health.silent_seconds > HUNG_SECONDS:
                # A hung client cannot be ended from within, and may hold its partitions. A crash is safe.
                log.error("The %s has hung for %d s, so the process ends or starts again", name, HUNG_SECONDS)
                log.error("Its threads were at %s", _stack_traces())
                if stop.is_set():
                    os._exit(1)
                os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_RESTARTED: "1"})


def _stack_traces() -> str:
    stacks = (traceback.extract_stack(frame, limit=4) for frame in sys._current_frames().values())
    return "; ".join(" > ".join(f"{Path(at.filename).name}:{at.lineno}" for at in stack) for stack in stacks)
