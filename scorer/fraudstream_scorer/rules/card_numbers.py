"""Replaces card numbers in a rule's condition with their tokens, so that no number is stored."""

import re
from collections.abc import Callable, Iterator

from lark import Token

from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TEXT_FIELDS
from fraudstream_scorer.rules.syntax import BadRule, parse

# Takes a field name and a value, and returns the value with any card number in it replaced by its token.
Tokeniser = Callable[[str, str], str]


def tokenised_condition(condition: str, tokenise: Tokeniser) -> str:
    """Tokenises the quoted card numbers. Raises `BadRule` for an unquoted one, or a test of a card's secret."""
    if why := next(filter(None, (_why_refused(leaves, tokenise) for leaves in _tests(condition))), None):
        raise BadRule(why)
    return redacted_condition(condition, tokenise)


def redacted_condition(condition: str, tokenise: Tokeniser) -> str:
    """Tokenises the quoted card numbers, and puts 0 for the numbers in tests that `tokenised_condition` refuses."""
    changes: dict[tuple[int, int], str] = {}
    for leaves in _tests(condition):
        field, refused = next((leaf for leaf in leaves if leaf in TEXT_FIELDS), None), _why_refused(leaves, tokenise)
        for leaf in leaves:
            span = leaf.start_pos or 0, leaf.end_pos or 0
            if field and leaf.type == "STRING":
                changes[span] = leaf[0] + tokenise(str(field), leaf[1:-1]) + leaf[0]
            elif refused and leaf.type in ("NUMBER", "NAME"):
                changes[span] = "0" if leaf.type == "NUMBER" else re.sub("[0-9]{4,}", "0", leaf)
    for (start, end), text in sorted(changes.items(), reverse=True):
        condition = condition[:start] + text + condition[end:]
    return condition


def tests_leading_digits(condition: str) -> bool:
    """Returns whether the condition tests the first digits of a card number, which a token does not keep."""
    return bool(re.search(r"""\bcard(_id)?\s+(?i:starts\s+with)\s*["']\d{4}""", condition))


def _tests(condition: str) -> Iterator[list[Token]]:
    for test in parse(condition).find_pred(lambda node: node.data in ("comparison", "membership", "search", "missing")):
        yield list(test.scan_values(lambda value: isinstance(value, Token)))


def _why_refused(leaves: list[Token], tokenise: Tokeniser) -> str | None:
    for leaf in leaves:
        if leaf.startswith(ATTRIBUTE_PREFIX) and is_card_secret(leaf):
            return f"{leaf} is a card's secret, which is dropped as it comes in. Test its result, such as cvv_match."
        if leaf.type in ("NUMBER", "NAME") and tokenise("category", str(leaf)) != leaf:
            return "A rule can hold a card's number only in quotes, as the value of a field such as card_id."
    return None
