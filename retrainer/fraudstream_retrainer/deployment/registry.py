"""The models on disk, each with the story of how it came about."""

from datetime import datetime
from pathlib import Path

import msgspec
from filelock import FileLock

from fraudstream_core.atomic import write_atomically
from fraudstream_core.control.release_history import ReleaseHistory
from fraudstream_schemas.codecs.json import encode
from fraudstream_schemas.control import ControlRecord, Pin, Release, decode_control
from fraudstream_schemas.errors import BadBundle, require_format
from fraudstream_scorer.model.bundle import BUNDLE_FORMAT, MANIFEST_FILE, MODEL_FILE, Bundle

_ENTRY_FILE, _MERCHANTS_FILE, _LIVE_FILE = "entry.json", "merchant-risk.jsonl", "live.json"
_RELEASES_FILE = "releases.jsonl"


class ModelRecord(msgspec.Struct, frozen=True):
    version: str
    trained_at: datetime
    trigger: str
    promoted: bool
    why: str
    format: int = BUNDLE_FORMAT


class ModelRegistry:
    """A model exists once its entry does, which is written last, so a crash leaves no half bundle.

    The control topic says which model is live. The copy here only serves commands that need no servers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Where a pin was kept before the control topic held it.
        self.pin_file = folder / "pinned"

    def save(self, bundle: Bundle, merchant_risk: list[ControlRecord]) -> None:
        files = bundle.files() | {_MERCHANTS_FILE: b"\n".join(encode(merchant_risk))}
        for name, data in files.items():
            write_atomically(self.folder / bundle.version / name, data)

    def register(self, entry: ModelRecord) -> None:
        write_atomically(self.folder / entry.version / _ENTRY_FILE, msgspec.json.encode(entry))

    def list_models(self) -> list[ModelRecord]:
        """Oldest first, by when they were recorded."""
        paths = sorted(self.folder.glob(f"*/{_ENTRY_FILE}"), key=lambda path: (path.stat().st_mtime_ns, path))
        return [self._entry(path) for path in paths]

    def is_available(self, version: str) -> bool:
        """A model that came by the control topic has no entry, and counts while it is live."""
        live = self.live()
        return (
            self.has_bundle(version)
            if live and live.model == version
            else (self.folder / version / _ENTRY_FILE).exists()
        )

    def has_bundle(self, version: str) -> bool:
        """Whether its bundle is saved whole."""
        return (self.folder / version / _MERCHANTS_FILE).exists()

    def bundle(self, version: str) -> Bundle:
        if not self.is_available(version):
            raise BadBundle(f"There is no model {version} in {self.folder}; `fraudstream models` lists them")
        return self.read_bundle(version)

    def read_bundle(self, version: str) -> Bundle:
        """A bundle that the caller knows to be whole, though it may have no entry."""
        paths = (self.folder / version / name for name in (MANIFEST_FILE, MODEL_FILE))
        return Bundle.from_files(version, {path.name: path.read_bytes() for path in paths if path.exists()})

    def save_if_missing(self, bundle: Bundle) -> None:
        """Saves a bundle that came by the control topic, unless it is here already."""
        if not self.has_bundle(bundle.version):
            self.save(bundle, [])

    def merchant_risk(self, version: str) -> list[ControlRecord]:
        try:
            return list(map(decode_control, (self.folder / version / _MERCHANTS_FILE).read_bytes().splitlines()))
        except (OSError, msgspec.DecodeError) as error:
            raise BadBundle(f"The merchant risk of bundle {version} is damaged: {error}") from error

    def cache_history(self, history: ReleaseHistory) -> None:
        """The copy also keeps the releases that have left the topic, by which old decisions are explained."""
        if not history.live:
            return
        with FileLock(self.folder / f"{_RELEASES_FILE}.lock"):
            on_topic = {release.id for release in history.releases}
            earlier = [release for release in self.cached_history().releases if release.id not in on_topic]
            write_atomically(self.folder / _RELEASES_FILE, b"\n".join(encode([*earlier, *history.releases])))
            write_atomically(self.folder / _LIVE_FILE, b"\n".join(encode([history.live, Pin(history.pinned)])))

    def cached_history(self) -> ReleaseHistory:
        releases = tuple(each for each in self._records(_RELEASES_FILE) if isinstance(each, Release))
        return ReleaseHistory(releases, Pin(True) in self._records(_LIVE_FILE) or self.pin_file.exists())

    def live(self) -> Release | None:
        """As it was when the retrainer or a command last looked."""
        return next((each for each in self._records(_LIVE_FILE) if isinstance(each, Release)), None)

    def _records(self, name: str) -> list[ControlRecord]:
        path = self.folder / name
        try:
            return list(map(decode_control, path.read_bytes().splitlines())) if path.exists() else []
        except msgspec.DecodeError as error:
            raise BadBundle(f"{path} is damaged: {error}") from error

    def _entry(self, path: Path) -> ModelRecord:
        try:
            entry = msgspec.json.decode(path.read_bytes(), type=ModelRecord)
        except msgspec.DecodeError as error:
            raise BadBundle(f"{path} is damaged: {error}") from error
        require_format(f"The bundle {entry.version}", entry.format, BUNDLE_FORMAT)
        return entry
