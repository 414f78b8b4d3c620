"""One card key for all who share a bus. Its fingerprint is on the control topic, and the first one there counts."""

from functools import lru_cache

from fraudstream.bus.control import publish_control
from fraudstream.bus.kafka import Kafka
from fraudstream_schemas.control import KeyFingerprint
from fraudstream_schemas.errors import BadSetting, Unreachable
from fraudstream_schemas.tokens import NOT_TOKENISING, CardTokens


class WrongKey(BadSetting):
    pass


class BusTokens(CardTokens):
    """Makes no token before the bus has agreed to the key."""

    def __init__(self, kafka: Kafka) -> None:
        super().__init__(kafka.settings.cards, kafka.settings.home)
        self._kafka, self._agreed = kafka, ""

    def agree(self, needed: bool = False) -> None:
        """Having no key is a fault only if the bus has one, and it is `needed` here."""
        own = self.fingerprint()
        if own == self._agreed or not (own or needed):
            return
        if own and not (published := fingerprints(self._kafka)):
            publish_control(self._kafka, [KeyFingerprint(own)])
            if not (published := fingerprints(self._kafka)):
                raise Unreachable(f"An open transaction holds up {self._kafka.topics.control}. Try again.")
        elif not own and not (published := fingerprints(self._kafka)):
            return
        if own != published[0]:
            raise WrongKey(self._mismatch(own, published[0]))
        self._agreed = published[0]

    def homes(self, card_ids: list[str], count: int) -> list[int]:
        """The partition of each card. For a token, that is its number's."""
        return self._kafka.partitions_of(self.partition_keys(card_ids), count)

    def _first_use(self) -> str:
        self.agree(needed=True)
        secret = super()._first_use()
        self.agree()
        return secret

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
def tokens_on(kafka: Kafka) -> BusTokens:
    """Shared by a process's roles, so that the control topic is searched once."""
    return BusTokens(kafka)


def fingerprints(kafka: Kafka) -> list[str]:
    """In the order of their arrival. Any after the first lost a race."""
    found: dict[str, bool] = {}
    for message in kafka.read_all(kafka.topics.control):
        if (key := (message.key() or b"").decode(errors="replace")).startswith(KeyFingerprint.PREFIX):
            fingerprint = key.removeprefix(KeyFingerprint.PREFIX)
            if message.value():
                found[fingerprint] = True
            else:
                found.pop(fingerprint, None)
    return list(found)
