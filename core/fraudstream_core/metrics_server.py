"""Serves `/metrics` and `/health` over HTTP."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from threading import Thread

from prometheus_client import MetricsHandler

from fraudstream_core.metrics import Metrics
from fraudstream_schemas.errors import BadSetting


@contextmanager
def serving_metrics(address: str, metrics: Metrics) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise BadSetting(f"--metrics takes HOST:PORT, such as 127.0.0.1:9100, and not {address!r}")

    class Handler(MetricsHandler):
        timeout, registry = 10, metrics.registry

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                return super().do_GET()
            if path != "/health":
                return self.send_error(HTTPStatus.NOT_FOUND)
            errors = {role: health.error for role, health in metrics.roles.items()}
            self.send_response(HTTPStatus.SERVICE_UNAVAILABLE if any(errors.values()) else HTTPStatus.OK)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({role: error or "ok" for role, error in errors.items()}).encode())
            return None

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
