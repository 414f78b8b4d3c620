"""The model registry: bundles on disk, each with a record of why it was trained and whether it was promoted."""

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

_RECORD_FILE, _MERCHANTS_FILE, _LIVE_FILE = "entry.json", "merchant-risk.jsonl", "live.json"
_RELEASES_FILE = "releases.jsonl"


class ModelRecord(msgspec.Struct, frozen=True):
    version: str
    trained_at: datetime
    trigger: str
    promoted: bool
    why: str
    format: int = 1


class ModelRegistry:
    """A folder for each model. Its record is written last, so a crash never registers half a bundle.

    The control topic says which model is live. The cache of that here serves commands that need no servers.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Where a pin was kept before the control topic held it.
        self.pin_file = folder / "pinned"

    def save(self, bundle: Bundle, merchant_risk: list[ControlRecord]) -> None:
        files = bundle.files() | {_MERCHANTS_FILE: b"\n".join(encode(merchant_risk))}
        for name, data in files.items():
            write_atomically(self.folder / bundle.version / name, data)

    def register(self, record: ModelRecord) -> None:
        write_atomically(self.folder / record.version / _RECORD_FILE, msgspec.json.encode(record))

    def list_models(self) -> list[ModelRecord]:
        """Returns the records in the order in which they were written."""
        paths = sorted(self.folder.glob(f"*/{_RECORD_FILE}"), key=lambda path: (path.stat().st_mtime_ns, path))
        return [self._model_record(path) for path in paths]

    def is_available(self, version: str) -> bool:
        """Returns whether the model is registered. One that came by the control topic counts while it is live."""
        if (live := self.live()) and live.model == version:
            return self.has_bundle(version)
        return (self.folder / version / _RECORD_FILE).exists()

    def has_bundle(self, version: str) -> bool:
        """Returns whether all the bundle's files are saved, registered or not."""
        return (self.folder / version / _MERCHANTS_FILE).exists()

    def bundle(self, version: str) -> Bundle:
        if not self.is_available(version):
            raise BadBundle(f"There is no model {version} in {self.folder}; `fraudstream models` lists them")
        return self.read_bundle(version)

    def read_bundle(self, version: str) -> Bundle:
        """Reads a bundle, registered or not."""
        paths = (self.folder / version / name for name in (MANIFEST_FILE, MODEL_FILE))
        return Bundle.from_files(version, {path.name: path.read_bytes() for path in paths if path.exists()})

    def save_if_missing(self, bundle: Bundle) -> None:
        """Saves a bundle that came by the control topic, and so has no merchant statistics."""
        if not self.has_bundle(bundle.version):
            self.save(bundle, [])

    def merchant_risk(self, version: str) -> list[ControlRecord]:
        try:
            return list(map(decode_control, (self.folder / version / _MERCHANTS_FILE).read_bytes().splitlines()))
        except (OSError, msgspec.DecodeError) as error:
            raise BadBundle(f"The merchant risk of bundle {version} is damaged: {error}") from error

    def cache_history(self, history: ReleaseHistory) -> None:
        """Saves the release history. Releases that have left the topic are kept, to explain old decisions."""
        if not history.live:
            return
        with FileLock(self.folder / f"{_RELEASES_FILE}.lock"):
            on_topic = {release.id for release in history.releases}
            earlier = [release for release in self.cached_history().releases if release.id not in on_topic]
            write_atomically(self.folder / _RELEASES_FILE, b"\n".join(encode([*earlier, *history.releases])))
            write_atomically(self.folder / _LIVE_FILE, b"\n".join(encode([history.live, Pin(history.pinned)])))

    def cached_history(self) -> ReleaseHistory:
        releases = tuple(each for each in self._control_records(_RELEASES_FILE) if isinstance(each, Release))
        return ReleaseHistory(releases, Pin(True) in self._control_records(_LIVE_FILE) or self.pin_file.exists())

    def live(self) -> Release | None:
        """Returns the live release as of the last `cache_history`."""
        return next((each for each in self._control_records(_LIVE_FILE) if isinstance(each, Release)), None)

    def _control_records(self, name: str) -> list[ControlRecord]:
        path = self.folder / name
        try:
            return list(map(decode_control, path.read_bytes().splitlines())) if path.exists() else []
        except msgspec.DecodeError as error:
            raise BadBundle(f"{path} is damaged: {error}") from error

    def _model_record(self, path: Path) -> ModelRecord:
        try:
            record = msgspec.json.decode(path.read_bytes(), type=ModelRecord)
        except msgspec.DecodeError as error:
            raise BadBundle(f"{path} is damaged: {error}") from error
        require_format(f"The bundle {record.version}", record.format, BUNDLE_FORMAT)
        return record
