"""Keeps a command from writing over what it reads."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from fraudstream_schemas.errors import BadSetting

if TYPE_CHECKING:
    from fraudstream.settings import Settings


def require_safe_outputs(
    outputs: Mapping[str, Path | None], inputs: Iterable[Path | None], settings: "Settings"
) -> None:
    """Raises if an output would replace or lie within an input. `outputs` are by the name of their option."""
    sources = {
        inode: source
        for source in filter(None, (*inputs, *_always_read(settings)))
        for inode in _inodes((source, *(source.rglob("*") if source.is_dir() else ())))
    }
    taken: dict[Path, str] = {}
    for option, path in outputs.items():
        if path is None:
            continue
        # Writing replaces a link itself, so both where it lies and where it leads count.
        location, target = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))
        for inode in _inodes((target, *target.parents, *location.parents)):
            if source := sources.get(inode):
                harm = "write into" if source.is_dir() else "overwrite"
                raise BadSetting(f"{option} {path} would {harm} {source}, which this command reads. Name another file.")
        if target.is_dir():
            raise BadSetting(f"Cannot write {path}: it is a folder")
        if taken.setdefault(target, option) != option:
            raise BadSetting(f"{taken[target]} and {option} both name {path}")


def _always_read(settings: "Settings") -> list[Path | None]:
    from fraudstream.settings import FILE_VARIABLE, SECRETS_VARIABLE
    from fraudstream_core.pan.card_key import CardKey

    home, secrets = settings.home, os.environ.get(SECRETS_VARIABLE)
    return [
        Path(os.environ.get(FILE_VARIABLE, "fraudstream.toml")),
        Path(secrets) if secrets else None,
        settings.cards.key_file,
        CardKey(settings.cards, home).path,
        *home.glob("card[.-]key*"),
        home / "models",
        home / "comparisons",
    ]


def _inodes(paths: Iterable[Path]) -> Iterator[tuple[int, int]]:
    """Yields the device and inode of each path that exists. They are the same under every link to a file."""
    for path in paths:
        with suppress(OSError):
            status = path.stat()
            yield status.st_dev, status.st_ino
