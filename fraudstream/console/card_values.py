"""Values that a person gives for a list, a rule or a search, where a card's number may be mistyped or misplaced."""

from collections.abc import Callable

import pyarrow as pa
import pyarrow.compute as pc

from fraudstream.console.errors import RequestError
from fraudstream.console.redaction import card_pattern, looks_like_a_card, redacted
from fraudstream_core.pan.masking import STARS
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_scorer.rules.card_numbers import tests_leading_digits, tokenised_condition

# A token, with at most an id's prefix before it and a card's sequence number after it.
_ONE_CARD = r"^[\w:-]*tok_[a-z]{32}_[0-9]{4}([ #/:_-]?[0-9]{1,3})?$"
_SEVERAL_CELLS = r"[\t,;|]"
_ROUNDED = r"^[2-6][.,][0-9]+[Ee]\+1[1-8]$"


class SuspectedCardNumber(RequestError):
    """Its author can vouch that the value is an id of another kind."""


def stored_values(field: str, values: pa.Array, tokens: CardTokens, not_card_numbers: bool, place: str) -> pa.Array:
    """The values as payments carry them. One that would match nothing, or keep a number in clear, is refused.

    The refusal begins with `place`, in which {} stands for the value's position from 1.
    """
    if not tokens.enabled:
        return values
    stored = tokens.texts(field, values)
    numbered = pc.not_equal(stored, values)

    def refuse(faulty: pa.Array, fault: str, kind: type[RequestError] = RequestError) -> None:
        if faulty.true_count:
            raise kind(f"{place.format(pc.index(faulty, True).as_py() + 1)} {fault}")

    if not field.endswith("_id"):
        refuse(numbered, "holds a card's number. Give that as the text of card_id, merchant_id or device_id.")
    if numbered.true_count:
        refuse(pc.and_(numbered, _holds_more(field, stored)), "holds a card's number and more. Give each by itself.")
    if field.endswith("_id"):
        refuse(pc.match_substring(values, STARS), "holds a masked number, which matches nothing. Type it again.")
        refuse(pc.match_substring_regex(values, _ROUNDED), "is a number that a spreadsheet has rounded.")
    if not not_card_numbers:
        fault = (
            "looks like a card's number, but its check digit is wrong. Correct it. "
            "If it is an id of another kind, tick Not card numbers, or pass --not-card-numbers."
        )
        refuse(pc.match_substring_regex(stored, card_pattern(field)), fault, SuspectedCardNumber)
    return stored


def checked_condition(condition: str, tokens: CardTokens, not_card_numbers: bool) -> str:
    """A rule's condition as it is stored. Each of its values must pass as a list's would."""

    def stored(field: str, text: str) -> str:
        return stored_values(field, pa.array([text], pa.string()), tokens, not_card_numbers, "A value of the rule")[
            0
        ].as_py()

    if tests_leading_digits(condition) and tokens.makes_tokens():
        raise RequestError("A card's token keeps only its last four digits. Send the issuer's prefix as an attribute.")
    return tokenised_condition(condition, stored)


def redacted_lines(lines: list[str], field: str, tokens: CardTokens) -> str:
    """Refused lines for their box, with tokens where those will do. A line that is not mended is refused again."""
    given = pa.array(lines, pa.string())
    stored = tokens.lookup_values(field, given)
    return redacted("\n".join(pc.if_else(_holds_more(field, stored), given, stored).to_pylist()), tokens, field)


def safe_search_text(words: str, tokens: CardTokens, on_file: Callable[[str], bool]) -> str:
    """The words as they are stored, which is safe to show and to put in an address."""
    if (as_card := tokens.sought(words)) == words and not (tokens.enabled and looks_like_a_card(words, "card_id")):
        return words
    # What is on file as it was typed is an id of another kind.
    found = next(filter(on_file, (as_card, tokens.sought(words, "merchant_id"), words)), None)
    return found or redacted(as_card, tokens, "card_id")


def _holds_more(field: str, stored: pa.Array) -> pa.Array:
    if field == "card_id":
        return pc.invert(pc.match_substring_regex(stored, _ONE_CARD))
    return pc.match_substring_regex(stored, _SEVERAL_CELLS)
