"""The compare command, and training by a model's name."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from fraudstream.cli.main import app
from fraudstream.evaluation import bootstrap
from fraudstream_retrainer.training.baselines.catalogue import METHODS
from fraudstream_retrainer.training.choices import IMBALANCES, MODELS
from fraudstream_schemas.errors import FraudstreamError
from tests.support.methods import drawn
from tests.support.rows import NOON_MS

pytestmark = pytest.mark.slow

ROWS = drawn(1_500, 0)


@pytest.fixture(autouse=True)
def _few_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "_RESAMPLES", 20)


def write(is_fraud=ROWS.is_fraud, **more):
    columns = {"event_time": pa.array(NOON_MS + 60 * ROWS.times, pa.timestamp("ms")), "amount": abs(ROWS.matrix[3]) + 1}
    pq.write_table(
        pa.table(columns | dict(zip(ROWS.names, ROWS.matrix, strict=True)) | {"is_fraud": is_fraud} | more), "f.parquet"
    )


def run(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def compared(*options):
    return json.loads(run("compare", "f.parquet", "--json", *options).stdout)


def failing(monkeypatch, model, error):
    def fit(data, **settings):
        raise error

    monkeypatch.setitem(METHODS, model, replace(METHODS[model], fit=fit))


def test_all_twelve_models_are_ranked_with_intervals_times_and_a_report():
    write()
    result = compared()
    rows, page = result["results"], Path("comparison.html").read_text()

    assert sorted(row["model"] for row in rows) == sorted(MODELS)
    assert [row["average_precision"] for row in rows] == sorted((r["average_precision"] for r in rows), reverse=True)
    for row in rows:
        low, high = row["intervals"]["average_precision"]
        assert low <= row["average_precision"] <= high
        assert row["average_precision"] > 0.3
        assert min(row["training_seconds"], row["latency_ms_1_row"], row["latency_ms_1000_rows"]) > 0
        assert f"What {row['model']} leans on" in page
    assert result["splits"][0]["test_frauds"] == ROWS.is_fraud[1_200:].sum()


def test_the_table_has_a_line_for_each_way_to_treat_imbalance():
    write()
    lines = run("compare", "f.parquet", "--model", "logistic", "--imbalance", "all").stdout.splitlines()
    assert sorted(line.split()[1] for line in lines if line.startswith("logistic")) == sorted(IMBALANCES)


def test_the_test_rows_labels_change_neither_the_choice_nor_a_threshold():
    def settled():
        result = compared("--model", "lda,cart,knn")
        rows = {row["model"]: (row["threshold"], row["validation_average_precision"]) for row in result["results"]}
        return rows, result["chosen"][0]["model"], result["chosen"][0]["average_precision"]

    write()
    *honest, good = settled()
    write(np.r_[ROWS.is_fraud[:1_200], np.roll(ROWS.is_fraud[1_200:], 1)])
    *misled, bad = settled()
    assert honest == misled
    assert bad < 0.2 < good


def test_stratified_splits_keep_the_share_of_fraud_and_are_averaged():
    write()
    result = compared("--model", "cart", "--split", "stratified", "--repeats", "3")
    precisions = [each["average_precision"] for each in result["chosen"]]
    assert {each["test_frauds"] for each in result["splits"]} == {round(ROWS.is_fraud.sum() / 5)}
    assert len(set(precisions)) == 3
    assert result["results"][0]["average_precision"] == pytest.approx(np.mean(precisions))


def test_an_interrupted_comparison_goes_on_from_where_it_was(monkeypatch):
    write()
    with monkeypatch.context() as patch:
        failing(patch, "cart", KeyboardInterrupt())
        assert run("compare", "f.parquet", "--model", "lda,cart").exit_code == 130
    failing(monkeypatch, "lda", ValueError("trained again"))

    assert {row["model"] for row in compared("--model", "lda,cart")["results"]} == {"lda", "cart"}
    assert "trained again" in compared("--model", "lda,cart", "--no-resume")["failures"][0]["why"]


def test_one_models_failure_leaves_the_others_results(monkeypatch):
    write()
    failing(monkeypatch, "svm", MemoryError("<b>no room"))
    result = compared("--model", "svm", "--model", "lda")
    assert [row["model"] for row in result["results"]] == ["lda"]
    assert [(each["model"], each["why"]) for each in result["failures"]] == [("svm", "MemoryError: <b>no room")]
    assert "&lt;b&gt;no room" in Path("comparison.html").read_text()


def test_a_sampled_model_is_said_to_be(monkeypatch):
    write()
    monkeypatch.setitem(METHODS, "svm", replace(METHODS["svm"], max_genuine_rows=300))
    assert "a sample of 300 genuine rows" in run("compare", "f.parquet", "--model", "svm").stdout


def test_a_column_that_leaks_the_label_is_named():
    blur = np.random.default_rng(1).random(len(ROWS))
    write(refunded=ROWS.is_fraud + 0.9 * blur, disputed=ROWS.is_fraud + 1.1 * blur)
    done = run("compare", "f.parquet", "--model", "lda", "--json")
    assert "Left out refunded: it gives the label away" in done.stderr
    assert "The column disputed has an AUC of" in done.stderr
    assert "attributes.refunded" not in json.loads(done.stdout)["results"][0]["importance"]


@pytest.mark.parametrize(
    ("is_fraud", "options", "message"),
    [
        (np.zeros(1_500, bool), [], "at least 10 frauds.*there are 0 and 1500"),
        (np.ones(1_500, bool), ["--split", "stratified"], "there are 1500 and 0"),
        (np.arange(1_500) % 300 == 299, [], "there are 5 and"),
        (ROWS.is_fraud & (np.arange(1_500) < 1_000), [], "test rows.*hold no fraud"),
        (ROWS.is_fraud, ["--model", "deep"], "training.model.*'mars-ann-cbr'"),
        (ROWS.is_fraud, ["--repeats", "2"], "needs --split stratified"),
        (ROWS.is_fraud, ["--report", "f.parquet"], "would overwrite"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_its_cause(is_fraud, options, message):
    write(is_fraud)
    with pytest.raises(FraudstreamError, match=message):
        run("compare", "f.parquet", *options)


def test_a_model_that_is_trained_by_name_scores_a_file():
    write()
    Path("fraudstream.toml").write_text('[training]\nmodel = "lda"\nimbalance = "smote"\n')
    trained = json.loads(run("train", "f.parquet", "--model", "svm", "--cascade", "--json").stdout)
    scored = json.loads(run("score", "f.parquet", "--out", "scores.csv", "--json").stdout)
    recipe = json.loads(Path(trained["bundle"], "manifest.json").read_text())["training"]["recipe"]

    assert (trained["method"], recipe["imbalance"], scored["model"]) == ("svm", "smote", trained["model"])
    assert "cascade" in trained["notes"][0]
    assert "(approximate)" in Path("scores.csv").read_text()
