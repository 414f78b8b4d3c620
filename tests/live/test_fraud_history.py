"""Fraud history over real Kafka: from a label to the next decision, and from a replay to the offline values."""

import signal
import threading
from itertools import count

import numpy as np
import pyarrow as pa
import pytest

from fraudstream.offline.files import compute_features
from fraudstream_aggregator.features.definitions import FeaturePolicy, FeatureSet
from fraudstream_core.control.records import read_index
from fraudstream_producer.stream import Stream
from fraudstream_retrainer.stage import Retrainer, release_records
from fraudstream_schemas.columns import ROWS, TIME, with_columns
from fraudstream_schemas.control import HISTORY_DAYS_IN_FORCE, Barrier, Rule, Rules
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start, to_datetime
from tests.support.detector import eventually, wait_for_log
from tests.support.retraining import close_day, running_retrainer
from tests.support.rows import NOON_MS, batch_of, payment

COUNT = "device_fraud_count_30d"


def rules(version, *names):
    return Rules(version, tuple(Rule(n, f"{n} > 0", "decline", features=FeatureSet.of([n]).request()) for n in names))


class Bank:
    """Sends payments, each with a card of its own, and labels."""

    def __init__(self, detector, first_model):
        self.detector, self.seconds = detector, count(1)
        detector.publish(release_records(first_model.bundle, None, "first"))
        self.worker = detector.start("aggregator", "scorer")

    def pay(self, device, name=None):
        seconds = next(self.seconds)
        name = name or f"t-{seconds}"
        self.detector.send([payment(name, seconds, card=f"c-{name}", device_id=device)])
        return eventually(lambda: self.detector.features().get(name))

    def label(self, name, is_fraud=True):
        reported_at = to_datetime(NOON_MS + 1000 * next(self.seconds)).isoformat()
        label = {"transaction_id": name, "is_fraud": is_fraud, "reported_at": reported_at, "source": "analyst"}
        self.detector.send([label], self.detector.topics.labels)

    def sees(self, device, frauds):
        """Returns the first payment of the device that is scored with so many frauds."""
        return eventually(lambda: (row := self.pay(device)).get(COUNT) == frauds and row, 60)


def test_a_verdict_on_a_device_counts_for_another_cards_next_payment(detector, first_model, monkeypatch):
    bank, training, trained = Bank(detector, first_model), threading.Event(), threading.Event()
    bank.pay("old-phone", "archived")
    bank.label("archived")
    detector.publish([rules(1, COUNT)])
    waiting = eventually(lambda: COUNT in (row := bank.pay("old-phone")) and row)
    assert np.isnan(waiting[COUNT]) and waiting["partial_history"]

    with running_retrainer(detector) as until:
        assert bank.sees("old-phone", 1)["decision"] == "decline"
        # From here on the retrainer is busy with the end of a day.
        closing = Retrainer.close_day
        monkeypatch.setattr(Retrainer, "close_day", lambda *args: (training.set(), trained.wait(), closing(*args))[-1])
        try:
            detector.publish([Barrier("busy", to_datetime(NOON_MS), {}, {})])
            until(training.is_set)
            assert bank.pay("new-phone", "fresh")[COUNT] == 0
            bank.label("fresh")
            bank.sees("new-phone", 1)
            bank.label("early")
            assert bank.pay("new-phone", "early")[COUNT] == 1
            bank.sees("new-phone", 2)
            bank.label("fresh", is_fraud=False)
            bank.sees("new-phone", 1)
        finally:
            trained.set()
        bank.worker.stop()
        detector.start("aggregator", "scorer")
        assert [bank.pay(device)[COUNT] for device in ("old-phone", "new-phone", "other")] == [1, 1, 0]

        for day in range(1, 6):
            close_day(detector, until, day_start(NOON_MS) + day * DAY_MS)
        index = read_index(detector.kafka)
        assert len(index.report_keys(index.report_versions())) == 2 * HISTORY_DAYS_IN_FORCE
        assert not any(b"phone" in (record.value or b"") for record in detector.kafka.read_all(detector.topics.control))
        detector.publish([rules(2)])
        until(lambda: not read_index(detector.kafka).report_versions())


@pytest.mark.slow
def test_a_retrainer_killed_around_a_report_counts_each_fraud_once(detector, first_model):
    bank, steps = Bank(detector, first_model), ("reports-sent", "reports-committed", "archiving")
    detector.publish([rules(1, COUNT)])
    for frauds, step in enumerate(steps):
        retrainer = detector.start_with_failpoints("retrainer")
        wait_for_log(retrainer, "is at work in")
        # Once this verdict counts, the new retrainer has replaced all that the last one published.
        bank.label(bank.pay(f"probe-{step}")["transaction_id"])
        bank.sees(f"probe-{step}", 1)
        assert bank.pay("phone", step)[COUNT] == frauds
        retrainer.failpoint.write_text(f"{step} SIGKILL")
        bank.label(step)
        eventually(lambda: not retrainer.running)  # noqa: B023
        assert retrainer.stop() == -signal.SIGKILL
    detector.start("retrainer")
    bank.label(bank.pay("probe")["transaction_id"])
    bank.sees("probe", 1)
    assert bank.pay("phone")[COUNT] == len(steps)


def test_a_replay_gives_the_offline_values(detector, first_model):
    names = [f"{entity}_{each}_2d" for entity in ("card", "email") for each in ("fraud_count", "fraud_rate")]
    names += ["device_days_since_fraud_180d", "email_fraud_run_2d", "merchant_fraud_count_30d"]
    detector.change(features=FeaturePolicy(extra=tuple(names)), entities={"email": ("email",)})
    rng, size = np.random.default_rng(0), 120
    seconds, picks = np.sort(rng.integers(0, 60, size)) * 3_600, rng.integers(0, 6, (size, 4)).tolist()
    payments = [
        payment(n, int(seconds[n]), card=f"c{a}", merchant_id=f"m{b}", device_id=f"d{c}", texts={"email": f"e{d}"})
        for n, (a, b, c, d) in enumerate(picks)
    ]
    is_fraud, reported = rng.random(size) < 0.15, NOON_MS + 1000 * seconds + rng.choice([0, 2, 20], size) * HOUR_MS
    labels = {"is_fraud": is_fraud, "reported_at": pa.array(reported, TIME, mask=~is_fraud)}
    stream = Stream.of("test", with_columns(batch_of(payments), labels).cast(ROWS))
    expected = pa.Table.from_batches(compute_features(stream, detector.settings, lambda rows: None))

    detector.publish(release_records(first_model.bundle, None, "first"))
    detector.start("aggregator", "scorer", "retrainer")
    eventually(lambda: read_index(detector.kafka).report_versions() and detector.kafka.members("aggregator"))
    detector.replay(stream)
    found = eventually(lambda: len(rows := detector.features()) == size and rows)
    for name in names:
        offline = expected[name].to_numpy().astype(np.float32)
        np.testing.assert_array_equal(
            [found[each][name] for each in expected["transaction_id"].to_pylist()], offline, name
        )
        assert np.nanmax(offline) > 0
