from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

from fraudstream_core.metrics import RoleHealth
from tests.support.detector import eventually


@contextmanager
def running(role):
    """Runs `role(health, stop)` in a thread. Yields a function that waits for a condition, or raises its error."""
    health, stop = RoleHealth(), Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(role, health, stop)

        def until(condition):
            return eventually(lambda: (future.done() and future.result()) or condition(), 60)

        until.metric = lambda name: health.metrics.registry.get_sample_value(f"fraudstream_{name}", {"role": ""})
        try:
            yield until
        finally:
            stop.set()
        future.result()
