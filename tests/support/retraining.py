"""A retrainer on real Kafka, in a thread of the test, and the records that drive it."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import msgspec

from fraudstream_core.control.listener import ControlListener
from fraudstream_core.kafka import headers
from fraudstream_core.metrics import RoleHealth
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.service import run_retrainer
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_schemas.codecs.arrow import arrow_messages
from fraudstream_schemas.control import Barrier, to_chunks
from fraudstream_schemas.time import to_datetime
from fraudstream_scorer.model.bundle import Bundle
from fraudstream_scorer.model.releases import new_release
from tests.support.detector import eventually


@contextmanager
def running_retrainer(detector):
    """Yields a function that waits for a condition, and raises at once whatever ends the retrainer."""
    health, stop = RoleHealth(), Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run_retrainer, detector.kafka, health, stop)

        def until(condition):
            return eventually(lambda: (running.done() and running.result()) or condition(), 90)

        until.health = health
        try:
            until(lambda: closed_until_seconds(health) is not None)
            yield until
        finally:
            stop.set()
        running.result()


def closed_until_seconds(health):
    return health.metrics.registry.get_sample_value("fraudstream_closed_until_seconds", {"role": health.role})


def close_day(detector, until, time_ms):
    barrier = Barrier(secrets.token_hex(4), to_datetime(time_ms), {}, {})
    with ControlListener(detector.kafka) as listener:
        detector.publish([barrier])
        until(lambda: listener.acknowledged_id == barrier.id)


def send_scored(detector, batch):
    """As a worker hands its rows to the retrainer."""
    producer = detector.kafka.producer()
    for message in arrow_messages(batch):
        producer.produce(detector.topics.features, message, partition=0, headers={headers.SCORED: "1"})
    assert producer.flush(30) == 0


def other_version(bundle, number):
    """Another version, which scores the same."""
    return Bundle(bundle.manifest, bundle.model + b" " * number)


def save_bundles(detector, *bundles, merchant_risk=()):
    registry = DataDir(detector.settings.home).registry
    for bundle in bundles:
        registry.save(bundle, list(merchant_risk))
        registry.register(ModelRecord(bundle.version, bundle.manifest.training.as_of, "test", False, ""))
    return registry


def stored_release(bundle, effective_from_ms, why, thresholds=None):
    """In the first released form, in which each release has a copy of the bundle."""
    release = new_release(bundle.version, thresholds or bundle.manifest.thresholds, effective_from_ms, why)
    release = msgspec.structs.replace(release, rollback=why.startswith("rolled back"))
    return [*to_chunks(release.own_blob, bundle.zipped()), release]
