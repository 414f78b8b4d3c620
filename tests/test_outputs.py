"""No command writes over what it reads, and none works for minutes towards nothing."""

import os
from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

import fraudstream
from fraudstream.cli.main import app
from fraudstream_schemas.errors import BadSetting

COMMANDS = [
    "features {read} --out {written}",
    "score {read} --out {written}",
    "score other.csv --history {read} --out {written}",
    "backtest {read} --test-from 50% --out {written}",
    "backtest {read} --test-from 50% --out new.csv --report {written}",
    "rehearse {read} --report {written}",
    "compare {read} --report {written}",
    "links {read} --out {written}",
]
CLASHES = [
    ("data/in.csv", "data/in.csv"),
    ("data/in.csv", "{here}/nowhere/../data/./in.csv"),
    ("data/in.csv", "soft.csv"),
    ("soft.csv", "data/in.csv"),
    ("data/in.csv", "hard.csv"),
    ("data/in.csv", "linked/in.csv"),
    ("data", "data/in.csv"),
    ("data", "linked/below/new.parquet"),
    ("data", "other.csv"),
    ("data/in.csv", "fraudstream.toml"),
    ("data/in.csv", "home/models/m/model.json"),
]


def refusal(command):
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    error = CliRunner().invoke(app, command.split()).exception
    assert isinstance(error, BadSetting), error
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
    return str(error)


@pytest.fixture(autouse=True)
def _files(_isolated_from_user_settings):
    for name in ("data/in.csv", "other.csv", "mine.toml", "home/models/m/model.json"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("")
    Path("fraudstream.toml").write_text("home = 'home'")
    os.link("data/in.csv", "hard.csv")
    for link, target in (("soft.csv", "data/in.csv"), ("linked", "data"), ("data/part.csv", "../other.csv")):
        Path(link).symlink_to(target)


@pytest.mark.parametrize("command", COMMANDS)
def test_no_command_writes_over_what_it_reads(command):
    for read, written in CLASHES:
        assert "which this command reads" in refusal(command.format(read=read, written=written.format(here=Path.cwd())))


def test_a_scenario_file_and_another_output_are_safe_too():
    assert "overwrite mine.toml" in refusal("rehearse --scenario mine.toml --report ./mine.toml")
    assert "--out and --report" in refusal("backtest other.csv --test-from 50% --out a.csv --report ./a.csv")


@pytest.mark.parametrize(
    ("frauds", "message"),
    [(range(20), "holds no fraud .* run 2026-03-01 00:00 to 2026-03-01 19:00"), (range(45, 70), "has 5 to learn from")],
)
def test_a_backtest_without_frauds_on_both_sides_stops_before_any_work(monkeypatch, frauds, message):
    monkeypatch.delattr("fraudstream.evaluation.backtest.backtest")
    times = pd.date_range("2026-03-01", periods=100, freq="h")
    rows = pd.DataFrame({"event_time": times, "amount": 5.0, "is_fraud": [row in frauds for row in range(100)]})
    rows.to_csv("rows.csv", index=False)
    with pytest.raises(BadSetting, match=message):
        fraudstream.backtest(rows, "50%")
    with pytest.raises(BadSetting, match=message):
        raise CliRunner().invoke(app, ["backtest", "rows.csv", "--test-from", "50%", "--out", "a.csv"]).exception
