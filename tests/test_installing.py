"""The product as users install it, away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def install_lines():
    """Each different command of the manual that calls `pip install`, in a code block or within a sentence."""
    text = "\n".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    commands = re.findall(r"[^`\n]*\bpip3? install [^`\n]*", text)
    return sorted({command.split(" #")[0].strip() for command in commands})


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False, **options)


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def require_a_path(line):
    """The package is on no index, so its bare name would fetch nothing, or another's package."""
    assert not re.search(r"""install .*(?<![/\w])fraudstream(\[[\w,]+\])?(['"]|$| [^@])""", line), line


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the files as they are now."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in succeed("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        succeed("git", *arguments, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    """An environment with the pip that this Python ships. It borrows our libraries, so that pip fetches none."""
    folder, borrowed = tmp_path_factory.mktemp("venv"), tmp_path_factory.mktemp("libraries")
    succeed(sys.executable, "-m", "venv", folder)
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.match(r"(fraudstream|pip|build)\b", path.name):
            (borrowed / path.name).symlink_to(path)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(str(borrowed))
    return folder


def test_no_install_line_names_the_package_without_a_path():
    assert install_lines()
    for line in install_lines():
        require_a_path(line)
    with pytest.raises(AssertionError):
        require_a_path("pip install 'fraudstream[registry]'")


@pytest.mark.slow
@pytest.mark.parametrize("line", install_lines())
def test_each_install_line_of_the_manual_installs_the_command(line, checkout, venv):
    require_a_path(line)
    succeed(venv / "bin/pip", "uninstall", "--yes", "fraudstream")

    done = succeed("bash", "-ec", f". '{venv}/bin/activate'; {line}", cwd=checkout)

    assert "does not provide the extra" not in done.stderr
    assert "backtest" in succeed(venv / "bin/fraudstream", "--help").stdout


@pytest.mark.long
def test_a_wheel_without_extras_runs_the_demo_and_names_the_extras_it_lacks():
    # The wheel is built from the source distribution, which must therefore be whole too.
    succeed(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    succeed(sys.executable, "-m", "venv", "venv")
    wheel = next(Path("dist").glob("*.whl"))
    succeed("venv/bin/pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", wheel)
    result = json.loads(succeed("venv/bin/fraudstream", "demo", "--json").stdout)
    assert result["decisions"] == result["transactions"] > result["alerts"] > 0
    located = succeed("venv/bin/python", "-c", "import fraudstream as f; f.train; print(f.__file__)")
    assert "site-packages" in located.stdout

    for command in (["users", "list"], ["demo", "--console"]):
        refused = run("venv/bin/fraudstream", *command)
        assert refused.returncode == 1 and ".[console]" in refused.stderr and "Traceback" not in refused.stderr
