"""A retrainer on real Kafka, in a thread of the test, and the records that drive it."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import msgspec

from fraudstream.bus import headers
from fraudstream.bus.control import ControlListener
from fraudstream.bus.pulse import Pulse
from fraudstream.bus.slow_path import run_retrainer
from fraudstream_retrainer.home import Home
from fraudstream_retrainer.registry import Entry
from fraudstream_schemas.control import Tick, in_chunks
from fraudstream_schemas.encoding import arrow_messages
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.bundle import Bundle
from fraudstream_scorer.releases import new_release
from tests.support.detector import eventually


@contextmanager
def retrainer_of(detector):
    """Yields a function that waits for a condition, and raises at once whatever ends the retrainer."""
    pulse, stop = Pulse(), Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_retrainer, detector.kafka, pulse, stop)

        def until(condition):
            return eventually(lambda: (running.done() and running.result()) or condition(), 90)

        until.pulse = pulse
        try:
            until(lambda: "closed_until_seconds" in pulse.levels)
            yield until
        finally:
            stop.set()
        running.result()


def close_day(detector, until, time_ms):
    tick = Tick(secrets.token_hex(4), to_datetime(time_ms), {}, {})
    with ControlListener(detector.kafka, load=False) as listener:
        detector.publish([tick])
        until(lambda: listener.answer[0] == tick.id)


def send_scored(detector, batch):
    """As a worker hands its rows to the retrainer."""
    producer = detector.kafka.producer()
    for message in arrow_messages(batch):
        producer.produce(detector.topics.features, message, partition=0, headers={headers.SCORED: "1"})
    assert producer.flush(30) == 0


def variant(bundle, number):
    """Another version, which scores the same."""
    return Bundle(bundle.manifest, bundle.model + b" " * number)


def saved(detector, *bundles, merchant_risk=()):
    registry = Home(detector.settings.home).registry
    for bundle in bundles:
        registry.save(bundle, list(merchant_risk))
        registry.record(Entry(bundle.version, bundle.manifest.training.as_of, "test", False, ""))
    return registry


def stored_release(bundle, effective_from_ms, why, thresholds=None):
    """In the first released form, in which each release has a copy of the bundle."""
    release = new_release(bundle.version, thresholds or bundle.manifest.thresholds, effective_from_ms, why)
    release = msgspec.structs.replace(release, rollback=why.startswith("rolled back"))
    return [*in_chunks(release.own_blob, bundle.zipped()), release]
