"""The manual's examples, reference pages and links."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import msgspec
import pyarrow.csv
import pytest
import typer.main
from pydantic import BaseModel

from fraudstream.cli.main import app
from fraudstream.sandbox.processes import Child
from fraudstream.settings import Settings
from fraudstream_schemas.events import Decision, Label, Reason, Transaction
from tests.support.detector import wait_for_log

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def setting_names(model, prefix=""):
    for name in type(model).model_fields:
        value = getattr(model, name)
        yield from setting_names(value, f"{name}.") if isinstance(value, BaseModel) else [prefix + name]


def test_the_documented_defaults_are_the_defaults():
    (defaults,) = examples("settings.md", "toml")
    assert Settings(**tomllib.loads(defaults)).model_dump() == Settings().model_dump()


def test_the_reference_lists_every_setting_and_no_other():
    (defaults,) = examples("settings.md", "toml")
    listed = set()
    for name, value in tomllib.loads(re.sub(r"(?m)^# ", "", defaults)).items():
        listed |= {f"{name}.{key}" for key in value} if isinstance(value, dict) and name != "entities" else {name}
    file_options = re.findall(r"(?m)^\| `--.*?` \| `(\w+)` \|", (DOCS / "files.md").read_text())
    listed |= {f"files.{name}" for name in (*file_options, "label_columns")}
    listed |= {f"mapping.{name}" for name in (*file_options[:-3], "label_columns")}
    assert listed == set(setting_names(Settings()))


@pytest.mark.parametrize("page", ["features.md", "files.md", "methods.md", "models.md"])
def test_example_settings_are_accepted(page):
    (example,) = examples(page, "toml")
    assert Settings(**tomllib.loads(example)).model_fields_set == tomllib.loads(example).keys()


def test_example_events_have_every_field_of_their_type():
    for text, kind in zip(examples("events.md", "json"), (Transaction, Label, Decision, Reason), strict=True):
        msgspec.json.decode(text, type=kind)
        assert json.loads(text).keys() == set(kind.__struct_fields__)


def test_the_reference_lists_every_command():
    first_cells = "".join(re.findall(r"(?m)^\| (.*?) \|", (DOCS / "commands.md").read_text()))
    assert set(re.findall(r"`([a-z-]+)[^`]*`", first_cells)) == set(typer.main.get_command(app).commands)


@each_page
def test_example_commands_and_their_options_exist(page):
    for line in re.findall(r"(?m)^(?:\$ )?fraudstream (.*)", "".join(examples(page, "(?:sh|console)"))):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands") and words:
            command = command.commands[words.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts + parameter.secondary_opts}
        assert {word for word in words if word.startswith("--")} <= options, line


@each_page
def test_links_lead_somewhere(page):
    for target, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if heading:
            titles = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", path.read_text()))
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")}


@pytest.mark.slow
def test_the_tutorial_runs(detector, tmp_path):
    """The test's own servers and topics stand in for the steps that install and start the sandbox."""
    _install, sample, backtest, _sandbox, go_live, send = examples("getting-started.md", "sh")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment, folder = detector.settings.environment() | {"PATH": path}, tmp_path / "fraudstream-tutorial"

    def run(script, cwd=folder):
        script = script.replace("~", str(tmp_path)).replace("fraud.alerts", detector.topics.alerts)
        done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run(sample, ROOT)
    run(backtest)
    assert "first payment from this device in the last 30 days" in (folder / "scores.csv").read_text()

    prepare, start = re.fullmatch(r"(?s)(.*)(fraudstream run .*) 2> \S+ &\n", go_live).groups()
    run(prepare)
    roles = Child(["sh", "-c", f"exec {start}"], folder / "detector.log", environment)
    detector.callback(roles.stop)
    wait_for_log(roles, "The aggregator works on partitions")
    replay, inspect = send.split("\n", 1)
    run(replay)
    decisions = detector.wait_for(detector.topics.decisions, len(pyarrow.csv.read_csv(folder / "recent.csv")))
    assert not any(decision["partial_history"] for decision in decisions)
    printed = [json.loads(line) for line in run(inspect).splitlines() if line.startswith('{"transaction_id"')]
    assert len(printed) == sum(decision["decision"] != "allow" for decision in decisions) > 0
