"""Runs the roles of a detector."""

import gc
import logging
import sys
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from threading import Event, Thread

from fraudstream.run import watchdog
from fraudstream.run.fused import FusedScorer, UnscoredBacklog
from fraudstream.run.lost_offsets import require_offsets
from fraudstream.run.migrations import migrate_redis, migrate_rules
from fraudstream.sandbox.processes import Child
from fraudstream.settings import Settings
from fraudstream_aggregator.follower.live import LiveWindows
from fraudstream_aggregator.repartition import RepartitionProcessor
from fraudstream_aggregator.service import Downstream, open_aggregator
from fraudstream_core.kafka.admin import create_topics
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.metrics import Metrics, RoleHealth
from fraudstream_core.metrics_server import serving_metrics
from fraudstream_core.redis_client import connect_redis
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.loop import OpenProcessor, Worker
from fraudstream_retrainer.service import run_retrainer
from fraudstream_scorer.service import open_scorer

log = logging.getLogger(__name__)

# Decisions go on without these.
_DISPENSABLE = ("retrainer", "console")

Runner = tuple[RoleHealth, Callable[[Event], None]]


def run_roles(
    settings: Settings, roles: Collection[str], stop: Event, skip_gap: bool = False, metrics: str | None = None
) -> None:
    """Runs the roles until `stop` is set or a worker fails. An outage is fatal at startup, and retried later."""
    kafka, registry = Kafka(settings), Metrics()
    runners = _runners(kafka, roles, registry, skip_gap)
    with serving_metrics(metrics, registry) if metrics else nullcontext():
        if not watchdog.restarted():
            _prepare(kafka, roles)
        watchdog.watch(registry.roles, stop)
        # A batch makes many short-lived objects and no cycles, and the commit thread needs the lock only briefly.
        gc.freeze()
        gc.set_threshold(200_000)
        sys.setswitchinterval(0.001)
        _run_together(runners, stop)


def _prepare(kafka: Kafka[Settings], roles: Collection[str]) -> None:
    tokens = ingest_serde(kafka).tokens
    if "aggregator" in roles:
        connect_redis(kafka.settings).close()
    create_topics(kafka)
    # A scorer alone is given tokens, and needs the key only for an id that looks like a card number.
    tokens.check_key(needed=set(roles) != {"scorer"})
    if "aggregator" in roles:
        migrate_redis(kafka)
    if "aggregator" in roles or ("scorer" in roles and tokens.fingerprint()):
        migrate_rules(kafka)


def _runners(kafka: Kafka[Settings], roles: Collection[str], metrics: Metrics, skip_gap: bool) -> list[Runner]:
    runners, features, windows = list[Runner](), kafka.settings.features, LiveWindows(kafka)

    def worker(health: RoleHealth, open_processor: OpenProcessor) -> Callable[[Event], None]:
        return partial(Worker(kafka, open_processor, health, skip_gap).run, check_group=partial(require_offsets, kafka))

    if "aggregator" in roles and "scorer" in roles:
        both, backlog = RoleHealth("aggregator+scorer", metrics), UnscoredBacklog(kafka)
        fused = worker(both, lambda: open_aggregator(kafka, both, FusedScorer(kafka, both, backlog), windows))
        # Its decisions count as the fused worker's, but it has no say in that one's health.
        scorer = worker(RoleHealth(), partial(open_scorer, kafka, features, both))
        runners += [(both, fused), (both, partial(backlog.run, scorer))]
    elif "aggregator" in roles:
        health = RoleHealth("aggregator", metrics)
        runners.append((health, worker(health, partial(open_aggregator, kafka, health, Downstream(), windows))))
    elif "scorer" in roles:
        health = RoleHealth("scorer", metrics)
        runners.append((health, worker(health, partial(open_scorer, kafka, features, health))))
    if "aggregator" in roles and kafka.settings.rekey_from:
        rekeyer = RoleHealth("rekeyer", metrics)
        runners.append((rekeyer, worker(rekeyer, lambda: nullcontext(RepartitionProcessor(kafka, rekeyer)))))
    if "retrainer" in roles:
        health = RoleHealth("retrainer", metrics)
        runners.append((health, partial(run_retrainer, kafka, health)))
    if "console" in roles:
        health = RoleHealth("console", metrics)
        health.error = None
        runners.append((health, partial(_run_console, kafka.settings)))
    return runners


def _run_console(settings: Settings, stop: Event) -> None:
    from fraudstream.console.server import serve

    # The console sets its event when it fails, which must not stop the decisions.
    own_stop = Event()

    def relay() -> None:
        stop.wait()
        own_stop.set()

    Thread(target=relay, name="console-stop", daemon=True).start()
    serve(settings, own_stop)


def _run_together(runners: list[Runner], stop: Event) -> None:
    deciding = any(health.role not in _DISPENSABLE for health, _ in runners)
    with ThreadPoolExecutor(len(runners), "role") as pool:
        running = {pool.submit(runner, stop): health for health, runner in runners}
        try:
            for ended in as_completed(running):
                health, error = running[ended], ended.exception()
                if not (error and deciding and health.role in _DISPENSABLE):
                    break
                health.watched, health.error = False, f"stopped: {error}"
                log.error("The %s has stopped, and the other roles go on. %s", health.role, error)
        finally:
            stop.set()
    for role in running:
        role.result()


def start_roles(settings: Settings, log: Path, *arguments: str) -> Child:
    """Starts `fraudstream run` with these settings in a child process."""
    return Child([sys.executable, "-m", "fraudstream", "run", *arguments], log, settings.environment())
