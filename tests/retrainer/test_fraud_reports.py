"""Reported frauds, from labels through control records to features, against a naive computation."""

import math
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream.offline.driver import Driver, FastPath
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import FeatureSet, WindowedFeature
from fraudstream_aggregator.features.entities import Entity, EntityKeys
from fraudstream_aggregator.fraud_history.reports import PRIOR_PAYMENTS
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import Boundary, Labels, Transactions, timeline
from fraudstream_retrainer.fraud_history import reports, sorted_runs
from fraudstream_retrainer.fraud_history.reports import FraudReporter, reported_values
from fraudstream_retrainer.fraud_history.snapshot import has_same_key, history_snapshot
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.columns import LABELS, ROWS, TIME, one_batch, with_columns
from fraudstream_schemas.control import Chunk, FraudReports, Rule, Rules, decode_control
from fraudstream_schemas.time import DAY_MS, HOUR_MS, day_start
from tests.support.rows import NOON_MS, batch_of, payment

ENTITIES = {"account": ("email", "country")}
VALUE_OF = {
    "card": lambda row: row["card"],
    "merchant": lambda row: row["merchant"],
    "device": lambda row: row["device"],
    "account": lambda row: row["email"] and row["email"].lower(),
}
WINDOWS = {"card": ["2d"], "merchant": ["36h", "90d"], "device": ["12h", "3d"], "account": ["3d"]}
MEASURES = ("fraud_count", "fraud_rate", "days_since_fraud")
FEATURES = [f"{entity}_{each}_{window}" for entity in WINDOWS for window in WINDOWS[entity] for each in MEASURES]
COUNT = "device_fraud_count_30d"
STEP_MS = 3 * HOUR_MS


def driver_in(folder, features=FEATURES):
    # The long card window keeps payments for as long as their repeats may come.
    return Driver(
        Settings(features={"base": ["card_count_90d", *features]}, entities=ENTITIES), Path(folder), precise=True
    )


def labels(*rows, source="bank"):
    rows = [{"transaction_id": str(a), "is_fraud": b, "reported_at": c, "source": source} for a, b, c in rows]
    return Labels(pa.RecordBatch.from_pylist(rows, LABELS))


def on_device(name, seconds, device="d", **fields):
    return Transactions(batch_of([payment(name, seconds, card=f"c-{name}", device_id=device, **fields)]))


def as_batch(rows):
    def fields(row):
        texts = {"email": row["email"]} if row["email"] else None
        return {"merchant_id": row["merchant"], "device_id": row["device"], "country": "GB", "texts": texts}

    return batch_of([payment(r["id"], (r["time"] - NOON_MS) // 1000, card=r["card"], **fields(r)) for r in rows])


def naive(name, row, rows):
    feature, now = WindowedFeature.parse(name), row["time"]
    if (value := VALUE_OF[feature.entity](row)) is None:
        return math.nan
    others, frauds = [other for other in rows if VALUE_OF[feature.entity](other) == value], []
    for other in others:
        since = None
        for reported, is_fraud in sorted(other["labels"], key=lambda label: label[0]):
            if reported <= now:
                since = (since or reported) if is_fraud else None
        if since and since > now - feature.window.ms and other["time"] < now:
            frauds.append(other["time"])
    payments = sum(day_start(now) - feature.window.ms <= other["time"] < day_start(now) for other in others)
    return {
        "fraud_count": len(frauds),
        "fraud_rate": len(frauds) / (max(payments, len(frauds)) + PRIOR_PAYMENTS),
        "days_since_fraud": (now - max(frauds)) / DAY_MS if frauds else math.nan,
    }[feature.measure.name.lower()]


def assert_naive(found, rows):
    for name in FEATURES:
        assert list(found[name]) == pytest.approx([naive(name, row, rows) for row in rows], nan_ok=True), name


def features_of(driver, steps):
    return one_batch(pa.Table.from_batches(scored.rows.batch for scored in driver.run(steps)))


@st.composite
def histories(draw, most_labels):
    """Payments with many ties and a hot device. Each label comes some steps after its payment, or just before."""
    rows, time_ms = [], NOON_MS
    for number in range(draw(st.integers(4, 30))):
        time_ms += draw(st.sampled_from([0, 0, 1, 1, 2, 9])) * STEP_MS
        later = draw(
            st.lists(st.tuples(st.integers(-1, 12), st.sampled_from([True, True, False])), max_size=most_labels)
        )
        choices = {
            "card": "abc",
            "merchant": "abc",
            "device": ["d", "d", "d", "e", None],
            "email": ["x", "X", "y", None],
        }
        row = {field: draw(st.sampled_from(values)) for field, values in choices.items()}
        dated = [(time_ms + steps * STEP_MS, is_fraud) for steps, is_fraud in later]
        rows.append(row | {"id": str(number), "time": time_ms, "labels": dated})
    return rows


@settings(max_examples=30)
@given(histories(most_labels=4), st.randoms(use_true_random=False))
def test_features_equal_a_naive_computation_whenever_each_label_comes(rows, random):
    """A payment's labels come at any moment up to their report, which is often before the payment itself."""
    due, steps, day = {}, [], day_start(NOON_MS)
    for row in rows:
        # Labels of one time replace each other in the order in which they come, so those come together.
        for reported in {reported for reported, _ in row["labels"]}:
            group = [(row["id"], is_fraud, time_ms) for time_ms, is_fraud in row["labels"] if time_ms == reported]
            latest = sum(other["time"] < reported for other in rows)
            due.setdefault(random.choice([latest, random.randint(0, latest)]), []).extend(group * random.randint(1, 2))
    for number, row in enumerate(rows):
        steps += [Boundary(day := day_start(row["time"]))] if day_start(row["time"]) > day else []
        steps += [labels(*due.get(number, [])), Transactions(as_batch([row, random.choice(rows[: number + 1])]))]

    with tempfile.TemporaryDirectory() as folder:
        driver = driver_in(folder)
        assert_naive((found := features_of(driver, steps)).to_pydict(), rows)
        features = FeatureSet.of(FEATURES, ENTITIES)
        at_once = reported_values(driver.history, features, driver.fast_path.keys, found)
        assert_naive(dict(zip(FEATURES, at_once, strict=True)), rows)


@settings(max_examples=25)
@given(histories(most_labels=1), st.sampled_from([1, 3, 100]))
def test_a_file_gives_the_naive_values_at_any_batch_size(rows, size):
    first = [(row["labels"] or [(None, None)])[0] for row in rows]
    columns = {
        "is_fraud": pa.array([b for _, b in first], pa.bool_()),
        "reported_at": pa.array([a for a, _ in first], TIME),
    }
    whole = with_columns(as_batch(rows), columns).cast(ROWS)
    times = np.array([row["time"] for row in rows])
    stream = Stream("test", times, lambda: (whole.slice(at, size) for at in range(0, len(rows), size)), True)
    with tempfile.TemporaryDirectory() as folder:
        assert_naive(features_of(driver_in(folder), timeline(stream, DAY_MS)).to_pydict(), rows)


def test_a_late_payment_sees_what_was_reported_by_its_own_time(tmp_path):
    steps = [on_device("fraud", 0), labels(("fraud", True, NOON_MS + 60_000), ("fraud", False, NOON_MS + DAY_MS))]
    steps += [Boundary(day_start(NOON_MS) + DAY_MS), on_device("after", 86_400), on_device("late", 60)]
    steps += [on_device("later", 59)]
    assert features_of(driver_in(tmp_path, [COUNT]), steps)[COUNT].to_pylist() == [0, 0, 1, 0]


def test_a_reversal_is_no_fraud_and_no_payment(tmp_path):
    steps = [on_device("a", 0), on_device("b", 1, kind="reversal", original_id="a")]
    steps += [labels(("a", True, NOON_MS + 2_000), ("b", True, NOON_MS + 2_000))]
    steps += [Boundary(day_start(NOON_MS) + DAY_MS), on_device("next", 86_400)]
    names = [COUNT, "device_fraud_rate_30d", "device_labelled_count_30d"]
    last = features_of(driver_in(tmp_path, names), steps).to_pylist()[-1]
    assert [last[name] for name in names] == [1, 1 / (1 + PRIOR_PAYMENTS), 1]


@pytest.mark.parametrize("name", [COUNT, "device_labelled_count_30d"])
def test_a_rule_that_asks_for_an_entity_gets_its_history_from_the_archive(tmp_path, name):
    driver = driver_in(tmp_path, ["merchant_count_30d"])
    steps = [on_device("fraud", 0), labels(("fraud", True, NOON_MS + 1)), Boundary(day_start(NOON_MS) + DAY_MS)]
    list(driver.run(steps))
    driver.flush()
    driver.fast_path.publish(
        [Rules(1, (Rule("r", f"{name} > 0", "review", features=FeatureSet.of([name]).request()),))]
    )
    assert features_of(driver, [on_device("next", 86_400)])[name].to_pylist() == [1]


@pytest.mark.parametrize("name", [COUNT, "device_labelled_count_30d"])
def test_until_an_entity_has_its_history_its_rows_are_flagged_and_get_no_zeros(name):
    path = FastPath(Settings(features={"base": [name]}))
    path.features(batch_of([payment("first", -40 * 86_400)]))
    rows = path.features(batch_of([payment("a", device_id="d"), payment("b")]))
    assert np.isnan(rows[name].to_pylist()).all() and rows["partial_history"].to_pylist() == [True, False]


def reporter_with(count):
    path, features = FastPath(Settings()), FeatureSet.of([COUNT])
    reporter = FraudReporter(features.report_windows, path.keys)
    reporter.add_payments(batch_of([payment(n, n, device_id=f"device-{n}") for n in range(count)]))
    return reporter


def test_only_values_with_a_fraud_are_published_and_a_label_adds_one_small_record():
    reporter = reporter_with(2_000)

    def published(*rows):
        reporter.add_labels(labels(*rows).batch)
        return b"".join(each.data for each in reporter.report(NOON_MS) if isinstance(each, Chunk))

    one = len(published((0, True, NOON_MS))) and len(published((1, True, NOON_MS)))
    assert len(many := published(*((n, n < 500, NOON_MS) for n in range(2, 2_000)))) == 498 * one
    assert len(published((1_000, True, NOON_MS + 1))) == one and b"device" not in many
    assert not published((1, True, NOON_MS + 5), ("unknown", True, NOON_MS), (1_001, False, NOON_MS + 5))


def test_many_changes_in_a_day_are_folded_into_its_first_record(monkeypatch):
    monkeypatch.setattr(reports, "MAX_CHANGES", 2)
    reporter, numbers = reporter_with(5), []
    for name in range(5):
        reporter.add_labels(labels((name, True, NOON_MS)).batch)
        numbers += [each.number for each in reporter.report(NOON_MS) if isinstance(each, FraudReports)]
    assert numbers == [0, 1, 2, 0, 1]


def test_sorted_runs_find_and_count_the_same_in_memory_and_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(sorted_runs, "_FULL_RUN_BYTES", 2_000)
    rng, runs = np.random.default_rng(0), sorted_runs.SortedRuns(3, tmp_path)
    rows = np.column_stack([rng.integers(-9, 9, 900), rng.integers(0, 20, 900), np.arange(900)])
    descriptors = psutil.Process().num_fds()
    for end in range(30, 901, 30):
        runs.add(rows[end - 30 : end])
        expected = sorted(row for row in rows[:end].tolist() if row[0] in (-3, 4) and 5 <= row[1] < 15)
        assert runs.find(np.array([4, -3]), 5, 15).tolist() == expected
        assert runs.count(np.array([-3, 4]), np.full(2, 5), np.full(2, 15)).sum() == len(expected)
    process = psutil.Process()
    assert any(str(tmp_path) in each.path for each in process.memory_maps()) and not list(tmp_path.iterdir())
    assert process.num_fds() <= descriptors


def test_entities_have_the_same_keys_together_as_alone():
    rows = batch_of(
        [payment("a", country="GB", texts={"E-mail": "X", "bin": "411111"}, attributes={"zip": 7}), payment("b")]
    )
    entities, keys = (
        [Entity.of(*each.split("+")) for each in ("email", "e_mail", "bin+zip", "card+country")],
        EntityKeys(lambda: bytes(32)),
    )
    for entity, together in keys.of_entities(entities, rows).items():
        assert together[0] != 0 and together.tolist() == keys.keys(entity, rows).tolist()


def test_a_snapshot_gives_the_values_of_the_run_that_made_it_and_knows_its_card_key(tmp_path):
    driver = driver_in(tmp_path, names := [COUNT, "device_fraud_rate_30d", "device_fraud_run_30d"])
    steps = [on_device("a", 0), on_device("b", 1), labels(("a", True, NOON_MS + 5), ("b", True, NOON_MS + 2 * DAY_MS))]
    list(driver.run([*steps, Boundary(midnight := day_start(NOON_MS) + DAY_MS)]))
    snapshot = list(
        map(
            decode_control,
            encode(history_snapshot(driver.history, FeatureSet.of(names), driver.fast_path.keys, midnight)),
        )
    )
    path = FastPath(Settings(features={"base": names}), precise=True)
    path.publish(snapshot)

    later = on_device("c", 86_400)
    expected = [{COUNT: 1, "device_fraud_rate_30d": 1 / (2 + PRIOR_PAYMENTS), "device_fraud_run_30d": 1}]
    for rows in (path.features(later.batch), features_of(driver, [later])):
        assert rows.select(names).to_pylist() == expected
    assert has_same_key(snapshot, path.keys) and not has_same_key(snapshot, EntityKeys(lambda: bytes(32)))
    of_merchants = history_snapshot(driver.history, FeatureSet.of(["merchant_fraud_count_90d"]), path.keys, midnight)
    assert of_merchants and has_same_key(of_merchants, EntityKeys(lambda: bytes(32)))
