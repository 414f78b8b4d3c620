"""scripts/install-programs, on a PATH that holds only the shell's own tools and stand-ins for package managers."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "install-programs"
# As `micromamba create --yes --quiet --prefix FOLDER ...` would, it leaves a program named after the folder.
MICROMAMBA = """
mkdir -p "$5/bin"
printf '#!/bin/sh\\necho javac 17.0.9\\n' > "$5/bin/${5##*/}"
chmod +x "$5/bin/${5##*/}"
"""


@pytest.fixture(autouse=True)
def _bare_machine(_isolated_from_user_settings):
    for folder in ("path", "scripts"):
        Path(folder).mkdir()
    shutil.copy(SCRIPT, "scripts")
    for tool in ("awk", "bash", "cat", "chmod", "dirname", "env", "grep", "ln", "mkdir"):
        Path("path", tool).symlink_to(shutil.which(tool))


def provide(program, script=""):
    Path("path", program).write_text(f"#!/bin/sh\n{script}\n")
    Path("path", program).chmod(0o755)


def install(*programs):
    environment = {"PATH": str(Path("path").resolve()), "HOME": str(Path.cwd())}
    return subprocess.run(["scripts/install-programs", *programs], env=environment, capture_output=True, text=True)


def test_without_a_package_manager_it_fails_with_the_command_for_what_is_missing():
    provide("mvn")
    done = install("mvn", "redis-server", "chromium")
    assert done.returncode == 1
    assert "sudo apt-get install redis-server chromium\n" in done.stderr
    assert "not found" not in done.stderr


def test_it_says_nothing_when_nothing_is_missing():
    provide("javac", "echo javac 21.0.1")
    provide("chromium-browser")
    done = install("javac", "chromium")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_a_user_who_cannot_be_root_gets_programs_from_conda_forge():
    provide("id", "echo 1000")
    provide("apt-get", "echo apt-get ran")
    provide("micromamba", MICROMAMBA)
    done = install("redis-server")
    assert (done.returncode, done.stderr) == (0, "")
    (said,) = done.stdout.splitlines()
    assert said.startswith("Installing redis-server from conda-forge")
    assert Path(".venv/bin/redis-server").exists()


def test_a_java_too_old_for_kafka_counts_as_missing():
    provide("javac", "echo javac 11.0.2")
    assert install("javac").returncode == 1
    provide("micromamba", MICROMAMBA)
    assert install("javac").returncode == 0
