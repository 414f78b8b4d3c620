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
from fraudstream.run.card_migration import migrate_rules
from fraudstream.run.fused import UnscoredBacklog
from fraudstream.run.state_migration import migrate_redis
from fraudstream.sandbox.processes import Child
from fraudstream.settings import Settings
from fraudstream_aggregator.repartition import RepartitionProcessor
from fraudstream_aggregator.service import AggregatorProcessor, ScorerProcessor
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.metrics import RoleHealth
from fraudstream_core.metrics_server import serving_metrics
from fraudstream_core.redis_client import connect_redis
from fraudstream_core.serde.ingest import ingest_serde
from fraudstream_core.worker.loop import Worker
from fraudstream_retrainer.service import run_retrainer

log = logging.getLogger(__name__)

# Decisions go on without these.
_DISPENSABLE = ("retrainer", "console")

Runner = tuple[str, Callable[[Event], None]]


def run_roles(
    settings: Settings, roles: Collection[str], stop: Event, skip_gap: bool = False, metrics: str | None = None
) -> None:
    """Until `stop` is set or the fast path fails. A server that is missing at the start is an error; later, a wait."""
    kafka, healths = Kafka(settings), dict[str, RoleHealth]()
    runners = _runners(kafka, roles, healths, skip_gap)
    with serving_metrics(metrics, healths) if metrics else nullcontext():
        if not watchdog.restarted():
            _prepare(kafka, roles)
        watchdog.watch(healths, stop)
        # A batch makes many short-lived objects and no cycles, and the commit thread needs the lock only briefly.
        gc.freeze()
        gc.set_threshold(200_000)
        sys.setswitchinterval(0.001)
        _run_together(runners, healths, stop)


def _prepare(kafka: Kafka, roles: Collection[str]) -> None:
    tokens = ingest_serde(kafka).tokens
    if "aggregator" in roles:
        connect_redis(kafka.settings).close()
    kafka.create_topics()
    # A scorer alone is given tokens, and needs the key only for an id that looks like a card number.
    tokens.agree(needed=set(roles) != {"scorer"})
    if "aggregator" in roles:
        migrate_redis(kafka)
    if "aggregator" in roles or ("scorer" in roles and tokens.fingerprint()):
        migrate_rules(kafka)


def _runners(kafka: Kafka, roles: Collection[str], healths: dict[str, RoleHealth], skip_gap: bool) -> list[Runner]:
    runners: list[Runner] = []
    if "aggregator" in roles:
        leftovers = UnscoredBacklog(kafka) if "scorer" in roles else None
        name = "aggregator+scorer" if leftovers else "aggregator"
        health = healths[name] = RoleHealth()
        runners.append(
            (name, Worker(kafka, partial(AggregatorProcessor, kafka, health, leftovers), health, skip_gap).run)
        )
        if leftovers:
            scorer = Worker(
                kafka, partial(ScorerProcessor, kafka, RoleHealth(counts=health.counts)), RoleHealth(), skip_gap
            )
            runners.append((name, partial(leftovers.run, scorer.run)))
        if kafka.settings.rekey_from:
            health = healths["rekeyer"] = RoleHealth()
            runners.append(
                ("rekeyer", Worker(kafka, partial(RepartitionProcessor, kafka, health), health, skip_gap).run)
            )
    elif "scorer" in roles:
        health = healths["scorer"] = RoleHealth()
        runners.append(("scorer", Worker(kafka, partial(ScorerProcessor, kafka, health), health, skip_gap).run))
    if "retrainer" in roles:
        healths["retrainer"] = RoleHealth()
        runners.append(("retrainer", partial(run_retrainer, kafka, healths["retrainer"])))
    if "console" in roles:
        healths["console"] = RoleHealth(trouble=None)
        runners.append(("console", partial(_run_console, kafka.settings)))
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


def _run_together(runners: list[Runner], healths: dict[str, RoleHealth], stop: Event) -> None:
    deciding = any(name not in _DISPENSABLE for name, _ in runners)
    with ThreadPoolExecutor(len(runners), "role") as pool:
        running = {pool.submit(runner, stop): name for name, runner in runners}
        try:
            for ended in as_completed(running):
                name, error = running[ended], ended.exception()
                if not (error and deciding and name in _DISPENSABLE):
                    break
                healths[name].excuse()
                healths[name].trouble = f"stopped: {error}"
                log.error("The %s has stopped, and the other roles go on. %s", name, error)
        finally:
            stop.set()
    for role in running:
        role.result()


def start_roles(settings: Settings, log: Path, *arguments: str) -> Child:
    """`fraudstream run` with these settings, as a process of its own."""
    return Child([sys.executable, "-m", "fraudstream", "run", *arguments], log, settings.environment())
