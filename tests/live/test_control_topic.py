"""The control topic under Kafka's compaction: what it keeps, and that a restarted worker makes the same of it."""

import logging
from collections import Counter

import numpy as np
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from fraudstream_aggregator.fraud_history.outcomes import STATS_FIELDS, stats_to_batch
from fraudstream_core.control.index import KEPT_RULE_VERSIONS, key_of
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.release_history import KEPT_RELEASES
from fraudstream_core.hashing import fingerprints
from fraudstream_retrainer.deployment import manual
from fraudstream_schemas.codecs.arrow import to_arrow
from fraudstream_schemas.control import BarrierAck, OutcomeChanges, Rule, Rules, Thresholds, to_chunks
from fraudstream_schemas.time import DAY_MS, day_start, to_datetime
from fraudstream_scorer.controls import ScorerControls
from tests.support.detector import eventually
from tests.support.retraining import other_version, running_retrainer, save_bundles, stored_release
from tests.support.rows import NOON_MS, batch_of, between, payment

TODAY_MS = day_start(NOON_MS)


def configure(kafka, kind, name, settings):
    entries = [ConfigEntry(*each, incremental_operation=AlterConfigOpType.SET) for each in settings.items()]
    resource = ConfigResource(kind, name, incremental_configs=entries)
    kafka.admin.incremental_alter_configs([resource])[resource].result()


def compact(detector):
    """Has the broker's cleaner run until each key is left once, and returns the keys that have a value."""
    kafka, topic = detector.kafka, detector.topics.control
    for broker in kafka.admin.list_topics(timeout=10).brokers:
        configure(kafka, "broker", str(broker), {"log.cleaner.backoff.ms": "200"})
    configure(kafka, "topic", topic, {"segment.ms": "50", "min.cleanable.dirty.ratio": "0", "delete.retention.ms": "0"})

    def compacted():
        # A new record closes the segment, which the cleaner must wait for.
        detector.publish([BarrierAck("")])
        messages = [each for each in kafka.read_all(topic) if key_of(each) != BarrierAck("").key]
        keys = [key_of(each) for each in messages if each.value]
        return len(set(keys)) == len(messages) and keys

    return eventually(compacted)


def merchant_records(day, frauds, whole=False):
    """At the midnight of `day`, the frauds of the merchant `m` on each of some days. Day 0 is today."""
    time = to_datetime(TODAY_MS + day * DAY_MS)
    (merchant,) = fingerprints(batch_of([payment("t", merchant_id="m")])["merchant_id"])
    rows = np.zeros((len(frauds), len(STATS_FIELDS)), np.int64)
    rows[:, :4] = [(merchant, TODAY_MS + each * DAY_MS, 0, count) for each, count in frauds.items()]
    record = OutcomeChanges(f"{time:%Y-%m-%dT%H}", time, time, whole)
    return [*to_chunks(record.blob, to_arrow(stats_to_batch(rows))), record]


def test_a_restarted_worker_has_the_merchant_risk_of_a_running_one(detector, first_model):
    snapshots = merchant_records(-2, {-3: 1}, whole=True), merchant_records(-1, {-3: 1, -2: 10}, whole=True)
    first, retrained = first_model.bundle, other_version(first_model.bundle, 1)
    save_bundles(detector, first, merchant_risk=snapshots[0])
    registry = save_bundles(detector, retrained, merchant_risk=snapshots[1])
    manual.promote(detector.kafka, registry, first.version, "first")
    worker = detector.start("aggregator", "scorer")
    detector.publish([*merchant_records(-1, {-2: 10}), *merchant_records(0, {-1: 100})])

    def seen_by_worker(name):
        detector.send([payment(name, card=name, merchant_id="m")])
        row = eventually(lambda: detector.features().get(name))
        return row["model"], row["merchant_risk"], row["merchant_fraud_count_30d"]

    for version in (first.version, retrained.version):
        manual.promote(detector.kafka, registry, version, "by hand")
    # A promotion by the first release sent the snapshot again, under the key of that midnight's changes.
    detector.publish(snapshots[1])
    running = eventually(
        lambda: (seen := seen_by_worker(f"t{len(detector.features())}"))[0] == retrained.version and seen
    )
    compact(detector)
    worker.stop()
    detector.start("aggregator", "scorer")
    assert seen_by_worker("restarted") == running == (retrained.version, "2026-03-02T00", 111)


def test_old_releases_rules_and_merchant_risk_leave_the_topic_and_the_workers(detector, first_model):
    kafka, first, second = detector.kafka, first_model.bundle, other_version(first_model.bundle, 1)
    registry, days = save_bundles(detector), range(-KEPT_RELEASES - 20, 0)
    with ControlListener(kafka, running := ScorerControls(kafka.settings.features)) as listener:
        detector.publish(stored_release(first, None, "first", Thresholds(0.25)))
        detector.publish(each for day in days for each in stored_release(second, TODAY_MS + day * DAY_MS, "budget"))
        detector.publish(each for day in days for each in merchant_records(day, {day - 1: 1}))
        detector.publish(Rules(number, (Rule("big", f"amount > {number}", "review"),)) for number in range(1, 251))
        with running_retrainer(detector):
            kinds = Counter(key.partition("/")[0] for key in compact(detector))
        # The last of the first model's releases stays for a rollback, as does that of the second before the latest.
        assert (kinds["release"], kinds["rules"], kinds["merchants"]) == (KEPT_RELEASES + 2, KEPT_RULE_VERSIONS, 33)
        assert kinds["bundle"] == (KEPT_RELEASES + 2) * len(to_chunks("", first.zipped()))

        live = manual.roll_back(kafka, registry, "by hand").live
        assert (live.model, live.thresholds.review) == (first.version, 0.25)
        manual.promote(kafka, registry, first.version, "again")
        keys = compact(detector)
        assert sum(key.startswith("model/") for key in keys) == len(to_chunks("", first.zipped()))
        listener.catch_up()
        with ControlListener(kafka, restarted := ScorerControls(kafka.settings.features, lambda: bytes(16))):
            for releases in (running.releases, restarted.releases):
                assert [each.key for each in releases._releases] == [key for key in keys if key.startswith("release/")]
                assert len(set(map(id, releases._bundles.values()))) == 2
                assert releases.latest().release.why == "again"
            assert restarted.rulebook._version.as_py() == 250


def test_a_replay_that_cannot_load_the_live_model_still_follows_the_retrainer(detector, first_model, stream, caplog):
    detector.publish(first_model.records("first"))
    detector.start("aggregator", "scorer", "retrainer")
    eventually(lambda: detector.kafka.members("aggregator") and detector.kafka.members("retrainer"))
    # As for a file that is too short for the label delay.
    names = [name for name in detector.settings.features.names if not name.startswith("merchant_")]
    detector.change(features=detector.settings.features.with_features(names))
    with caplog.at_level(logging.INFO):
        detector.replay(between(stream, 0, day_start(stream.times[0]) + 3 * DAY_MS))
    assert "is ignored" not in caplog.text and "does not wait" not in caplog.text
    assert sum(each["type"] == "tick_answer" for each in detector.read(detector.topics.control)) >= 2
