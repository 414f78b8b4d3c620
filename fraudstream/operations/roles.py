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

from fraudstream.bus.entry import entry_to
from fraudstream.bus.jobs import Aggregating, Scoring
from fraudstream.bus.kafka import Kafka
from fraudstream.bus.leftovers import Leftovers
from fraudstream.bus.loop import Worker
from fraudstream.bus.pulse import Pulse
from fraudstream.bus.redis import connect_redis
from fraudstream.bus.rekeying import Rekeying
from fraudstream.bus.slow_path import run_retrainer
from fraudstream.operations import watchdog
from fraudstream.operations.card_migration import migrate_rules
from fraudstream.operations.metrics import serving_metrics
from fraudstream.operations.state_migration import migrate_redis
from fraudstream.sandbox.processes import Child
from fraudstream.settings import Settings

log = logging.getLogger(__name__)

# Decisions go on without these.
_DISPENSABLE = ("retrainer", "console")

Runner = tuple[str, Callable[[Event], None]]


def run_roles(
    settings: Settings, roles: Collection[str], stop: Event, skip_gap: bool = False, metrics: str | None = None
) -> None:
    """Until `stop` is set or the fast path fails. A server that is missing at the start is an error; later, a wait."""
    kafka, pulses = Kafka(settings), dict[str, Pulse]()
    runners = _runners(kafka, roles, pulses, skip_gap)
    with serving_metrics(metrics, pulses) if metrics else nullcontext():
        if not watchdog.restarted():
            _prepare(kafka, roles)
        watchdog.watch(pulses, stop)
        # A batch makes many short-lived objects and no cycles, and the commit thread needs the lock only briefly.
        gc.freeze()
        gc.set_threshold(200_000)
        sys.setswitchinterval(0.001)
        _run_together(runners, pulses, stop)


def _prepare(kafka: Kafka, roles: Collection[str]) -> None:
    tokens = entry_to(kafka).tokens
    if "aggregator" in roles:
        connect_redis(kafka.settings).close()
    kafka.create_topics()
    # A scorer alone is given tokens, and needs the key only for an id that looks like a card number.
    tokens.agree(needed=set(roles) != {"scorer"})
    if "aggregator" in roles:
        migrate_redis(kafka)
    if "aggregator" in roles or ("scorer" in roles and tokens.fingerprint()):
        migrate_rules(kafka)


def _runners(kafka: Kafka, roles: Collection[str], pulses: dict[str, Pulse], skip_gap: bool) -> list[Runner]:
    runners: list[Runner] = []
    if "aggregator" in roles:
        leftovers = Leftovers(kafka) if "scorer" in roles else None
        name = "aggregator+scorer" if leftovers else "aggregator"
        pulse = pulses[name] = Pulse()
        runners.append((name, Worker(kafka, partial(Aggregating, kafka, pulse, leftovers), pulse, skip_gap).run))
        if leftovers:
            scorer = Worker(kafka, partial(Scoring, kafka, Pulse(counts=pulse.counts)), Pulse(), skip_gap)
            runners.append((name, partial(leftovers.run, scorer.run)))
        if kafka.settings.rekey_from:
            pulse = pulses["rekeyer"] = Pulse()
            runners.append(("rekeyer", Worker(kafka, partial(Rekeying, kafka, pulse), pulse, skip_gap).run))
    elif "scorer" in roles:
        pulse = pulses["scorer"] = Pulse()
        runners.append(("scorer", Worker(kafka, partial(Scoring, kafka, pulse), pulse, skip_gap).run))
    if "retrainer" in roles:
        pulses["retrainer"] = Pulse()
        runners.append(("retrainer", partial(run_retrainer, kafka, pulses["retrainer"])))
    if "console" in roles:
        pulses["console"] = Pulse(trouble=None)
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


def _run_together(runners: list[Runner], pulses: dict[str, Pulse], stop: Event) -> None:
    deciding = any(name not in _DISPENSABLE for name, _ in runners)
    with ThreadPoolExecutor(len(runners), "role") as pool:
        running = {pool.submit(runner, stop): name for name, runner in runners}
        try:
            for ended in as_completed(running):
                name, error = running[ended], ended.exception()
                if not (error and deciding and name in _DISPENSABLE):
                    break
                pulses[name].excuse()
                pulses[name].trouble = f"stopped: {error}"
                log.error("The %s has stopped, and the other roles go on. %s", name, error)
        finally:
            stop.set()
    for role in running:
        role.result()


def start_roles(settings: Settings, log: Path, *arguments: str) -> Child:
    """`fraudstream run` with these settings, as a process of its own."""
    return Child([sys.executable, "-m", "fraudstream", "run", *arguments], log, settings.environment())
