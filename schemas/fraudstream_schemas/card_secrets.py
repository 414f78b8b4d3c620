"""Tells by its name whether a field holds what nobody may store: a security code, a PIN or a magnetic stripe."""

import re
import unicodedata
from functools import lru_cache

_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# A file's header may have lost its capitals, so the short names are also known with these words joined on.
_QUALIFIER = (
    "card|cardholder|online|offline|encrypted|enc|clear|plain|auth|user|customer|new|old|atm|debit|entered|amex"
)
_SECRET = (
    r"(?:cvv|cvc|ccv|cavv|security_?(?:code|number|digits)|card_?sec_?code|mag(?:netic)?_?stripe"
    r"|(?:card|pin)_?(?:verification|validation|security|identification)_?(?:value|code|number|data|digits)"
    r"|verification_?value|track_?(?:[123]|one|two|data)(?:_?equivalent)?"
    rf"|(?:^|_|{_QUALIFIER})(?:[mt]?pin|cvn|csc|cvd|cve|cv_?2|cav|cid|pvv|card_?code))_?[1-4]?"
    r"(?:_?(?:value|val|code|number|num|no|data|digits|block|offset|raw|text|plain|clear|enc|encrypted|hash))*"
)
_NAMES_IT = re.compile(f"{_SECRET}$")
_MAY_NAME_IT = re.compile(f"{_SECRET}(?:_?(?:entered|provided|supplied|given|submitted|input|sent|used))?$")
_ASKS_ABOUT_IT = re.compile(
    r"(?:^|_)(?:has|is|no|with|without|and|used|uses|wrong|bad|(?:in)?valid|match|checks?|results?)_(?:[a-z]+_)?"
    r"(?:cv|cc|csc|pin|sec)[a-z]*_?2?(?:_code)?$|^(?:has|no)cv[vc]2?$"
)


@lru_cache(maxsize=4096)
def is_card_secret(name: str) -> bool:
    """True of `auth.pin` and `cvv_code`. A result, such as `cvv_match` or `has_pin`, is no secret."""
    words = _words(name)
    return bool(_NAMES_IT.search(words)) and not _ASKS_ABOUT_IT.search(words)


@lru_cache(maxsize=4096)
def may_be_card_secret(name: str) -> bool:
    """Also true of a name such as `cvv_entered`, whose value is the code itself unless it is a yes or a no."""
    return bool(_MAY_NAME_IT.search(_words(name)))


def _words(name: str) -> str:
    # Only the end of a name counts, which also bounds the time of a search.
    return _BETWEEN_WORDS.sub("_", unicodedata.normalize("NFKC", name[-80:])).lower().strip("_")
