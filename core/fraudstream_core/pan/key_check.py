"""One card key for all who share a bus. Its fingerprint is on the control topic, and the first one there counts.

While no card id has been a number, a key that we made is there too. A bank whose other ids only look like numbers has
no reason to give its machines a key, and they must still hide those ids alike.
"""

import logging
import secrets
from functools import lru_cache
from threading import RLock

import pyarrow as pa

from fraudstream_core.control.records import add_control, publish_control, readable_control
from fraudstream_core.kafka.cluster import Kafka
from fraudstream_core.kafka.commits import transaction
from fraudstream_core.pan.card_key import LostKey
from fraudstream_core.pan.card_numbers import holds_number
from fraudstream_core.pan.tokens import NOT_TOKENISING, CardTokens
from fraudstream_schemas.control import KeyFingerprint
from fraudstream_schemas.errors import BadSetting, Unreachable

log = logging.getLogger(__name__)


class WrongKey(BadSetting):
    pass


class CheckedTokens(CardTokens):
    """Makes no token before the bus has agreed to the key."""

    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka.settings.cards, kafka.settings.home)
        self._kafka, self._agreed, self._shared, self._lock = kafka, "", False, RLock()

    def agree(self, needed: bool = False) -> bool:
        """Having no key is a fault only if the bus has one, and it is `needed` here.

        True if the bus's shared key has replaced this machine's, so that a file must be read again.
        """
        with self._lock:
            try:
                own = self.fingerprint()
            except LostKey:
                if not fingerprints(self._kafka).get(self.key.path.stem):
                    raise
                own = None
            if own == self._agreed or not (published := self._published(own)):
                return False
            theirs, shared = next(iter(published.items()))
            replacing = bool(shared and own != theirs and self.enabled and (not own or self.key.shareable))
            if shared and replacing:
                self.key.adopt(shared)
            if (now := self.fingerprint()) == theirs:
                self._agreed, self._shared = theirs, bool(shared)
            elif now or needed:
                raise WrongKey(self._mismatch(now, theirs))
            return replacing and bool(own)

    def homes(self, card_ids: list[str], count: int) -> list[int]:
        """The partition of each card. For a token, that is its number's."""
        return self._kafka.partitions_of(self.partition_keys(card_ids), count)

    def _published(self, own: str | None) -> dict[str, str | None]:
        if not (published := fingerprints(self._kafka)) and own:
            shared = self.key.read() if self.enabled and self.key.shareable else None
            publish_control(self._kafka, [KeyFingerprint(own, shared)])
            if not (published := fingerprints(self._kafka)):
                raise Unreachable(f"An open transaction holds up {self._kafka.topics.control}. Try again.")
        return published

    def _has_key_for(self, texts: pa.Array) -> bool:
        if not self.fingerprint() and holds_number(texts).any():
            self.agree()
        return super()._has_key_for(texts)

    def _first_use(self, for_cards: bool) -> str:
        with self._lock:
            self.agree(needed=True)
            super()._first_use(for_cards)
            self.agree()
            if for_cards and self._shared:
                self._stop_sharing()
            return self.key.read() or ""

    def _stop_sharing(self) -> None:
        """Compaction then deletes the key. The losers of a race go too, or they would come first."""
        losers = [KeyFingerprint(each).key for each in fingerprints(self._kafka) if each != self._agreed]
        with transaction(self._kafka, f"publisher-{secrets.token_hex(6)}") as output:
            output.add(self._kafka.topics.control, [None] * len(losers), losers)
            add_control(output, self._kafka, [KeyFingerprint(self._agreed)])
        self._shared = False
        log.warning(
            "A card_id is a card number, so the card key is no longer shared through %s. "
            "Give any new machine the content of %s in FRAUDSTREAM_CARDS__KEY.",
            self._kafka.topics.control,
            self.key.path,
        )

    def _mismatch(self, own: str | None, theirs: str) -> str:
        def words(fingerprint: str | None) -> str:
            if fingerprint == NOT_TOKENISING:
                return "the setting cards.tokenise = false"
            return f"the card key with the fingerprint {fingerprint}" if fingerprint else "no card key"

        remedy = "Give it the same setting"
        if theirs != NOT_TOKENISING:
            remedy = (
                "Give it that key in FRAUDSTREAM_CARDS__KEY. "
                f"One that we made is in fraudstream/keys/{theirs}.key, in its user's configuration folder"
            )
        return (
            f"The detector on {self._kafka.topics.control} uses {words(theirs)}, and this process has {words(own)}, "
            f"so each card would have two histories. {remedy}. To change the detector's, see `fraudstream adopt-key`."
        )


@lru_cache(maxsize=4)
def checked_tokens(kafka: Kafka) -> CheckedTokens:
    """Shared by a process's roles, so that the control topic is searched once."""
    return CheckedTokens(kafka)


def fingerprints(kafka: Kafka) -> dict[str, str | None]:
    """In the order of their arrival, each with its key if that is shared. Any after the first lost a race."""
    found: dict[str, str | None] = {}
    for message in kafka.read_all(kafka.topics.control):
        if (key := (message.key() or b"").decode(errors="replace")).startswith(KeyFingerprint.PREFIX):
            if isinstance(record := readable_control(message), KeyFingerprint):
                found[record.fingerprint] = record.shared_key
            else:
                found.pop(key.removeprefix(KeyFingerprint.PREFIX), None)
    return found
