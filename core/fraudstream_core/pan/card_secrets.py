"""Tells by its name whether a field holds what nobody may store: a security code, a PIN or a magnetic stripe."""

import re
import unicodedata
from functools import lru_cache

_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
# A file's header may have lost its capitals, so the short names are also known with these words joined on.
_QUALIFIER = (
    "card|cardholder|online|offline|encrypted|enc|clear|plain|raw|secret|auth|txn|user|customer|new|old|atm|debit"
    "|entered|amex"
)
_SECRET = (
    r"(?:cvv|cvc|ccv|cavv|security_?(?:code|number|digits)|card_?sec_?code|mag(?:netic)?_?stripe"
    r"|(?:card|pin)_?(?:verification|validation|security|identification)_?(?:value|code|number|num|data|digits)"
    r"|personal_?identification_?number|verification_?value|track_?(?:[123]|one|two|data)(?:_?equivalent)?"
    rf"|(?:^|_|{_QUALIFIER})(?:[mt]?pin|cvn|csc|cvd|cve|cv_?(?:2|code|number)|cav|cid|4dbc|pvv|card_?code))_?[0-4]?"
    r"(?:_?(?:value|val|code|number|num|no|data|digits|block|offset"
    r"|raw|text|str|string|int|field|plain|clear|enc|encrypted|hash))*"
)
_NAMES_IT = re.compile(f"{_SECRET}$")
_MAY_NAME_IT = re.compile(
    f"{_SECRET}(?:_?(?:entered|provided|supplied|given|submitted|input|sent|used|confirm|confirmation))?$"
    "|(?:^|card_?)(?:sec_?code|verification(?:_?code)?)$"
)
_ASKS_ABOUT_IT = re.compile(
    r"(?:^|_)(?:has|is|no|with|without|and|by|use[ds]?|needs|requires|missing|wrong|bad|incorrect|(?:in)?valid"
    r"|(?:mis)?match|checks?|results?|avs|chip|cvm|mode|method)_(?:[a-z]+_)?"
    r"(?:cv|cc|csc|pin|sec|track)[a-z]*_?[12]?(?:_code|_data)?$|^(?:has|no)cv[vc]2?$|stripe$"
)
# A count, a time, or an Indian postcode, which is called a PIN code.
_NAMES_ANOTHER_THING = re.compile(
    r"(?:^|_)(?:(?:n|num|count|failed|since)_(?:wrong_|bad_|invalid_|incorrect_|last_)?(?:pin|cv[vc]2?)"
    r"|(?:postal|zip|address|area|billing|shipping|delivery|merchant|home)_?pin_?code)$"
)


@lru_cache(maxsize=4096)
def is_card_secret(name: str) -> bool:
    """True of `auth.pin` and `cvv_code`. A result, such as `cvv_match` or `has_pin`, is no secret."""
    words = _words(name)
    return may_be_card_secret(name) and bool(_NAMES_IT.search(words)) and not _ASKS_ABOUT_IT.search(words)


@lru_cache(maxsize=4096)
def may_be_card_secret(name: str) -> bool:
    """Also true of a name such as `cvv_entered`, whose value is the code itself unless it is a yes or a no."""
    words = _words(name)
    return bool(_MAY_NAME_IT.search(words)) and not _NAMES_ANOTHER_THING.search(words)


def _words(name: str) -> str:
    # Only the end of a name counts, which also bounds the time of a search.
    return _BETWEEN_WORDS.sub("_", unicodedata.normalize("NFKC", name[-80:])).lower().strip("_")
