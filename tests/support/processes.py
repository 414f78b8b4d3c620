"""Runs `python -m MODULE` in a child process, without the two or three seconds that its imports take.

Children are forked from a server that has imported `tests.support.preload`. Each is a real process with its own
environment, signals and exit code. Set `TESTS_FORK=0` to start a new interpreter for each instead.
"""

import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from threading import Lock

from fraudstream.sandbox.processes import Child

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
# Starting a process reads the exit codes of all others, and each can be read only once.
_EXIT_CODES = Lock()


def _interpreter_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(("PYTHON", "LANG", "LC_", "NUMBA_"))}


_INTERPRETER_VARIABLES = _interpreter_variables(os.environ)


def _can_fork(environment):
    """A fork is too late for the variables that an interpreter reads as it starts."""
    return os.environ.get("TESTS_FORK") == "1" and _interpreter_variables(environment) == _INTERPRETER_VARIABLES


def start_module(arguments, log, environment, fork=True):
    """Starts the module that the first argument names, and returns its `Child`."""
    arguments = list(map(str, arguments))
    if fork and _can_fork(environment):
        return _ForkedChild(arguments, log, environment)
    return Child([sys.executable, "-m", *arguments], log, environment)


def run_module(arguments, environment=None, fork=True, timeout_seconds=600):
    """Runs the module that the first argument names to its end, and returns its `CompletedProcess`."""
    arguments, environment = list(map(str, arguments)), dict(os.environ if environment is None else environment)
    if not (fork and _can_fork(environment)):
        command = [sys.executable, "-m", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=timeout_seconds)
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = _ForkedProcess(arguments, environment, stdout, stderr)
        try:
            code = process.wait(timeout_seconds)
        finally:
            process.send_signal(signal.SIGKILL)
        assert code is not None, f"{arguments} did not end"
        return subprocess.CompletedProcess(arguments, code, stdout.read_text(), stderr.read_text())


class _ForkedProcess:
    """The part of `subprocess.Popen` that tests use."""

    def __init__(self, arguments, environment, stdout, stderr):
        for path in (stdout, stderr):
            path.touch()
        self._process = _CONTEXT.Process(target=_main, args=(arguments, environment, stdout, stderr))
        with _EXIT_CODES:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _EXIT_CODES:
            return self._process.exitcode

    def wait(self, seconds=None):
        """Returns the exit code, or None if the time runs out."""
        multiprocessing.connection.wait([self._process.sentinel], seconds)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)


class _ForkedChild(Child):
    def __init__(self, arguments, log, environment):
        self.log, self.process = log, _ForkedProcess(arguments, environment, log, log)
        # Kills the child if this process dies first, which closes the pipe.
        command = ["sh", "-c", 'read line || kill -9 "$0"', str(self.process.pid)]
        self._watchdog = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)

    def stop(self, grace_seconds=20):
        if grace_seconds:
            self.process.send_signal(signal.SIGTERM)
            self.process.wait(grace_seconds)
        self.process.send_signal(signal.SIGKILL)
        if self._watchdog.returncode is None:
            self._watchdog.communicate(b"\n")
        return self.process.wait()


def _main(arguments, environment, stdout, stderr):
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    time.tzset()
    tempfile.tempdir = None
    sys.argv, sys.orig_argv = arguments, [sys.executable, "-m", *arguments]
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
