"""A wrong clock upstream cannot carry the retrainer into the future, and one that was carried there comes back."""

import shutil

import pytest
from msgspec import structs

from fraudstream.offline.driver import FastPath
from fraudstream.operations.doctor.clocks import closed_days
from fraudstream_aggregator.features.entities import EntityKeys
from fraudstream_aggregator.fraud_history.controls import FraudHistory
from fraudstream_core.control.listener import ControlListener
from fraudstream_core.control.records import read_index
from fraudstream_retrainer.deployment.manual import promote
from fraudstream_retrainer.deployment.registry import ModelRecord
from fraudstream_retrainer.store.data_dir import DataDir
from fraudstream_retrainer.store.journal import Journal
from fraudstream_schemas.errors import BadBundle
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start, to_datetime, wall_clock_ms
from fraudstream_scorer.controls import ScorerControls
from fraudstream_scorer.model.bundle import Bundle
from tests.support.detector import eventually
from tests.support.retraining import (
    close_day,
    closed_until_seconds,
    running_retrainer,
    save_bundles,
    send_scored,
    stored_release,
)
from tests.support.rows import NOON_MS, batch_of, payment
from tests.upgrade.released import RELEASES, Version

YEAR_MS = 365 * DAY_MS


def send_at(detector, time_ms, name, count=200):
    seconds = (time_ms - NOON_MS) // 1000
    batch = batch_of(payment(f"{name}-{row}", seconds, card=f"c-{row}", merchant_id="m") for row in range(count))
    send_scored(detector, FastPath(detector.settings).features(batch))


def label(name, time_ms):
    return {"transaction_id": name, "is_fraud": True, "reported_at": to_datetime(time_ms).isoformat()}


def history_in(detector):
    return DataDir(detector.settings.home).history(0)


def closed_until_ms(detector):
    return Journal.read(DataDir(detector.settings.home).journal).state.closed_until_ms


def test_no_payment_label_or_barrier_closes_a_day_in_the_future(detector):
    now_ms = wall_clock_ms()
    send_at(detector, now_ms + YEAR_MS, "next-year", 3_000)
    send_at(detector, now_ms + 23 * HOUR_MS, "tomorrow")
    detector.send([label("tomorrow-0", now_ms + YEAR_MS)], detector.topics.labels)
    with running_retrainer(detector) as until:
        until(lambda: closed_until_ms(detector))
        close_day(detector, until, now_ms + YEAR_MS)
    assert now_ms - 7 * HOUR_MS < closed_until_ms(detector) <= wall_clock_ms()
    history = history_in(detector)
    assert history.transactions.days() == [day_start(now_ms + 23 * HOUR_MS)]
    assert now_ms - DAY_MS < history.labels.days()[-1] <= wall_clock_ms()


@pytest.mark.slow
@pytest.mark.parametrize("home", ["kept", "replaced"])
def test_days_that_the_release_closed_in_the_future_are_opened_again(detector, first_model, home):
    today_ms, first = day_start(wall_clock_ms()), first_model.bundle
    detector.publish(stored_release(first, None, "first"))
    send_at(detector, today_ms - 3 * DAY_MS, "valid")
    detector.send(
        [label("valid-0", today_ms - 3 * DAY_MS), label("valid-1", today_ms + YEAR_MS)], detector.topics.labels
    )
    old = Version(detector, RELEASES[0]).start("retrainer")
    eventually(lambda: closed_until_ms(detector))
    send_at(detector, today_ms + YEAR_MS, "wrong", 3_000)
    eventually(lambda: closed_until_ms(detector) > wall_clock_ms())
    detector.send([label("wrong-0", today_ms + YEAR_MS)], detector.topics.labels)
    send_at(detector, today_ms + YEAR_MS + DAY_MS, "worse")
    eventually(lambda: closed_until_ms(detector) > today_ms + YEAR_MS)
    send_at(detector, today_ms - DAY_MS, "unreported")
    eventually(lambda: today_ms - DAY_MS in history_in(detector).transactions.days())
    assert old.stop() == 0
    training = structs.replace(first.manifest.training, as_of=to_datetime(today_ms + YEAR_MS))
    future = Bundle(structs.replace(first.manifest, training=training), first.model)
    registry = save_bundles(detector, future)
    registry.register(ModelRecord(future.version, training.as_of, "monthly", True, ""))
    detector.publish(stored_release(future, today_ms + YEAR_MS, "monthly"))
    assert {type(each).__name__ for each in read_index(detector.kafka).in_future(wall_clock_ms())} == {
        "Release",
        "OutcomeChanges",
    }
    assert [each.level for each in closed_days(detector.kafka)] == ["fault"]
    if home == "replaced":
        shutil.rmtree(detector.settings.home)

    controls, history = (
        ScorerControls(detector.settings.features),
        FraudHistory(EntityKeys(bytes)),
    )
    with ControlListener(detector.kafka, controls, history) as listener, running_retrainer(detector) as until:
        until(lambda: 0 < closed_until_seconds(until.health) * 1000 <= wall_clock_ms())
        send_at(detector, today_ms, "today")
        until(
            lambda: detector.read(detector.topics.drift)[-1]["window_end"].startswith(str(to_datetime(today_ms).date()))
        )
        listener.catch_up()
        assert controls.releases.latest().model.version == first.version
        assert history._outcomes._versions[-1][0].from_ms == today_ms
    index, history = read_index(detector.kafka), history_in(detector)
    assert not index.in_future(wall_clock_ms()) and index.outcome_versions()[0].whole
    assert index.watermark_ms() == closed_until_ms(detector) == today_ms
    assert history.transactions.days() == [today_ms - 3 * DAY_MS, today_ms - DAY_MS, today_ms]
    assert not list(closed_days(detector.kafka)) and history.labels.days()[-1] <= wall_clock_ms()
    assert sum(len(history.labels.read(day)) for day in history.labels.days()) == 3
    if home == "kept":
        assert [each.promoted for each in registry.list_models()] == [False]
        with pytest.raises(BadBundle, match="in the future"):
            promote(detector.kafka, registry, future.version, "by hand")


def test_a_retrainer_whose_own_clock_is_behind_withdraws_nothing(detector, first_model):
    detector.publish([*first_model.records("first"), *stored_release(first_model.bundle, NOON_MS, "budget")])
    send_at(detector, NOON_MS, "valid")
    with running_retrainer(detector) as until:
        until(lambda: closed_until_ms(detector))
    assert read_index(detector.kafka).retired_keys(0) == history_in(detector).transactions.future_days(0, 0) == []
