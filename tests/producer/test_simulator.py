from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from fraudstream_producer.simulator.scenario_schema import LOOKALIKES, BrokenField, Fraud, LabelFault, Scenario
from fraudstream_producer.simulator.scenarios import SCENARIOS, apply_scenario, scenario_named, simulate
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import labels_of
from fraudstream_schemas.columns import ROWS, batch_with_nulls, times_ms, to_numpy
from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.time import DAY_MS, HOUR_MS
from tests.support.histories import at


def small(**parts):
    return Scenario(name="small", cards=100, days=60, **parts)


def planted(stream):
    return stream.whole().filter(pc.starts_with(stream.whole()["transaction_id"], "planted-"))


def days(rows):
    return (times_ms(rows) - at(0)) // DAY_MS


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_is_seeded_in_order_and_has_unique_ids(name):
    scenario = scenario_named(name).model_copy(update={"cards": 40})
    rows = simulate(scenario).whole()
    assert rows == simulate(scenario).whole() != simulate(scenario.model_copy(update={"seed": 1})).whole()
    assert (np.diff(times_ms(rows)) >= 0).all()
    assert len(rows["transaction_id"].unique()) == len(rows)


@pytest.mark.parametrize("name", SCENARIOS)
def test_every_scenario_can_be_laid_over_a_stream_with_only_the_required_fields(name):
    rows = simulate(small()).whole()
    bare = Stream.of("bare", batch_with_nulls(ROWS, {field: rows[field] for field in (*ROWS.names[:3], "is_fraud")}))
    laid = apply_scenario(scenario_named(name).fitted_to(60), bare)
    assert set(rows["transaction_id"].to_pylist()) <= set(laid.whole()["transaction_id"].to_pylist())
    assert (len(planted(laid)) > 0) == any(not fraud.usual for fraud in SCENARIOS[name].fraud)


def test_planted_fraud_uses_the_streams_cards_and_leaves_its_rows_alone():
    own = simulate(small())
    laid = apply_scenario(small(fraud=[Fraud(pattern="night-shift", incidents=300, from_day=30)]), own)
    new = planted(laid)
    assert laid.whole().filter(pc.starts_with(laid.whole()["transaction_id"], "t")) == own.whole()
    assert set(new["card_id"].to_pylist()) <= set(own.whole()["card_id"].to_pylist())
    assert days(new).min() == 30
    assert new["is_fraud"].false_count == 0
    assert np.median(times_ms(new) % DAY_MS) < 4 * HOUR_MS


def cards_by(rows, field):
    return to_numpy(pa.table(rows).group_by(field).aggregate([("card_id", "count_distinct")])["card_id_count_distinct"])


def test_card_testing_shares_a_merchant_and_a_device_farm_shares_devices():
    testing, farm = (
        planted(simulate(small(fraud=[Fraud(pattern=name, incidents=10)]))) for name in ("card-testing", "device-farm")
    )
    assert np.median(cards_by(testing, "merchant_id")) > 10 and cards_by(testing, "device_id").max() == 1
    assert np.median(cards_by(farm, "device_id")) > 8 and np.median(cards_by(farm, "merchant_id")) < 3


def test_lookalikes_give_genuine_traffic_shared_devices_and_crowds_and_leave_the_rest_alone():
    lookalikes = [{"pattern": name, "incidents": 10} for name in LOOKALIKES]
    plain, rows = (simulate(small(lookalikes=each)).whole() for each in ([], lookalikes))
    added = pc.starts_with(rows["transaction_id"], "lookalike-")
    assert rows.filter(pc.invert(added)) == plain
    assert rows.filter(added)["is_fraud"].true_count == 0
    online = rows.filter(pc.and_(added, rows["device_id"].is_valid()))
    hourly = online.append_column("hour", pa.array(times_ms(online) // HOUR_MS))
    assert cards_by(online, "device_id").max() > 10 < cards_by(hourly, ["merchant_id", "hour"]).max()


def test_fraud_can_grow_slowly_or_come_in_waves():
    fraud = {"pattern": "night-shift", "incidents": 900, "from_day": 10}
    gradual = days(planted(simulate(small(fraud=[Fraud(**fraud, ramp_days=50)]))))
    assert np.count_nonzero(gradual >= 35) > 2 * np.count_nonzero(gradual < 35) > 0
    waves = days(planted(simulate(small(fraud=[Fraud(**fraud, days=3, every_days=25)]))))
    assert set(waves) == {10, 11, 12, 35, 36, 37}


def test_a_field_is_broken_only_during_its_span():
    sound = simulate(small()).whole()
    rows = simulate(small(broken=[BrokenField(field="amount", times=100, from_day=20, days=2)])).whole()
    factors = np.where(np.isin(days(rows), [20, 21]), 100, 1)
    assert to_numpy(rows["amount"]) == pytest.approx(to_numpy(sound["amount"]) * factors)


@pytest.mark.parametrize(("delay", "delays"), [("25d", {25}), (None, set())])
def test_labels_come_late_or_never(delay, delays):
    fraud = [Fraud(pattern="stolen-cards", incidents=200)]
    rows = simulate(small(fraud=fraud, labels=[LabelFault(from_day=20, days=10, delay=delay)])).whole()
    labels = pa.table(labels_of(rows, 7 * DAY_MS)).join(pa.table(rows.select([0, 1])), "transaction_id")
    waited, during = (times_ms(labels, "reported_at") - times_ms(labels)) // DAY_MS, days(labels) // 10 == 2
    assert (set(waited[during]), set(waited[~during])) == (delays, {7})


def test_a_toml_file_adds_its_own_pattern_to_the_usual_fraud():
    Path("mine.toml").write_text(
        "cards = 200\ndays = 40\n[[fraud]]\nincidents = 100\nfrom_day = 20\npattern = { category = 'fuel' }"
    )
    stream = simulate(scenario_named("mine.toml"))
    assert set(planted(stream)["category"].to_pylist()) == {"fuel"}
    assert stream.whole()["is_fraud"].true_count > len(planted(stream))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("cards = [", "Cannot read"),
        ("cords = 5", "cords"),
        ("cards = 90_000_000", "at most"),
        ("[[fraud]]\nincidents = 1\npattern = 'arson'", "choose from gift-cards"),
        ("[[fraud]]\nincidents = 1\npattern = { gap = 'soon' }", "not a duration"),
        ("[[broken]]\nfield = 'amount'", "without `times`"),
    ],
)
def test_a_bad_scenario_file_gets_one_clear_message(text, words):
    Path("bad.toml").write_text(text)
    with pytest.raises(BadSetting, match=words):
        scenario_named("bad.toml")
