"""The secret from which cards' tokens are made."""

import errno
import hmac
import logging
import os
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile, gettempdir

from platformdirs import user_config_path
from pydantic import SecretStr, field_serializer

from fraudstream_core.atomic import sync
from fraudstream_schemas.config import Policy
from fraudstream_schemas.errors import BadSetting

log = logging.getLogger(__name__)

_SHORTEST = 32
_CONTAINER_MARKS = ("/.dockerenv", "/run/.containerenv")


class CardPolicy(Policy):
    # False says that the bank's card ids are tokens already, however much they look like numbers.
    tokenise: bool = True
    # Without either, a key is made when the first card number comes.
    key: SecretStr | None = None
    key_file: Path | None = None

    @field_serializer("key", when_used="json-unless-none")
    def _for_a_child_process(self, key: SecretStr) -> str:
        return key.get_secret_value()


class LostKey(BadSetting):
    pass


class CardKey:
    """A key that we make lies in the user's configuration folder, since the home holds the data that it protects.

    The home keeps only its fingerprint. That finds the key after the home has moved, and shows when the key is lost.
    """

    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.policy, self._home, self._folder = policy, home, user_config_path("fraudstream") / "keys"
        self._pointer, self._in_home = home / "card-key.fingerprint", home / "card.key"
        self._tried_moving = False

    @property
    def given(self) -> bool:
        return self.policy.key is not None or self.policy.key_file is not None

    @property
    def path(self) -> Path:
        """Where the key that was made lies."""
        return self._folder / f"{_text_of(self._pointer)}.key"

    def read(self) -> str | None:
        in_home = self._take_out_of_home()
        if self.policy.key is not None:
            return _checked(self.policy.key.get_secret_value(), "cards.key")
        if path := self.policy.key_file:
            if (key := _text_of(path)) is None:
                raise BadSetting(f"Cannot read the card key {path}: there is no such file")
            return _checked(key, str(path))
        named = _text_of(self._pointer)
        if in_home is not None:
            if named not in (None, fingerprint_of(_checked(in_home, str(self._in_home)))):
                raise BadSetting(f"{self._in_home} is not the card key that {self._pointer} names. Remove one of them.")
            return in_home
        if named is None:
            return None
        if fingerprint_of(key := _text_of(self.path) or "") != named:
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
        if _text_of(self._pointer) != fingerprint_of(key):
            (self._folder / f"{fingerprint_of(key)}.key").unlink()

    def use_saved(self, fingerprint: str) -> None:
        """Points a home that has no key at the one with this fingerprint, if the user's key folder holds it."""
        keys = (_text_of(path) for path in self._folder.glob("*.key") if path.stem == fingerprint)
        if (key := next(keys, None)) and fingerprint_of(key) == fingerprint:
            self._save(key)

    def forget(self) -> None:
        """Gives up a lost key, so that another can be made."""
        self._pointer.unlink(missing_ok=True)

    def _take_out_of_home(self) -> str | None:
        """Moves a key that lies in the home, and returns it. It is deleted there once its copy is safe."""
        if self.given and (self._tried_moving or not os.access(self._in_home, os.R_OK)):
            return None
        if (key := _text_of(self._in_home)) is None or self._tried_moving or len(key) < _SHORTEST:
            return key
        self._tried_moving = True
        try:
            if self.policy.key_file and self.policy.key_file.resolve() == self._in_home.resolve():
                raise OSError(errno.EBUSY, "cards.key_file names it")
            if self._in_home.stat().st_uid != os.geteuid():
                raise OSError(errno.EPERM, "it belongs to another user")
            self._keep(key)
            if _text_of(self.path) == key:
                self._in_home.unlink()
                log.info("The card key has moved from %s to %s, apart from the data", self._in_home, self.path)
        except OSError as error:
            # Another process may have moved it meanwhile.
            if self._in_home.exists():
                words = "The card key %s lies beside the data that it protects, and cannot be moved to %s: %s"
                log.warning(words, self._in_home, self._folder, error.strerror)
        return key

    def _save(self, key: str) -> None:
        try:
            self._keep(key)
        except OSError as error:
            raise BadSetting(
                f"Card numbers need a key, and none can be made in {error.filename or self._folder}: "
                f"{error.strerror}. Give one in FRAUDSTREAM_CARDS__KEY, such as the output of "
                "`openssl rand -base64 32`."
            ) from error

    def _keep(self, key: str) -> None:
        self._home.mkdir(parents=True, exist_ok=True)
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        if _goes_with_the_container(self._folder) and not _goes_with_the_container(self._home):
            raise OSError(errno.EXDEV, "it is on no volume, so the key would be lost with this container")
        _create(self._folder / f"{fingerprint_of(key)}.key", key)
        _create(self._pointer, fingerprint_of(key))


def derived(key: str, purpose: str) -> bytes:
    return hmac.digest(key.encode(), f"fraudstream {purpose}".encode(), "sha256")


def fingerprint_of(key: str) -> str:
    """Names the key without giving it away."""
    return derived(key, "fingerprint")[:8].hex()


def _goes_with_the_container(folder: Path) -> bool:
    contained = "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, _CONTAINER_MARKS))
    temporary = folder.resolve().is_relative_to(gettempdir())
    return contained and (temporary or folder.stat().st_dev == Path("/").stat().st_dev)


def _create(path: Path, text: str) -> None:
    """Readable by its owner alone. A file that exists is left as it is."""
    with NamedTemporaryFile("w", dir=path.parent, prefix=".") as draft:
        print(text, file=draft, flush=True)
        sync(Path(draft.name))
        with suppress(FileExistsError):
            path.hardlink_to(draft.name)
    # Tokens will reach the bus, and must not outlive their key through a power cut.
    sync(path.parent)


def _text_of(path: Path) -> str | None:
    try:
        return path.read_text(errors="replace").strip()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadSetting(f"Cannot read the card key {path}: {error.strerror}") from error


def _checked(key: str, origin: str) -> str:
    if len(key.strip()) < _SHORTEST:
        raise BadSetting(
            f"The card key in {origin} is shorter than {_SHORTEST} characters. Make one with `openssl rand -base64 32`."
        )
    return key.strip()
