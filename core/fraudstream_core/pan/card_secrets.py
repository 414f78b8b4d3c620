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
_SECRET_NAME = re.compile(f"{_SECRET}$")
_POSSIBLE_SECRET_NAME = re.compile(
    f"{_SECRET}(?:_?(?:entered|provided|supplied|given|submitted|input|sent|used|confirm|confirmation))?$"
    "|(?:^|card_?)(?:sec_?code|verification(?:_?code)?)$"
)
_CHECK_RESULT_NAME = re.compile(
    r"(?:^|_)(?:has|is|no|with|without|and|by|use[ds]?|needs|requires|missing|wrong|bad|incorrect|(?:in)?valid"
    r"|(?:mis)?match|checks?|results?|avs|chip|cvm|mode|method)_(?:[a-z]+_)?"
    r"(?:cv|cc|csc|pin|sec|track)[a-z]*_?[12]?(?:_code|_data)?$|^(?:has|no)cv[vc]2?$|stripe$"
)
# A count, a time, or an Indian postcode, which is called a PIN code.
_UNRELATED_NAME = re.compile(
    r"(?:^|_)(?:(?:n|num|count|failed|since)_(?:wrong_|bad_|invalid_|incorrect_|last_)?(?:pin|cv[vc]2?)"
    r"|(?:postal|zip|address|area|billing|shipping|delivery|merchant|home)_?pin_?code)$"
)


@lru_cache(maxsize=4096)
def is_card_secret(name: str) -> bool:
    """Whether the field holds a secret, as `auth.pin` and `cvv_code` do, and `cvv_match` and `has_pin` do not."""
    snake = _snake_case(name)
    return may_be_card_secret(name) and bool(_SECRET_NAME.search(snake)) and not _CHECK_RESULT_NAME.search(snake)


@lru_cache(maxsize=4096)
def may_be_card_secret(name: str) -> bool:
    """Whether the field may hold a secret. One such as `cvv_entered` does, unless its value is a yes or a no."""
    snake = _snake_case(name)
    return bool(_POSSIBLE_SECRET_NAME.search(snake)) and not _UNRELATED_NAME.search(snake)


def _snake_case(name: str) -> str:
    # Only the end of a name counts, which also bounds the time of a search.
    return _BETWEEN_WORDS.sub("_", unicodedata.normalize("NFKC", name[-80:])).lower().strip("_")
