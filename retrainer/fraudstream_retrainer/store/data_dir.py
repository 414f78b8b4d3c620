"""The folder in which the slow path keeps its models and its history."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fraudstream_retrainer.deployment.registry import ModelRegistry
from fraudstream_retrainer.store.history import History


class DataDir:
    """Only the retrainer writes to the archive. Others leave it a seed, which it adopts."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.journal = folder, folder / "journal.json"
        self.registry = ModelRegistry(folder / "models")

    def history(self, label_delay_ms: int, flushed: int | None = None) -> History:
        """Without `flushed` it only reads, and is safe beside a running retrainer."""
        return History(self.folder / "archive", label_delay_ms, flushed)

    def discard_drafts(self) -> None:
        """Those that a killed retrainer was writing. Only the one at work may call this."""
        for draft in (*self.folder.glob(f".*.{self.journal.name}"), *self.folder.glob("archive/*/*/.*.parquet")):
            draft.unlink()

    @contextmanager
    def staging_folder(self) -> Iterator[Path]:
        """A folder for a history, which is deleted unless it becomes a seed."""
        folder = self.folder / "seeds" / f".{secrets.token_hex(6)}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def submit_import(self, scratch: Path) -> None:
        scratch.rename(scratch.with_name(scratch.name.lstrip(".")))

    def adopt_seeds(self, history: History) -> list[Path]:
        """Adds the seeds' rows. A crash before `discard_seeds` adds them twice, and reading drops one copy."""
        seeds = sorted(self.folder.glob("seeds/[0-9a-f]*"))
        for seed in seeds:
            source = History(seed, history.label_delay_ms)
            for origin, archive in (
                (source.transactions, history.transactions),
                (source.labels, history.labels),
            ):
                for day in origin.days():
                    archive.add(origin.read(day))
        return seeds

    def discard_seeds(self, seeds: list[Path]) -> None:
        for seed in seeds:
            shutil.rmtree(seed.rename(seed.with_name(f".{seed.name}")))
