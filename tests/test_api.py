"""The Python API, and its page of the manual."""

import json
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fraudstream
from tests.support.detector import cli
from tests.support.rows import NOT_EXPORTED
from tests.test_docs import examples


@pytest.fixture(scope="module")
def payments(stream):
    return pa.table(stream.whole()).drop_columns(NOT_EXPORTED).to_pandas()


@pytest.fixture(scope="module")
def model(payments, tmp_path_factory):
    settings = {"home": tmp_path_factory.mktemp("home"), "training": {"max_genuine_rows": 1_000}}
    return fraudstream.train(payments[:-3_000], settings=settings)


@pytest.fixture
def later(payments):
    return payments[-300:].drop(columns="is_fraud")


def test_the_manuals_examples_run_and_agree_with_the_commands(payments, monkeypatch):
    monkeypatch.setenv("FRAUDSTREAM_TRAINING__MAX_GENUINE_ROWS", "1000")
    payments.to_csv("payments.csv", index=False)
    names = {}
    for example in examples("python.md", "python"):
        exec(example, names)
    assert len(names["alerts"]) and names["again"].score.notna().all()

    for name in ("earlier", "later"):
        names[name].to_csv(f"{name}.csv", index=False)
    assert cli("score", "later.csv", "--history", "earlier.csv", "--out", "scores.parquet").returncode == 0
    pd.testing.assert_frame_equal(names["decisions"].reset_index(drop=True), pd.read_parquet("scores.parquet"))

    options = "--test-from", "80%", "--retrain", "never", "--model", "logistic", "--json"
    figures = json.loads(cli("backtest", "payments.csv", "--out", "tested.parquet", *options).stdout)
    assert names["result"].figures["average_precision"] == figures["average_precision"]
    assert names["result"].decisions.score.tolist() == pd.read_parquet("tested.parquet").score.tolist()


@pytest.mark.parametrize("dropped", [[], ["transaction_id"]], ids=["with ids", "without"])
def test_each_decision_stands_beside_its_row_in_any_order(model, later, dropped):
    expected = fraudstream.score(later, model).score
    shuffled = later.drop(columns=dropped).sample(frac=1, random_state=0)
    pd.testing.assert_series_equal(fraudstream.score(shuffled, model).score, expected[shuffled.index])


def test_rows_that_get_no_decision_keep_their_position_and_are_empty(model, later):
    first = later[:1]
    odd = [
        first,
        first.assign(amount=1.0),
        first.assign(event_time=pd.Timestamp("2099-01-01", tz="UTC")),
        first[:0].reindex([0]),
    ]
    scores = fraudstream.score(pd.concat([later[:5], *odd, later[5:]]), model).score.to_numpy()
    assert np.isnan(scores[5:9]).all()
    assert np.delete(scores, range(5, 9)).tolist() == fraudstream.score(later, model).score.tolist()


def test_an_id_that_looks_like_a_card_number_comes_back_as_it_was_given(model, later):
    rows = later[:2].assign(transaction_id=["4012888888881881", "t-2"])
    rows.to_csv("rows.csv", index=False)
    assert fraudstream.score(rows, model).transaction_id.tolist() == ["4012888888881881", "t-2"]
    environment = os.environ | {"FRAUDSTREAM_HOME": str(model.save().parents[1])}
    assert cli("score", "rows.csv", "--out", "scores.csv", environment=environment).returncode == 0
    assert pd.read_csv("scores.csv").transaction_id.tolist() == ["4012888888881881", "t-2"]


def test_an_index_categories_and_mixed_types_are_read_like_a_files_cells(model, later):
    messy = later.set_index("event_time").astype({"card_id": "category", "amount": object})
    messy.iloc[0, messy.columns.get_loc("amount")] = f"${later.amount.iloc[0]}"
    messy[7] = "a column with a number for a name"
    assert fraudstream.score(messy, model).score.tolist() == fraudstream.score(later, model).score.tolist()


def test_faults_raise_one_error_that_names_the_cause(model, later):
    for attempt, words in (
        (lambda: fraudstream.train(later), "no is_fraud column"),
        (lambda: fraudstream.train(later, method="magic"), "training.model"),
        (lambda: fraudstream.score(later[:0], model), "no rows"),
        (lambda: fraudstream.score(pd.DataFrame(), model), "no event_time"),
        (lambda: fraudstream.score(later.assign(amount="ten"), model), "row 1"),
        (lambda: fraudstream.backtest(later, "soon"), "neither a date"),
        (fraudstream.load, "There is no model"),
    ):
        with pytest.raises(fraudstream.FraudstreamError, match=words):
            attempt()


def test_the_command_line_starts_without_the_heavy_libraries():
    code = "import sys, fraudstream.cli.main; print(*{'numpy', 'pandas', 'pyarrow', 'pydantic'} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
    assert all(hasattr(fraudstream, name) for name in fraudstream.__all__)
