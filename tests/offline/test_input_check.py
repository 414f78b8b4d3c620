"""A file that lacks one of the model's inputs."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from msgspec import structs

import fraudstream
from fraudstream.offline.frames import FrameInput
from fraudstream.offline.input_check import require_inputs
from fraudstream.settings import Settings
from fraudstream_schemas.errors import BadFile
from tests.support.rows import NOT_EXPORTED, NOW_MS


@pytest.fixture(scope="module")
def payments(stream):
    rows = pa.table(stream.whole()).drop_columns(NOT_EXPORTED).to_pandas()
    rng = np.random.default_rng(0)
    return rows.assign(risk=rng.normal(rows.is_fraud * 1.0), seldom=rows.amount.where(rng.random(len(rows)) < 0.5))


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return {"home": tmp_path_factory.mktemp("home"), "training": {"max_genuine_rows": 1_000, "model": "logistic"}}


@pytest.fixture(scope="module")
def model(payments, settings):
    return fraudstream.train(payments[:-300], settings=settings)


@pytest.fixture
def later(payments):
    return payments[-300:].drop(columns="is_fraud")


@pytest.mark.parametrize("field", ["category", "merchant_id", "device_id", "lat", "card_id", "attributes.risk"])
def test_a_renamed_column_is_refused_until_it_is_mapped(model, later, field):
    renamed = later.rename(columns={field.removeprefix("attributes."): "Spalte"})
    with pytest.raises(BadFile, match=f"--column {field}=NAME"):
        fraudstream.score(renamed, model)
    mapped = fraudstream.score(renamed, model, columns={field: "Spalte"})
    assert mapped.equals(fraudstream.score(later, model))


def test_the_user_can_say_that_an_input_is_absent(model, later):
    bare = later.drop(columns=["category", "risk"])
    with pytest.raises(BadFile, match=r"no values for attributes\.risk, which"):
        fraudstream.score(bare, model, columns={"category": ""})
    assert fraudstream.score(bare, model, columns={"category": "", "attributes.risk": ""}).score.notna().all()
    assert fraudstream.score(later, model, settings={"files": {"ignore": ["Category", "risk"]}}).score.notna().all()


def test_a_column_without_usable_values_is_refused_too(model, later):
    with pytest.raises(BadFile, match=r"attributes\.risk.*'risk' \(not a number\)"):
        fraudstream.score(later.assign(risk="high"), model)


def test_an_input_that_was_often_missing_may_be_lacking_from_one_payment_but_not_from_hundreds(model, later):
    assert fraudstream.score(later[:1].drop(columns="seldom"), model).score.notna().all()
    with pytest.raises(BadFile, match=r"attributes\.seldom"):
        fraudstream.score(later.drop(columns="seldom"), model)
    with pytest.raises(BadFile, match="category"):
        fraudstream.score(later[:1].drop(columns="category"), model)


@pytest.mark.parametrize("blank", [{"category": None}, {"risk": np.nan}, {"lat": np.nan, "lon": np.nan}])
def test_a_blank_cell_in_a_few_payments_is_a_missing_value(model, later, blank):
    assert fraudstream.score(later[:2].assign(**blank), model).score.notna().all()
    with pytest.raises(BadFile, match="has no values for"):
        fraudstream.score(later.assign(**blank), model)


def test_a_history_needs_only_what_the_windows_keep(model, later, payments):
    earlier = payments[-900:-300].drop(columns="risk")
    assert fraudstream.score(later, model, history=earlier).score.notna().all()
    with pytest.raises(BadFile, match="history has no values for merchant_id"):
        fraudstream.score(later, model, history=earlier.drop(columns="merchant_id"))


def test_a_bundle_without_references_is_judged_by_its_check_rows(first_model, later):
    bundle = replace(first_model.bundle, manifest=structs.replace(first_model.bundle.manifest, reference={}))
    with pytest.raises(BadFile, match="no values for category, which"):
        require_inputs(FrameInput("f", later.drop(columns="category"), Settings(), NOW_MS, False).stream, bundle)


def test_nothing_is_sent_to_kafka_from_a_file_that_lacks_an_input_of_the_live_model(detector, first_model, later):
    later.rename(columns={"category": "Branche"}).to_csv("new.csv", index=False)
    detector.publish(first_model.records("first"))
    for command in ("replay", "warm"):
        assert "--column category=NAME" in detector.cli(command, "new.csv").stderr
    assert detector.read(detector.topics.transactions) == []
    assert detector.cli_json("replay", "new.csv", "--column", "category=Branche")["transactions"] == len(later)
