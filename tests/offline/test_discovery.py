"""What training finds in a file with no set-up, and how the user overrules it."""

import json
from collections import deque
from itertools import takewhile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fraudstream
from fraudstream.offline.driver import Driver
from fraudstream.offline.files import compute_features, is_before, train_on
from fraudstream.offline.frames import FrameInput
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_aggregator.features.entities import BUILT_IN, OWN_FIELDS, Entity
from fraudstream_producer.timeline import timeline
from fraudstream_retrainer.training.discovery.candidates import history_group, name_for, window_groups
from fraudstream_schemas.columns import to_numpy
from fraudstream_schemas.time import DAY_MS
from tests.support.rows import NOW_MS

ROWS, DAYS = 6_000, 60
START = pd.Timestamp("2026-01-05")


def payments(seed=0):
    """Each payment has a new card. Fraud comes from a few e-mail addresses, which keep coming back."""
    rng = np.random.default_rng(seed)
    person = rng.integers(0, 600, ROWS)
    return pd.DataFrame(
        {
            "transaction_id": [f"t{row}" for row in range(ROWS)],
            "event_time": START + pd.to_timedelta(np.sort(rng.integers(0, DAYS * 1440, ROWS)), "min"),
            "amount": rng.lognormal(3, 1, ROWS).round(2),
            "card_id": [f"c{row}" for row in range(ROWS)],
            "TERMINAL_ID": rng.integers(0, 200, ROWS),
            "E-Mail": [f"person{each}@example.org" for each in person],
            "is_fraud": rng.random(ROWS) < np.where(person < 40, 0.8, 0.01),
        }
    )


def with_farm(frame, from_day):
    """Gives each payment its own device, and adds a new device every day that pays with 15 cards in an hour."""
    farm = frame.sample(15 * (DAYS - from_day), random_state=0).assign(is_fraud=True)
    number = np.arange(len(farm))
    farm["event_time"] = START + pd.to_timedelta(
        (from_day + number // 15) * 1440 + number // 15 * 97 % 1380 + number % 15, "min"
    )
    farm = farm.assign(device_id=[f"farm{each // 15}" for each in number], card_id=[f"f{each}" for each in number])
    both = [frame.assign(device_id=frame["card_id"] + "d"), farm.assign(transaction_id=farm["card_id"])]
    return pd.concat(both).sort_values("event_time", kind="stable", ignore_index=True)


def stream_of(frame):
    return FrameInput("payments", frame, Settings(), NOW_MS, use_labels=True).stream


@pytest.fixture(scope="module")
def cluttered():
    frame, rng = payments(), np.random.default_rng(1)
    words = np.array(["pay", "for", "the", "red", "old", "bike", "rent", "May", "gift", "to", "Sam"])
    return frame.assign(
        reference=[f"r-{each:x}" for each in rng.permutation(ROWS)],
        memo=[" ".join(each) for each in rng.choice(words, (ROWS, 6))],
        settled=(frame["event_time"] + pd.Timedelta("2D")).dt.strftime("%d/%m/%Y"),
        result=np.where(frame["is_fraud"], rng.choice(["lost", "stolen"], ROWS), rng.choice(["fine", "good"], ROWS)),
        ticket=np.where(frame["is_fraud"] & (rng.random(ROWS) < 0.7), frame["E-Mail"], None),
        gender=rng.choice(["f", "m"], ROWS),
        login=frame["E-Mail"].str.replace("@example.org", ""),
    )


def test_a_text_key_is_found_and_the_other_columns_are_left_out_with_their_reasons(cluttered):
    model = fraudstream.train(cluttered[:5_000])

    assert "e_mail_fraud_rate_180d" in model.entities["e_mail"]["features"]
    reasons = {
        "reference": "an id",
        "memo": "free text",
        "settled": "a date or a time",
        "result": "it gives the label away",
        "ticket": "it gives the label away",
        "gender": "its name suggests a protected characteristic",
        "login": "it groups payments as",
    }
    assert {name: model.left_out[name][: len(why)] for name, why in reasons.items()} == reasons

    folder = model.save()
    assert json.loads((folder / "manifest.json").read_text())["format"] == 2
    assert not any(b"example.org" in path.read_bytes() for path in folder.iterdir())
    later = cluttered[5_000:]
    scores = fraudstream.score(later, fraudstream.load(), history=cluttered[:5_000])["score"]
    assert scores[later["is_fraud"]].median() > 0.5 > 0.05 > scores[~later["is_fraud"]].median()
    with pytest.raises(fraudstream.FraudstreamError, match=r"has no values for attributes\.e.mail"):
        fraudstream.score(later.drop(columns="E-Mail"), model)


def test_nothing_of_the_test_period_reaches_a_choice_and_no_unreported_label_a_score():
    frame, cut = payments(), START + pd.Timedelta("50D")
    unreported, tested = frame["event_time"] > cut - pd.Timedelta("7D"), frame["event_time"] >= cut
    # In the test period a new key tells all, and every label that is unreported at its start is another.
    changed = frame.assign(is_fraud=frame["is_fraud"] ^ (unreported & (frame.index % 3 == 0)))
    changed["agent"] = np.where(tested, np.where(changed["is_fraud"] & (frame.index % 5 > 0), "bad", "good"), None)
    changed.loc[frame["event_time"] > cut + pd.Timedelta("1D"), "E-Mail"] = "all@example.org"

    first, second = (fraudstream.backtest(each, cut, retrain="never") for each in (frame, changed))

    for name in ("first_model", "entities", "used"):
        assert first.figures[name] == second.figures[name]
    assert not Path(".fraudstream").exists()
    assert first.figures["label_delay"] == "7d"
    assert first.figures["average_precision"] > 0.5
    assert first.decisions["score"].iloc[0] == second.decisions["score"].iloc[0]


def test_a_pair_of_integer_codes_is_found_where_neither_alone_says_much():
    frame, rng = payments().drop(columns=["E-Mail", "TERMINAL_ID"]), np.random.default_rng(2)
    account = rng.integers(0, 400, ROWS)
    # Each code has ten accounts, of which one is bad.
    frame["issuer"], frame["address"] = account % 40, (account % 40 + account // 40 * 3) % 40
    frame["is_fraud"] = rng.random(ROWS) < np.where(account // 40 == account % 40 * 7 % 10, 0.8, 0.01)

    found = fraudstream.train(frame).entities.values()

    assert {"issuer", "address"} in [set(each["columns"].split("+")) for each in found]


def test_the_user_declares_an_entity_by_a_files_own_columns_and_forbids_another():
    model = fraudstream.train(payments(), entities={"shopper": ["TERMINAL_ID", "card"]}, exclude=["E-Mail", "merchant"])
    assert not any(name.startswith(("e_mail", "merchant_")) for name in model.inputs)

    model = fraudstream.train(payments(), entities={"till": ["terminal id"]}, discover=False)
    assert set(model.entities) == {"merchant", "till"}
    assert model.entities["till"]["columns"] == "merchant_id"
    assert {"till_fraud_count_180d", "till_distinct_cards_24h"} < set(model.inputs)


def test_an_entity_can_be_made_of_the_issuer_prefix_of_a_masked_card_number():
    frame = (
        payments()
        .drop(columns="card_id")
        .assign(card_number=[f"4111{row % 70:02}******{row:04}" for row in range(ROWS)])
    )
    model = fraudstream.train(frame, entities={"account": ["bin", "E-Mail"]}, discover=False)
    assert "account_fraud_count_180d" in model.inputs


def test_without_discovery_a_bundle_keeps_the_first_format():
    folder = fraudstream.train(payments(), discover=False).save()
    assert json.loads((folder / "manifest.json").read_text())["format"] == 1


@pytest.mark.parametrize(
    "choice", [{"entities": {"x": ["postcode"]}}, {"entities": {"x": ["amount"]}}, {"exclude": ["emial"]}]
)
def test_an_unknown_name_is_refused_with_the_known_ones(choice):
    with pytest.raises(fraudstream.FraudstreamError, match=r"(postcode|amount|emial)'.* are .*TERMINAL_ID.*E-Mail"):
        fraudstream.train(payments(), **choice)


@pytest.mark.parametrize("entities", [None, {"device_2": ["attributes.device"]}])
def test_a_column_named_device_beside_the_devices_id_is_an_entity_of_its_own(entities):
    frame = payments().rename(columns={"E-Mail": "device"}).assign(device_id=np.arange(ROWS) % 7)[:3_000]

    model = fraudstream.train(frame[:2_700], entities=entities, discover=not entities)

    assert model.entities["device_2"]["columns"] == "device"
    later = frame[2_700:]
    scores = fraudstream.score(later, model, history=frame[:2_700])["score"]
    assert scores[later["is_fraud"]].median() > 5 * scores[~later["is_fraud"]].median()


@pytest.mark.parametrize(
    "column", ["device", "bin_id", "card_tiny", "x_fraud", "邮箱", "3ds", "a" * 90, "_", "x_distinct_y"]
)
def test_any_column_gets_a_name_that_its_features_can_be_parsed_by(column):
    entity = Entity((column,))
    name = name_for(entity, BUILT_IN | {"column": Entity(("other",))})
    groups = history_group(name), *window_groups(name, ["card_id", "outcome"])
    features = FeatureSet.of((each for group in groups for each in group.names), {name: entity.declaration})
    assert name not in (*BUILT_IN, *OWN_FIELDS, "column")
    assert (
        FeatureSet.of(features.names, features.with_names(features.names).request().entities).entities[name] == entity
    )
    assert all(name in features.entities_of(each) for each in features.windowed)


def test_features_recomputed_from_the_archive_are_those_that_workers_compute(tmp_path):
    stream = stream_of(with_farm(payments(), from_day=0))
    groups = history_group("email"), *window_groups("email", ["card_id"]), *window_groups("device", ["card_id"])
    names = [name for group in groups for name in group.names]
    settings = Settings(features={"extra": names}, entities={"email": ["E-Mail"]})
    live = pd.concat(batch.to_pandas() for batch in compute_features(stream, settings, lambda rows: None))
    driver = Driver(Settings(), tmp_path)
    deque(driver.run(timeline(stream, 7 * DAY_MS)), maxlen=0)

    rows = driver.trainer.completed_rows(driver.trainer.examples(NOW_MS).rows, settings.feature_set)

    expected = live.set_index("transaction_id").loc[rows["transaction_id"].to_pylist()]
    for name in names:
        assert expected[name].nunique(dropna=False) > 1 or name.startswith("card_")
        np.testing.assert_allclose(to_numpy(rows[name]), expected[name], rtol=1e-6, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(("training", "learnt"), [({}, True), ({"exclude": ["device"]}, False)])
def test_retraining_learns_a_device_farm_from_windows_that_no_worker_computed(tmp_path, training, learnt):
    stream, first_ms = stream_of(with_farm(payments(), from_day=35)), START.value // 10**6 + 30 * DAY_MS
    steps = list(timeline(stream, 7 * DAY_MS))
    earlier = list(takewhile(lambda step: is_before(first_ms, step), steps))
    driver = Driver(Settings(training=training), tmp_path / "first")
    deque(driver.run(earlier), maxlen=0)
    first = train_on(driver, stream, first_ms, search=False)
    driver.fast_path.publish(first.records("first"))
    # The later settings do not repeat what the first model was told.
    driver = Driver(Settings(retrain={"policy": "monthly", "refresh": "22d"}), tmp_path / "later", parent=driver)

    last = pd.concat(scored.rows.batch.to_pandas() for scored in driver.run(steps[len(earlier) :]))[-600:]

    assert not any(name.startswith("device_") for name in first.bundle.manifest.inputs.names)
    assert learnt or first.left_out["card_same_device_count_30d"] == "excluded by the settings"
    retrained = driver.registry.read_bundle(driver.models[-1].version).manifest.inputs.names
    assert any(name.startswith("device_") for name in retrained) == learnt
    caught = last[last["device_id"].str.startswith("farm")]["score"] > 0.5
    assert ("device_count_1h" in last, caught.mean() > 0.7) == (learnt, learnt)
