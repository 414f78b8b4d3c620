"""The product as users install it, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, check=False)


def succeed(*command):
    done = run(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel():
    """By way of the source distribution, which must therefore be whole too."""
    succeed(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    return next(Path("dist").glob("*.whl"))


def git_url():
    commit = succeed("git", "-C", ROOT, "rev-parse", "HEAD").strip()
    return f"fraudstream @ git+file://localhost{ROOT}@{commit}"


@pytest.mark.long
@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_install_without_extras_runs_the_demo_and_names_the_extras_it_lacks(source):
    succeed(sys.executable, "-m", "venv", "venv")
    succeed("venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source())
    result = json.loads(succeed("venv/bin/fraudstream", "demo", "--json"))
    assert result["decisions"] == result["transactions"] > result["alerts"] > 0
    assert "site-packages" in succeed("venv/bin/python", "-c", "import fraudstream as f; f.train; print(f.__file__)")

    for command in (["users", "list"], ["demo", "--console"]):
        refused = run("venv/bin/fraudstream", *command)
        assert refused.returncode == 1 and ".[console]" in refused.stderr and "Traceback" not in refused.stderr
