"""The daily outcomes, from labels through tallies and control records to features, against a naive computation."""

import math
import tempfile
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fraudstream.offline.driver import Driver
from fraudstream.settings import Settings
from fraudstream_aggregator.features.definitions import LabelMeasure
from fraudstream_producer.stream import Stream
from fraudstream_producer.timeline import Boundary, Labels, Transactions, timeline
from fraudstream_retrainer.fraud_history.outcomes import OutcomeReporter
from fraudstream_schemas.codecs.arrow import from_arrow
from fraudstream_schemas.columns import LABELS, ROWS, TIME, with_columns
from fraudstream_schemas.control import Chunk
from fraudstream_schemas.time import DAY_MS, day_start
from tests.support.rows import NOON_MS, batch_of, payment

DELAY_DAYS, WINDOW_DAYS = 2, 4
MIDNIGHT_MS = day_start(NOON_MS)
FEATURES = [f"merchant_{measure.name.lower()}_{WINDOW_DAYS}d" for measure in LabelMeasure]
# Each payment's device is named after its merchant, so the two have the same daily outcomes.
OF_DEVICE = [
    f"device_{each}_{WINDOW_DAYS}d" for each in ("labelled_count", "fraud_run", "run_days", "days_since_genuine")
]


def label(name, is_fraud, reported_ms):
    row = {"transaction_id": name, "is_fraud": is_fraud, "reported_at": reported_ms, "source": "bank"}
    return Labels(pa.RecordBatch.from_pylist([row], LABELS))


def driver_in(folder, features=FEATURES):
    return Driver(Settings(label_delay=f"{DELAY_DAYS}d", features={"base": features}), Path(folder), precise=True)


def naive(day, time_ms, merchant, rows):
    known = []
    for row in rows:
        reports = [is_fraud for reported_day, is_fraud in row["reports"] if reported_day < day]
        in_window = day - DELAY_DAYS - WINDOW_DAYS <= row["day"] < day
        if row["merchant"] == merchant and in_window and (reports or row["day"] < day - DELAY_DAYS):
            known.append(((time_ms - row["time_ms"]) / DAY_MS, bool(reports and reports[-1])))
    frauds, genuine = ([age for age, is_fraud in known if is_fraud == kind] for kind in (True, False))
    run = [age for age in frauds if age < min(genuine, default=math.inf)]
    return {
        "labelled_count": len(known),
        "fraud_count": len(frauds),
        "fraud_rate": len(frauds) / len(known) if known else math.nan,
        "fraud_run": len(run),
        "run_days": max(run, default=math.nan),
        "days_since_fraud": min(frauds, default=math.nan),
        "days_since_genuine": min(genuine, default=math.nan),
    }


# After how many days each report comes, and what it says: none, early, late, and corrected.
reports = st.sampled_from([[], [], [(0, True)], [(2, True)], [(4, True)], [(1, True), (3, False)], [(0, False)]])


@settings(max_examples=25)
@given(st.lists(st.lists(st.tuples(st.sampled_from("mn"), reports), max_size=3), min_size=5, max_size=14))
def test_features_equal_a_naive_computation_on_the_labels_reported_so_far(days):
    rows, steps = [], []
    for day, payments in enumerate(days):
        steps.append(Boundary(MIDNIGHT_MS + day * DAY_MS))
        # A label on every day, so that the feed is never taken for silent.
        for number, (merchant, later) in enumerate([("other", [(0, False)]), *payments]):
            name, seconds = f"{day}-{number}", day * 86_400 + number
            steps.append(Transactions(batch_of([payment(name, seconds, merchant_id=merchant, device_id=merchant)])))
            steps += [label(name, is_fraud, NOON_MS + (day + wait) * DAY_MS + 60_000) for wait, is_fraud in later]
            dated = [(day + wait, is_fraud) for wait, is_fraud in later]
            rows.append({"day": day, "time_ms": NOON_MS + seconds * 1000, "merchant": merchant, "reports": dated})

    with tempfile.TemporaryDirectory() as folder:
        found = [scored.rows.batch.to_pylist()[0] for scored in driver_in(folder, FEATURES + OF_DEVICE).run(steps)]

    for row, features in zip(rows, found, strict=True):
        actual = {measure.name.lower(): features[name] for measure, name in zip(LabelMeasure, FEATURES, strict=True)}
        assert actual == pytest.approx(naive(row["day"], row["time_ms"], row["merchant"], rows), nan_ok=True)
        of_merchant = [features[name.replace("device", "merchant")] for name in OF_DEVICE]
        assert [features[name] for name in OF_DEVICE] == pytest.approx(of_merchant, nan_ok=True)


def test_a_late_row_sees_the_version_of_its_own_time(tmp_path):
    steps = [
        Transactions(batch_of([payment("fraud", merchant_id="m")])),
        label("fraud", True, NOON_MS + 1),
        Boundary(MIDNIGHT_MS + DAY_MS),
        Transactions(batch_of([payment("late", 60, merchant_id="m"), payment("next", 86_400, merchant_id="m")])),
    ]
    batch = list(driver_in(tmp_path).run(steps))[-1].rows.batch
    assert batch["merchant_fraud_count_4d"].to_pylist() == [0, 1]
    assert batch["merchant_risk"].is_valid().to_pylist() == [False, True]


def test_a_label_counts_from_the_end_of_its_quarter_day(tmp_path):
    payments = [payment(hours, hours * 3_600, merchant_id="m") for hours in (0, 5, 7)]
    reports = {"is_fraud": [True, None, None], "reported_at": pa.array([NOON_MS + 1, None, None], TIME)}
    stream = Stream.of("test", with_columns(batch_of(payments), reports).cast(ROWS))
    scored = driver_in(tmp_path).run(timeline(stream, DELAY_DAYS * DAY_MS))
    assert [count for each in scored for count in each.rows.batch["merchant_fraud_count_4d"].to_pylist()] == [0, 0, 1]


@pytest.mark.parametrize(("amount", "run"), [(11, 1), (500, 0)])
def test_a_fraud_that_points_at_its_card_starts_no_run_at_the_merchant(tmp_path, amount, run):
    steps = [
        Transactions(batch_of([payment("habit", 0, 10), payment("fraud", 1, amount, merchant_id="m")])),
        label("fraud", True, NOON_MS + 2_000),
        Boundary(MIDNIGHT_MS + DAY_MS),
        Transactions(batch_of([payment("next", 86_400, card="c-2", merchant_id="m")])),
    ]
    (row,) = list(Driver(Settings(), tmp_path).run(steps))[-1].rows.batch.to_pylist()
    assert (row["merchant_fraud_count_30d"], row["merchant_fraud_run_30d"]) == (1, run)


def test_after_the_first_report_only_changes_are_published(tmp_path):
    driver = driver_in(tmp_path)
    payments = batch_of([payment(number, merchant_id=f"m-{number}") for number in range(500)])
    list(driver.run([Transactions(payments), label("0", True, NOON_MS), label("1", True, NOON_MS + 3 * DAY_MS)]))

    def tallies_published(day):
        records = driver.retrainer.close_day(MIDNIGHT_MS + day * DAY_MS, None).control
        return len(from_arrow(b"".join(record.data for record in records if isinstance(record, Chunk))))

    assert [tallies_published(day) for day in (3, 4)] == [500, 1]


def test_days_without_a_merchant_are_counted_once_and_the_first_record_is_still_whole(tmp_path, monkeypatch):
    driver, counted, count = driver_in(tmp_path), [], OutcomeReporter._stats
    monkeypatch.setattr(OutcomeReporter, "_stats", lambda *args: counted.append(args[1]) or count(*args))
    list(driver.run([Transactions(batch_of([payment("a")])), label("a", True, NOON_MS)]))
    assert not any(driver.retrainer.close_day(MIDNIGHT_MS + day * DAY_MS, None).control for day in (1, 2))
    assert counted == [MIDNIGHT_MS]

    later = batch_of([payment("b", 2 * 86_400, merchant_id="m")])
    list(driver.run([Transactions(later), label("b", True, NOON_MS + 2 * DAY_MS)]))
    assert driver.retrainer.close_day(MIDNIGHT_MS + 3 * DAY_MS, None).control[-1].whole
