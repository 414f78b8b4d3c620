"""Keeps an uploaded file between its two steps. It may hold card numbers, so it is encrypted for its session."""

import re
import secrets
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from fraudstream.console.auth.encryption import decrypt, encrypt
from fraudstream.console.errors import NotFound
from fraudstream.console.uploads.choices import Choices
from fraudstream_core.atomic import write_atomically

KEPT_SECONDS = 3_600
_KEPT_PER_USER = 5


class Draft(msgspec.Struct, frozen=True):
    id: str
    name: str
    choices: Choices = {}
    use_archive: bool = True


class Drafts:
    """One user's drafts, as their session with this `secret` can read them."""

    def __init__(self, folder: Path, user: str, secret: str) -> None:
        self._folder, self._secret = folder / user.encode().hex()[:200], secret

    def add(self, name: str, content: bytes) -> Draft:
        self._folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(self._folder.glob("*.file"))[: 1 - _KEPT_PER_USER]:
            old.unlink(missing_ok=True)
        # The ids sort by age.
        draft = Draft(f"{time.time_ns():x}{secrets.token_hex(4)}", name)
        write_atomically(self._folder / f"{draft.id}.file", encrypt(self._secret, content))
        self.save(draft)
        return draft

    def save(self, draft: Draft) -> None:
        write_atomically(self._folder / f"{draft.id}.choices", encrypt(self._secret, msgspec.json.encode(draft)))

    def get(self, draft_id: str) -> Draft:
        return msgspec.json.decode(self._read(draft_id, "choices"), type=Draft)

    def content(self, draft: Draft) -> bytes:
        return self._read(draft.id, "file")

    def _read(self, draft_id: str, suffix: str) -> bytes:
        path = self._folder / f"{draft_id}.{suffix}"
        with suppress(FileNotFoundError):
            if (
                re.fullmatch("[0-9a-f]{24}", draft_id)
                and (data := decrypt(self._secret, path.read_bytes())) is not None
            ):
                path.touch()
                return data
        raise NotFound(
            "This file is no longer kept, as an hour has passed or you have signed in anew. Upload it again."
        )


def delete_expired(folder: Path) -> None:
    for path in folder.glob("*/*"):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < time.time() - KEPT_SECONDS:
                path.unlink()
