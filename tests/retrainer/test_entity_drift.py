"""Drift checks on entities and text attributes."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from fraudstream_aggregator.features.definitions import FeatureSet
from fraudstream_retrainer.drift.concept import fraud_changed
from fraudstream_retrainer.drift.monitor import DriftMonitor, DriftPolicy
from fraudstream_retrainer.drift.psi import SCORE, reference_histogram, references
from fraudstream_retrainer.state import RetrainerState
from fraudstream_schemas.columns import pack_texts, with_columns
from fraudstream_scorer.model.inputs import InputReader, Inputs
from tests.support.histories import add_day, at, empty_history, report

ENTITIES = {name: (name,) for name in ("email", "entry", "session")}
NAMES = ["amount", "email_count_24h", "entry_fraud_rate_90d", "session_count_1h"]


@pytest.fixture
def history(tmp_path):
    return empty_history(tmp_path)


def texts(day, **changed):
    rng = np.random.default_rng(day)
    columns = {
        "email": [f"{number}@example.org" for number in rng.integers(0, 10_000, 400)],
        "entry": rng.choice(["chip", "swipe"], 400, p=[0.92, 0.08]).tolist(),
        "session": [f"{day}-{row % 20}" for row in range(400)],
    }
    return pack_texts({name: pa.array(each, pa.string()) for name, each in (columns | changed).items()}, 400)


def model_of(reference):
    inputs = Inputs(NAMES, [], {}, ENTITIES)
    return SimpleNamespace(
        version="v",
        inputs=inputs,
        features=inputs.feature_set,
        trained_at_ms=at(0),
        matrix=InputReader(inputs).matrix,
        scores=lambda matrix: np.nan_to_num(matrix[1]),
        bundle=SimpleNamespace(manifest=SimpleNamespace(reference=reference, columns={})),
    )


def add_scored_day(history, day, partial=False, **features):
    add_day(history, day, texts=texts(day))
    columns = {name: np.full(400, 1.0) for name in NAMES[1:]} | features
    flag = {"partial_history": np.full(400, partial)}
    history.transactions.add(with_columns(history.rows(at(day)), columns | flag))


@pytest.mark.parametrize(
    ("changed", "detail", "excluded_days"),
    [
        ({"email": [None] * 400}, "attributes.email is missing from 100% of payments, against 0% before", 2),
        ({"email": ["unknown"] * 400}, "attributes.email is stuck at one value", 2),
        ({"entry": ["05", "90"] * 200}, "attributes.entry has values that it never had before", 31),
        # Nearly all payments are by chip anyway, and sessions are new every day.
        ({"entry": ["chip"] * 400}, "", None),
    ],
)
def test_a_key_that_breaks_is_named_and_kept_out_of_training_for_its_windows(history, changed, detail, excluded_days):
    for day in range(11):
        add_day(history, day, texts=texts(day, **changed if day == 10 else {}))
    found = DriftMonitor(DriftPolicy(), history, state := RetrainerState()).report(model_of({}), at(10), at(11))
    assert (found.kind, found.detail) == ("field broke" if detail else None, detail)
    assert state.excluded_until_ms == (at(10 + excluded_days) if detail else 0)


def test_what_only_grows_or_follows_the_labels_has_no_reference(history):
    for day in (0, 50, 110):
        add_scored_day(history, day)
    names = ["email_count_24h", "entry_count_24h", "email_fraud_count_90d", "merchant_fraud_rate_7d"]
    features, values = FeatureSet.of(names, ENTITIES), dict.fromkeys([*names, SCORE], np.ones(3))

    def monitored(day):
        return set(references(history, features, history.rows(at(day)), values))

    assert monitored(0) == {"email_count_24h"}
    assert monitored(50) == {"email_count_24h", "merchant_fraud_rate_7d"}
    assert monitored(110) == {"email_count_24h", "merchant_fraud_rate_7d", SCORE}


def test_a_feature_is_compared_only_once_workers_have_had_it_whole_for_a_week(history):
    model = model_of({name: reference_histogram(np.ones(100)) for name in ("email_count_24h", SCORE)})
    for day in range(20):
        if day < 8:
            add_day(history, day, texts=texts(day))
        else:
            add_scored_day(history, day, partial=day < 10, email_count_24h=np.full(400, 1.0 * (10 <= day < 17)))
    psi = DriftMonitor(DriftPolicy(), history, RetrainerState()).psi
    reports = {day: psi.report(model, at(day)) for day in range(8, 21)}

    assert [day for day, each in reports.items() if each.feature_psi] == [17, 18, 19, 20]
    assert [day for day, each in reports.items() if each.drifted] == [18, 19, 20]


def test_new_fraud_is_seen_in_the_segment_of_a_text_attribute(history):
    rng = np.random.default_rng(0)
    for day in range(45):
        add_day(history, day, texts=texts(day, entry=["keyed" if row % 50 == 0 else "chip" for row in range(400)]))
        usual = [row for row in rng.choice(400, 30, replace=False) if row % 50]
        report(history, day, [*usual, *range(0, 250 if day >= 40 else 0, 50)])
    assert fraud_changed(history, 0, at(49), 3.5, []) is None

    found = DriftMonitor(DriftPolicy(), history, RetrainerState()).report(model_of({}), at(48), at(49))
    assert history.categories == ("entry",)
    assert found.detail.startswith("with the entry 'keyed', missed frauds were")
