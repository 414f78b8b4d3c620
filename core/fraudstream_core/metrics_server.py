"""A process's Prometheus metrics and its health check, over HTTP."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fraudstream_core.metrics import RoleHealth
from fraudstream_schemas.errors import BadSetting

_COUNTS = {
    "records": "Records handled from the role's topic.",
    "rebuilt_records": "Records applied again, without output, to rebuild state.",
    "repeats": "Identical repeats, which get no second decision.",
    "skipped_records": "Deletes and tombstones, which are no payments or labels.",
    "decisions": "Decisions made.",
    "alerts": "Decisions other than allow.",
    "dead_letters": "Records refused.",
    "archived_rows": "Transactions taken into the archive.",
    "labels": "Labels taken into the archive.",
    "promotions": "Models made live.",
    "day_close_errors": "Steps of a day's close that failed, such as a training.",
    "restarts": "Times that the role went back to its last commit.",
}
_LEVELS = {
    "lag_records": "Records that wait in this worker's partitions.",
    "partitions": "Partitions that this worker holds.",
    "waiting_partitions": "Partitions that wait for a first model.",
    "cache_bytes": "Card history held in memory.",
    "split_cards": "Cards that arrive on more than one partition.",
    "leading": "1 for the retrainer at work, 0 for one that stands by.",
    "closed_until_seconds": "The end of the last closed day, in event time since 1970.",
    "budget_overrun": "1 while the model's alerts overrun the budget.",
    "drift_alarm": "1 while the latest drift report is an alarm.",
}


class _Pulses(Collector):
    def __init__(self, healths: Mapping[str, RoleHealth]) -> None:
        self._healths = healths

    def collect(self) -> Iterator[Metric]:
        healthy = GaugeMetricFamily("fraudstream_healthy", "1 while the role can work.", labels=["role"])
        counts = {
            name: CounterMetricFamily(f"fraudstream_{name}", text, labels=["role"]) for name, text in _COUNTS.items()
        }
        levels = {
            name: GaugeMetricFamily(f"fraudstream_{name}", text, labels=["role"]) for name, text in _LEVELS.items()
        }
        for role, health in self._healths.items():
            healthy.add_metric([role], health.trouble is None)
            for name, counter in counts.items():
                counter.add_metric([role], health.counts[name])
            for name, value in health.levels.copy().items():
                levels[name].add_metric([role], value)
        yield from (healthy, *counts.values(), *levels.values())


@contextmanager
def serving_metrics(address: str, healths: Mapping[str, RoleHealth]) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadSetting(f"--metrics takes HOST:PORT, such as 127.0.0.1:9100, and not {address!r}")
    registry = CollectorRegistry()
    registry.register(_Pulses(healths))
    ProcessCollector(registry=registry)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                self._answer(HTTPStatus.OK, CONTENT_TYPE_LATEST, generate_latest(registry))
            elif path == "/health":
                troubles = {role: health.trouble for role, health in healths.items()}
                status = HTTPStatus.SERVICE_UNAVAILABLE if any(troubles.values()) else HTTPStatus.OK
                states = {role: trouble or "ok" for role, trouble in troubles.items()}
                self._answer(status, "application/json", json.dumps(states).encode())
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def _answer(self, status: HTTPStatus, kind: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """A scrape is no news."""

    try:
        server = ThreadingHTTPServer((host, int(port)), Handler)
    except OSError as error:
        raise BadSetting(f"Cannot serve metrics on {address}: {error.strerror}") from error
    with server:
        Thread(target=server.serve_forever, args=(0.1,), name="metrics", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
