"""Validates and tokenises the values that users type into lists, rules and searches, which may be card numbers."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import card_pattern, looks_like_a_card, redacted
from fraudstream_core.pan.masking import STARS
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX
from fraudstream_scorer.rules.card_numbers import tests_leading_digits, tokenised_condition

# A token, with at most an id's prefix before it and a card's sequence number after it.
_ONE_CARD = r"^[\w:-]*tok_[a-z]{32}_[0-9]{4}([ #/:_-]?[0-9]{1,3})?$"
_SEVERAL_CELLS = r"[\t,;|]"
_ROUNDED_BY_SPREADSHEET = r"^[2-6][.,][0-9]+[Ee]\+1[1-8]$"


class SuspectedCardNumber(RequestError):
    """A value looks like a mistyped card number. The user can send it again with `not_card_numbers`."""


def stored_values(field: str, values: pa.Array, tokens: CardTokens, not_card_numbers: bool, where: str) -> pa.Array:
    """Returns the values tokenised as payments are, and rejects one that would match nothing or leak a card number.

    The error's message begins with `where`, in which {} stands for the value's position from 1.
    """
    if not tokens.enabled:
        return values
    stored = tokens.tokenise_column(field, values)
    has_number = pc.not_equal(stored, values)

    def reject(is_bad: pa.Array, problem: str, error: type[RequestError] = RequestError) -> None:
        if is_bad.true_count:
            raise error(f"{where.format(pc.index(is_bad, True).as_py() + 1)} {problem}")

    if not (field.endswith("_id") or field.startswith(ATTRIBUTE_PREFIX)):
        reject(has_number, "holds a card's number. Give that as the text of card_id, merchant_id or device_id.")
    if has_number.true_count:
        has_more = pc.and_(has_number, _has_extra_text(field, stored))
        reject(has_more, "holds a card's number and more. Give each by itself.")
    if field.endswith("_id"):
        reject(pc.match_substring(values, STARS), "holds a masked number, which matches nothing. Type it again.")
        reject(pc.match_substring_regex(values, _ROUNDED_BY_SPREADSHEET), "is a number that a spreadsheet has rounded.")
    if not not_card_numbers:
        problem = (
            "looks like a card's number, but its check digit is wrong. Correct it. "
            "If it is an id of another kind, tick Not card numbers, or pass --not-card-numbers."
        )
        reject(pc.match_substring_regex(stored, card_pattern(field)), problem, SuspectedCardNumber)
    return stored


def checked_condition(condition: str, tokens: CardTokens, not_card_numbers: bool) -> str:
    """Returns the rule's condition with each of its texts passed through `stored_values`."""

    def stored(field: str, text: str) -> str:
        values = pa.array([text], pa.string())
        return stored_values(field, values, tokens, not_card_numbers, "A value of the rule")[0].as_py()

    if tests_leading_digits(condition) and tokens.makes_tokens():
        raise RequestError("A card's token keeps only its last four digits. Test bin, the issuer's prefix.")
    return tokenised_condition(condition, stored)


def safe_search_text(text: str, tokens: CardTokens, is_stored: Callable[[str], bool]) -> str:
    """Returns a search with card numbers tokenised or masked, so that it is safe in a page and in a URL."""
    if (as_card := tokens.search_text(text)) == text and not (tokens.enabled and looks_like_a_card(text, "card_id")):
        return text
    # Text that is stored exactly as it was typed is an id of another kind, not a card number.
    found = next(filter(is_stored, (as_card, tokens.search_text(text, "merchant_id"), text)), None)
    return found or redacted(as_card, tokens, "card_id")


def _has_extra_text(field: str, stored: pa.Array) -> pa.Array:
    if field == "card_id":
        return pc.invert(pc.match_substring_regex(stored, _ONE_CARD))
    return pc.match_substring_regex(stored, _SEVERAL_CELLS)
