"""The commands that need no servers, as users run them."""

import json
import os
import shutil
import socket

import pandas as pd
import pyarrow as pa
import pytest

from fraudstream.sandbox.processes import free_ports
from fraudstream.sandbox.servers import NoServers, redis_server
from tests.support.detector import cli
from tests.support.rows import NOT_EXPORTED


@pytest.fixture
def rows(stream):
    return pa.table(stream.whole()).drop_columns(NOT_EXPORTED).to_pandas()


def result_of(*arguments, **options):
    done = cli(*arguments, "--json", **options)
    assert done.returncode == 0, done.stderr
    (line,) = done.stdout.splitlines()
    return json.loads(line)


def test_a_file_becomes_a_model_that_scores_with_reasons(rows):
    rows = rows.assign(row_counter=range(len(rows)), loss=rows.amount * rows.is_fraud, signal=rows.amount % 7)
    rows[:-3_000].to_csv("old.csv", index=False)
    rows[-3_000:].drop(columns=["is_fraud", "loss"]).to_parquet("new.parquet")

    trained = result_of("train", "old.csv")
    scored = result_of("score", "new.parquet", "--history", "old.csv", "--out", "scores.csv")

    assert "attributes.signal" in trained["used"]
    assert {"row_counter", "loss"} <= trained["left_out"].keys()
    listed = result_of("models", environment=os.environ | {"FRAUDSTREAM_KAFKA": f"127.0.0.1:{free_ports(1)[0]}"})
    assert [entry["version"] for entry in listed["models"]] == [trained["model"]] == [scored["model"]]
    scores = pd.read_csv("scores.csv")
    assert scores.transaction_id.tolist() == rows.transaction_id[-3_000:].tolist()
    assert scores.reasons.notna().tolist() == (scores.decision != "allow").tolist()
    assert rows.is_fraud[-3_000:][(scores.decision != "allow").to_numpy()].mean() > 0.5


def test_features_follow_the_settings_and_leave_missing_values_empty(tmp_path):
    (tmp_path / "fraudstream.toml").write_text('[features]\nextra = ["card_amount_mean_15m"]')
    lines = ["b,2026-03-01T12:10:00Z,30,c", "a,2026-03-01T12:00:00Z,10,c", "a,2026-03-01T12:00:00Z,10,c"]
    (tmp_path / "in.csv").write_text("\n".join(["transaction_id,event_time,amount,card_id", *lines]))

    assert result_of("features", "in.csv", "--out", "out.csv")["transactions"] == 2
    features = pd.read_csv("out.csv", keep_default_na=False, dtype=str)
    assert features[["transaction_id", "card_amount_mean_15m"]].to_numpy().tolist() == [["a", ""], ["b", "10"]]


def test_without_servers_the_demo_runs_in_process_and_says_how_to_get_them(rows):
    rows.to_parquet("rows.parquet")
    bare = os.environ | {"PATH": ""}
    assert shutil.which("java", path=bare["PATH"]) is None

    done = cli("demo", "rows.parquet", "--json", environment=bare)

    summary = json.loads(done.stdout)
    assert (summary["bus"], summary["decisions"]) == ("in-process", summary["transactions"])
    assert summary["transactions"] >= len(rows) / 5
    assert "apt-get install" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "settings", "cause"),
    [
        ("features absent.csv --out out.csv", "", "absent.csv"),
        ("features in.csv --out out.txt", "", ".csv or .parquet"),
        ("features in.csv --out out.csv", "label_dely = '7d'", "label_dely"),
        ("features in.csv --out out.csv", "label_delay = 'soon'", "not a duration"),
        ("features in.csv --out out.csv", "[features]\nextra = ['card_mood_1h']", "card_mood_1h"),
        ("features in.csv --out out.csv", "[features", "fraudstream.toml"),
        ("score in.csv --out out.csv", "", "fraudstream train"),
        ("train in.csv", "", "at least 10 frauds"),
        ("backtest in.csv --test-from never --out out.csv", "", "neither a date"),
        ("backtest in.csv --test-from 2031-01-01 --out out.csv", "", "2026-03-01"),
        ("replay in.csv", "kafka = '127.0.0.1:{port}'", "Cannot reach Kafka"),
        ("run aggregator", "redis = 'redis://127.0.0.1:{port}'", "Cannot reach Redis"),
    ],
)
def test_a_fault_gets_one_clear_message_and_leaves_no_output(tmp_path, arguments, settings, cause):
    (tmp_path / "fraudstream.toml").write_text(settings.format(port=free_ports(1)[0]))
    lines = [f"t{hour},2026-03-01T{hour:02}:00:00Z,10,c,{hour % 7 == 0:d}" for hour in range(20)]
    (tmp_path / "in.csv").write_text("\n".join(["transaction_id,event_time,amount,card_id,is_fraud", *lines]))

    done = cli(*arguments.split())

    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("*out.*"))


@pytest.mark.servers
def test_the_sandbox_takes_no_other_server_for_its_own(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        server = redis_server(tmp_path, taken.getsockname()[1])
        with pytest.raises(NoServers, match="in use"):
            server.start()
