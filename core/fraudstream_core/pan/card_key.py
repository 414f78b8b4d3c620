"""The card key: the secret under which card numbers become tokens, and the values of entities become hashes."""

import errno
import hmac
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir

from platformdirs import user_config_path

from fraudstream_core.atomic import sync
from fraudstream_schemas.config import Secret, SettingsGroup
from fraudstream_schemas.errors import BadSetting

log = logging.getLogger(__name__)

_MIN_CHARS = 32
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv")


class CardPolicy(SettingsGroup):
    # False says that the bank's card ids are tokens already, however much they look like numbers.
    tokenise: bool = True
    # Without either, a key is made when the first card number or entity needs one.
    key: Secret | None = None
    key_file: Path | None = None


class LostKey(BadSetting):
    """The home's data has tokens of a key that can no longer be found."""


class CardKey:
    """Reads the card key from the settings, or else from the user's configuration folder, where it can make one.

    The home holds the data that the key protects, so it keeps only a pointer: a file with the key's fingerprint. That
    finds the key after the home has moved, and shows when the key is lost.
    """

    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.policy, self._home, self._folder = policy, home, user_config_path("fraudstream") / "keys"
        self._pointer = home / "card-key.fingerprint"
        # Where earlier releases kept the key.
        self._legacy = home / "card.key"
        self._tried_moving = False

    @property
    def given(self) -> bool:
        return self.policy.key is not None or self.policy.key_file is not None

    @property
    def path(self) -> Path:
        """The file of the key that was made for this home."""
        return self._folder / f"{_read_text(self._pointer)}.key"

    def read(self) -> str | None:
        """Returns the key, or None if none is given and none has been made."""
        home_key = self._move_out_of_home()
        if self.policy.key is not None:
            return _validated(self.policy.key.get_secret_value(), "cards.key")
        if path := self.policy.key_file:
            if (key := _read_text(path)) is None:
                raise BadSetting(f"Cannot read the card key {path}: there is no such file")
            return _validated(key, str(path))
        fingerprint = _read_text(self._pointer)
        if home_key is not None:
            if fingerprint not in (None, fingerprint_of(_validated(home_key, str(self._legacy)))):
                raise BadSetting(f"{self._legacy} is not the card key that {self._pointer} names. Remove one of them.")
            return home_key
        if fingerprint is None:
            return None
        if fingerprint_of(key := _read_text(self.path) or "") != fingerprint:
            raise LostKey(
                f"The data in {self._home} has tokens of the card key {self.path}, which is missing or has changed. "
                "A new key would give each card a second history. Put the file back, or give its content in "
                "FRAUDSTREAM_CARDS__KEY. If it is lost for good, run `fraudstream adopt-key`."
            )
        return key

    def make(self) -> None:
        """Generates and saves a key. Of two processes that do so at once, the first wins."""
        key = secrets.token_urlsafe(32)
        self._save(key)
        if _read_text(self._pointer) != fingerprint_of(key):
            (self._folder / f"{fingerprint_of(key)}.key").unlink()

    def use_saved(self, fingerprint: str) -> None:
        """Points a home that has no key at the one with this fingerprint, if the user's key folder holds it."""
        saved = (_read_text(path) for path in self._folder.glob("*.key") if path.stem == fingerprint)
        if (key := next(saved, None)) and fingerprint_of(key) == fingerprint:
            self._save(key)

    def forget(self) -> None:
        """Gives up a lost key, so that another can be made."""
        self._pointer.unlink(missing_ok=True)

    def _move_out_of_home(self) -> str | None:
        """Moves a key from its old path to the configuration folder, if that is safe, and returns it."""
        if self.given and (self._tried_moving or not os.access(self._legacy, os.R_OK)):
            return None
        if (key := _read_text(self._legacy)) is None or self._tried_moving or len(key) < _MIN_CHARS:
            return key
        self._tried_moving = True
        try:
            if self.policy.key_file and self.policy.key_file.resolve() == self._legacy.resolve():
                raise OSError(errno.EBUSY, "cards.key_file names it")
            if self._legacy.stat().st_uid != os.geteuid():
                raise OSError(errno.EPERM, "it belongs to another user")
            self._write(key)
            if _read_text(self.path) == key:
                self._legacy.unlink()
                log.info("The card key has moved from %s to %s, apart from the data", self._legacy, self.path)
        except OSError as error:
            # Another process may have moved it meanwhile.
            if self._legacy.exists():
                message = "The card key %s lies beside the data that it protects, and cannot be moved to %s: %s"
                log.warning(message, self._legacy, self._folder, error.strerror)
        return key

    def _save(self, key: str) -> None:
        try:
            self._write(key)
        except OSError as error:
            raise BadSetting(
                f"Card numbers and entities need a key, and none can be made in {error.filename or self._folder}: "
                f"{error.strerror}. Give one in FRAUDSTREAM_CARDS__KEY, such as the output of "
                "`openssl rand -base64 32`."
            ) from error

    def _write(self, key: str) -> None:
        self._home.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_ephemeral(self._folder) and not _is_ephemeral(self._home):
            raise OSError(errno.EXDEV, "it is on no volume, so the key would be lost with this container")
        _create_private(self._folder / f"{fingerprint_of(key)}.key", key)
        _create_private(self._pointer, fingerprint_of(key))


def derive_key(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), f"fraudstream {purpose}".encode(), "sha256")


def fingerprint_of(key: str) -> str:
    """Returns a short name for the key that reveals nothing of it."""
    return derive_key(key, "fingerprint")[:8].hex()


def _is_ephemeral(folder: Path) -> bool:
    """Whether the folder is in a container and on no volume, so that it is lost with the container."""
    in_container = "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, _CONTAINER_FILES))
    temporary = folder.resolve().is_relative_to(gettempdir())
    return in_container and (temporary or folder.stat().st_dev == Path("/").stat().st_dev)


def _create_private(path: Path, text: str) -> None:
    """Durably creates a file that only its owner can read. A file that exists is left as it is."""
    with NamedTemporaryFile("w", dir=path.parent, prefix=".") as draft:
        print(text, file=draft, flush=True)
        sync(Path(draft.name))
        with suppress(FileExistsError):
            path.hardlink_to(draft.name)
    # Tokens will reach the bus, and must not outlive their key through a power cut.
    sync(path.parent)


def _read_text(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadSetting(f"Cannot read the card key {path}: {error.strerror}") from error


def _validated(key: str, origin: str) -> str:
    if len(key.strip()) < _MIN_CHARS:
        raise BadSetting(
            f"The card key in {origin} is shorter than {_MIN_CHARS} characters. "
            "Make one with `openssl rand -base64 32`."
        )
    return key.strip()
