"""Slows down the guessing of passwords."""

from collections import OrderedDict
from threading import Lock

_FREE_FAILURES_PER_NAME, _FREE_FAILURES_PER_ADDRESS = 3, 20
_MAX_WAIT_SECONDS, _FORGOTTEN_AFTER_SECONDS = 60, 900


class SignInThrottle:
    """Counts failed sign-ins by user name and by IP address. After a few, each failure doubles the wait."""

    def __init__(self) -> None:
        # Each key's count of failures and the time of its last, oldest first.
        self._failures: OrderedDict[tuple[str, str], tuple[int, float]] = OrderedDict()
        self._lock = Lock()

    def attempt(self, name: str, address: str, now: float) -> float:
        """Returns the seconds left to wait, or 0 if the attempt may go ahead.

        Such an attempt counts as a failure until `succeeded` is called, so parallel guesses gain nothing.
        """
        free = {("name", name[:64]): _FREE_FAILURES_PER_NAME, ("address", address): _FREE_FAILURES_PER_ADDRESS}
        with self._lock:
            while self._failures and next(iter(self._failures.values()))[1] < now - _FORGOTTEN_AFTER_SECONDS:
                self._failures.popitem(last=False)
            wait = 0.0
            for key, allowed in free.items():
                count, last = self._failures.get(key, (0, now))
                if count >= allowed:
                    wait = max(wait, last + min(2 ** (count - allowed + 1), _MAX_WAIT_SECONDS) - now)
            if not wait:
                for key in free:
                    self._failures[key] = self._failures.pop(key, (0, now))[0] + 1, now
            return wait

    def succeeded(self, name: str, address: str) -> None:
        with self._lock:
            self._failures.pop(("name", name), None)
            if found := self._failures.get(("address", address)):
                self._failures["address", address] = found[0] - 1, found[1]
