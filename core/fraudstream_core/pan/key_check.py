"""Checks that every process of a detector uses the same card key.

The key's fingerprint is on the control topic, where the first one counts. The key itself never goes to a topic.
With `cards.tokenise = false`, that first record only says so. The key is then needed for the hashes of entities alone,
and gets a record of its own when it is first used for those.
"""

from functools import lru_cache

from fraudstream_core.control.records import publish_control
from fraudstream_core.kafka.transport import Transport
from fraudstream_core.pan.card_key import fingerprint_of
from fraudstream_core.pan.tokens import NOT_TOKENISING, CardTokens
from fraudstream_schemas.control import KeyFingerprint
from fraudstream_schemas.errors import BadSetting, Unreachable

# Begins the fingerprint of a key that makes no tokens.
FOR_ENTITIES = "entities-"


class WrongKey(BadSetting):
    """This process's card key, or its `cards.tokenise`, is not the detector's."""


class CheckedTokens(CardTokens):
    """Card tokens whose key is checked against the control topic before it is first used."""

    def __init__(self, kafka: Transport) -> None:
        super().__init__(kafka.settings.cards, kafka.settings.home)
        self._kafka, self._checked = kafka, ""
        self._checked_for_entities = False

    def check_key(self, needed: bool = False) -> None:
        """Raises `WrongKey` unless this process has the detector's key. The first with a key publishes its fingerprint.

        Having no key is an error only if the detector has one and it is `needed` here.
        """
        own = self.fingerprint()
        if own == self._checked or not (own or needed):
            return
        published = key_fingerprints(self._kafka)
        if not (published or own):
            return
        published = published or self._publish(own or "")
        if not own:
            self.key.use_saved(published[0])
        if self.fingerprint() != published[0]:
            raise WrongKey(self._mismatch(own, published[0]))
        if not self.enabled and (expected := entity_key_fingerprint(published)) and (needed or self.key.read()):
            self._require_key(expected)
        self._checked = published[0]

    def entity_secret(self) -> bytes:
        if not (self.enabled or self._checked_for_entities):
            self.check_key()
            if not (expected := entity_key_fingerprint(key_fingerprints(self._kafka))):
                expected = entity_key_fingerprint(self._publish(FOR_ENTITIES + fingerprint_of(self._load_key())))
            self._require_key(expected or "")
            self._checked_for_entities = True
        return super().entity_secret()

    def partitions_for(self, card_ids: list[str], count: int) -> list[int]:
        """The partition of each card. For a token, that is its number's."""
        return self._kafka.partitions_of(self.partition_keys(card_ids), count)

    def _load_key(self) -> str:
        self.check_key(needed=True)
        key = super()._load_key()
        self.check_key()
        return key

    def _publish(self, fingerprint: str) -> list[str]:
        """Publishes the fingerprint, and returns all of them, since another process may have been quicker."""
        publish_control(self._kafka, [KeyFingerprint(fingerprint)])
        if fingerprint not in (published := key_fingerprints(self._kafka)):
            raise Unreachable(f"An open transaction holds up {self._kafka.topics.control}. Try again.")
        return published

    def _require_key(self, expected: str) -> None:
        if not self.key.read():
            self.key.use_saved(expected)
        if (own := (key := self.key.read()) and fingerprint_of(key)) != expected:
            raise WrongKey(self._mismatch(own, expected))

    def _mismatch(self, own: str | None, expected: str) -> str:
        def describe(fingerprint: str | None) -> str:
            if fingerprint == NOT_TOKENISING:
                return "the setting cards.tokenise = false"
            return f"the card key with the fingerprint {fingerprint}" if fingerprint else "no card key"

        remedy = "Give it the same setting."
        if expected != NOT_TOKENISING:
            remedy = (
                "Give it that key in FRAUDSTREAM_CARDS__KEY. "
                f"One that we made is in fraudstream/keys/{expected}.key, in its user's configuration folder."
            )
            if self.enabled:
                remedy += (
                    " If none of your ids is a card number, and no feature, rule or list names an entity besides the "
                    "card and the merchant, you can instead change the detector to cards.tokenise = false."
                )
        return (
            f"The detector on {self._kafka.topics.control} uses {describe(expected)}, "
            f"and this process has {describe(own)}, so each card or entity would have two histories. {remedy} "
            "To change the detector's key or setting, see `fraudstream adopt-key`."
        )


@lru_cache(maxsize=4)
def checked_tokens(kafka: Transport) -> CheckedTokens:
    """Returns the one instance that a process's roles share, so that the control topic is searched once."""
    return CheckedTokens(kafka)


def key_fingerprints(kafka: Transport) -> list[str]:
    """Reads the key fingerprints on the control topic, oldest first. Any after the first lost a race."""
    present: dict[str, None] = {}
    for message in kafka.read_all(kafka.topics.control):
        if (key := (message.key or b"").decode(errors="replace")).startswith(KeyFingerprint.PREFIX):
            if message.value:
                present[key] = None
            else:
                present.pop(key, None)
    return [key.removeprefix(KeyFingerprint.PREFIX) for key in present]


def entity_key_fingerprint(published: list[str]) -> str | None:
    """Returns the fingerprint of the key under which the detector hashes entities, if it has one."""
    if published[:1] != [NOT_TOKENISING]:
        return next(iter(published), None)
    return next((each.removeprefix(FOR_ENTITIES) for each in published if each.startswith(FOR_ENTITIES)), None)
