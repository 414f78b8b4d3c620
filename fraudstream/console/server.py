"""Runs the console: the web server, and beside it the threads that talk to Kafka."""

import logging
import socket
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import closing
from functools import partial
from threading import Event

from fraudstream.settings import Settings
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.worker.restarts import keep_running
from fraudstream_schemas.errors import BadSetting, importing_extra

log = logging.getLogger(__name__)


def serve(settings: Settings, stop: Event) -> None:
    """Runs the console until `stop` is set. If a thread fails, this sets `stop` and raises the thread's error."""
    with importing_extra("console"):
        import python_multipart  # noqa: F401  Starlette would miss it only at the first form.
        import uvicorn

        from fraudstream.console.app import create_app
        from fraudstream.console.auth.proxies import behind_proxies
        from fraudstream.console.context import Console
        from fraudstream.console.db.database import Database
        from fraudstream.console.sync.ingest import ingest
        from fraudstream.console.sync.label_sender import send_labels

    kafka = Kafka(settings)
    with listening(settings.listen) as listener, closing(Database(settings)) as database:
        console = Console(kafka, database)
        config = uvicorn.Config(
            behind_proxies(create_app(console), settings.console.proxy_hops),
            proxy_headers=False,
            lifespan="off",
            log_config=None,
            log_level="warning",
            # The URL of a sign-in link holds a secret.
            access_log=False,
            server_header=False,
            timeout_keep_alive=75,
            timeout_graceful_shutdown=5,
        )
        server = uvicorn.Server(config)
        gateway, web_stopped = console.gateway, Event()
        tasks: list[Callable[[Event], None]] = [gateway.listen, gateway.store_answers, gateway.resolve_duplicates]
        tasks += [partial(ingest, kafka, database), partial(send_labels, kafka, database), console.lookup.keep_sorted]
        log.info("The console is at http://%s", settings.listen)
        if not console.accounts.all():
            log.info("It has no users yet. Add one with `fraudstream users add NAME --role admin`.")
        with ThreadPoolExecutor(len(tasks) + 1, "console") as pool:
            web = pool.submit(server.run, [listener])
            running = [web, *(pool.submit(keep_running, partial(task, web_stopped), web_stopped) for task in tasks)]
            try:
                while not (stop.is_set() or wait(running, 0.1, FIRST_COMPLETED).done):
                    pass
            finally:
                stop.set()
                # The requests in flight still need the other threads for their answers.
                server.should_exit = True
                wait([web])
                web_stopped.set()
        for future in running:
            future.result()


def listening(address: str) -> socket.socket:
    """Returns a socket that listens on `HOST:PORT`."""
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host.strip("[]"), int(port)), family=family, backlog=2048)
    except OSError as error:
        raise BadSetting(f"Cannot listen on {address}: {error.strerror}. Set FRAUDSTREAM_LISTEN.") from error
    # Connections inherit this. Without it, a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
