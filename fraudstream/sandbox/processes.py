"""Child processes that never outlive their parent."""

import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

# Kills the child once the parent's end of the pipe closes, which even a SIGKILL of the parent does.
_WATCHDOG = "import os, sys\nif not sys.stdin.read(1): os.kill(int(sys.argv[1]), 9)"


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in sockets]


class Child:
    """A process that writes to a log file. It has its own session, so Ctrl-C reaches only the parent."""

    def __init__(self, command: Sequence[str | Path], log: Path, environment: Mapping[str, str] | None = None) -> None:
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
            )
        watchdog = [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self.process.pid)]
        self._watchdog = subprocess.Popen(watchdog, stdin=subprocess.PIPE, start_new_session=True)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def log_tail(self) -> str:
        return " ".join(self.log.read_text(errors="replace").splitlines()[-3:])

    def stop(self, grace_seconds: float = 20) -> int:
        """Sends SIGTERM, then SIGKILL after `grace_seconds`, and returns the exit code. With 0 it only kills."""
        if grace_seconds:
            self.process.terminate()
        try:
            self.process.wait(grace_seconds)
        except subprocess.TimeoutExpired:
            self.process.kill()
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"x")
        return self.process.wait()
