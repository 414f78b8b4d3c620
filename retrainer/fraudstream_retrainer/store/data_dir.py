"""The layout of `FRAUDSTREAM_HOME`: the archive, its journal, the models, and pending imports."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.history import History


class DataDir:
    """The data folder. Only the retrainer writes the archive; other commands submit imports to it under `seeds/`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, folder / "journal.json"
        self.registry = ModelRegistry(folder / "models")

    def history(self, label_delay_ms: int, flushed: int | None = None) -> History:
        """Opens the archive. Without `flushed` it deletes nothing, and is safe beside a running retrainer."""
        return History(self.folder / "archive", label_delay_ms, flushed)

    def remove_temporary_files(self) -> None:
        """Deletes the temporary files of a killed retrainer. Only the active retrainer may call this."""
        for pattern in (f".*.{self.journal.name}", "archive/*/*/.*.parquet", ".run-*"):
            for temporary in list(self.folder.glob(pattern)):
                temporary.unlink()

    @contextmanager
    def staging_folder(self) -> Iterator[Path]:
        """Yields a temporary folder for a history, which is deleted unless it is passed to `submit_import`."""
        folder = self.folder / "seeds" / f".{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def submit_import(self, staging: Path) -> None:
        staging.rename(staging.with_name(staging.name.lstrip(".")))

    def pending_imports(self) -> list[Path]:
        return sorted(self.folder.glob("seeds/[0-9a-f]*"))

    def discard_imports(self, imports: list[Path]) -> None:
        for folder in imports:
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}")))
