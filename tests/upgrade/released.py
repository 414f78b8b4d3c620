"""A released version of the product, taken from the repository's history and run by its documented commands."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from platformdirs import user_cache_path

from fraudstream.sandbox.processes import Child

ROOT = Path(__file__).parents[2]
RELEASES = ["442a524"]


def checkout(commit):
    """Kept in the user's cache, so that its kernels are compiled once."""
    cache = user_cache_path("fraudstream", ensure_exists=True)
    folder = cache / f"release-{commit}"
    with FileLock(cache / "release.lock"):
        if not folder.exists():
            done = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True, check=False)
            assert done.returncode == 0, f"This test needs commit {commit}: run `git fetch --unshallow`"
            with TemporaryDirectory(dir=cache) as work, tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
                archive.extractall(Path(work, commit), filter="data")
                Path(work, commit).rename(folder)
    return folder


def _as_toml(settings):
    """Returns the settings that tell one installation from another, in the form that every release reads."""
    values = {"kafka": settings.kafka, "redis": settings.redis.get_secret_value(), "listen": settings.listen}
    values |= {"home": str(settings.home), **{f"topics.{purpose}": name for purpose, name in settings.topics}}
    values |= {"bus.namespace": settings.bus.namespace, "bus.partitions": settings.bus.partitions}
    return "".join(f"{name} = {json.dumps(value)}\n" for name, value in values.items())


class Version:
    """Runs the commands of a release, or of today's code, on a detector's installation and in new interpreters."""

    def __init__(self, detector, commit=None):
        self._detector, self._name, self._started = detector, commit or "today", 0
        (file := detector.folder / f"{self._name}.toml").write_text(_as_toml(detector.settings))
        self._environment = os.environ | {"FRAUDSTREAM_SETTINGS": str(file)}
        if commit:
            source = checkout(commit)
            folders = [source, *(package.parent for package in source.glob("*/fraudstream_*"))]
            self._environment["PYTHONPATH"] = os.pathsep.join(map(str, folders))
            assert self._python("-c", "import fraudstream; print(fraudstream.__file__)").startswith(str(source))

    def cli_json(self, *arguments):
        return json.loads(self._python("-m", "fraudstream", *map(str, arguments), "--json"))

    def start(self, *roles):
        self._started += 1
        command = [sys.executable, "-m", "fraudstream", "run", *roles]
        child = Child(command, self._detector.folder / f"{self._name}-{self._started}.log", self._environment)
        self._detector.callback(lambda: (child.stop(0), print(child.log.read_text(), file=sys.stderr)))
        return child

    def _python(self, *arguments):
        command = [sys.executable, *arguments]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout
