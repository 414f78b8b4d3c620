"""The secret from which cards' tokens are made."""

import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

from pydantic import SecretStr, field_serializer

from fraudstream_schemas.errors import BadSetting
from fraudstream_schemas.files import sync
from fraudstream_schemas.policy import Policy

_SHORTEST = 32


class CardPolicy(Policy):
    # False says that the bank's card ids are tokens already, however much they look like numbers.
    tokenise: bool = True
    # Without either, the key is made in the home folder when the first card number comes.
    key: SecretStr | None = None
    key_file: Path | None = None

    @field_serializer("key", when_used="json-unless-none")
    def _for_a_child_process(self, key: SecretStr) -> str:
        return key.get_secret_value()


class CardKey:
    def __init__(self, policy: CardPolicy, home: Path) -> None:
        self.policy, self.path = policy, policy.key_file or home / "card.key"

    def read(self) -> str | None:
        if self.policy.key is not None:
            return _checked(self.policy.key.get_secret_value(), "cards.key")
        try:
            return _checked(self.path.read_text(errors="replace"), str(self.path))
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self.policy.key_file:
                return None
            raise BadSetting(f"Cannot read the card key {self.path}: {error.strerror}") from error

    def make(self) -> None:
        """Readable by its owner alone. Of two processes that make one at once, the first wins."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self.path.parent, prefix=".") as draft:
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                sync(Path(draft.name))
                with suppress(FileExistsError):
                    self.path.hardlink_to(draft.name)
            # Tokens will reach the bus, and must not outlive their key through a power cut.
            sync(self.path.parent)
        except OSError as error:
            raise BadSetting(
                f"Card numbers need a key, and {self.path} cannot be written: {error.strerror}. "
                "Give one in FRAUDSTREAM_CARDS__KEY, such as the output of `openssl rand -base64 32`."
            ) from error


def _checked(key: str, origin: str) -> str:
    if len(key.strip()) < _SHORTEST:
        raise BadSetting(
            f"The card key in {origin} is shorter than {_SHORTEST} characters. Make one with `openssl rand -base64 32`."
        )
    return key.strip()
