"""A rule may name a card by its number, and is kept with what payments carry in its place."""

import re
from collections.abc import Callable, Iterator

from lark import Token

from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_schemas.columns import TEXT_FIELDS
from fraudstream_scorer.model.inputs import ATTRIBUTE_PREFIX
from fraudstream_scorer.rules.syntax import BadRule, parse

# Gives the form in which payments carry this text of this field.
Stored = Callable[[str, str], str]


def tokenised_condition(condition: str, stored: Stored) -> str:
    """Refuses a test of something that no payment carries, since the rule would only put it on record."""
    if fault := next(filter(None, (_fault(leaves, stored) for leaves in _tests(condition))), None):
        raise BadRule(fault)
    return redacted_condition(condition, stored)


def redacted_condition(condition: str, stored: Stored) -> str:
    """As `stored_condition`, but a test that it refuses has 0 for its numbers."""
    changes: dict[tuple[int, int], str] = {}
    for leaves in _tests(condition):
        field, faulty = next((leaf for leaf in leaves if leaf in TEXT_FIELDS), None), _fault(leaves, stored)
        for leaf in leaves:
            span = leaf.start_pos or 0, leaf.end_pos or 0
            if field and leaf.type == "STRING":
                changes[span] = leaf[0] + stored(str(field), leaf[1:-1]) + leaf[0]
            elif faulty and leaf.type in ("NUMBER", "NAME"):
                changes[span] = "0" if leaf.type == "NUMBER" else re.sub("[0-9]{4,}", "0", leaf)
    for (start, end), text in sorted(changes.items(), reverse=True):
        condition = condition[:start] + text + condition[end:]
    return condition


def tests_leading_digits(condition: str) -> bool:
    return bool(re.search(r"""\bcard_id\s+(?i:starts\s+with)\s*["']\d{4}""", condition))


def _tests(condition: str) -> Iterator[list[Token]]:
    for test in parse(condition).find_pred(lambda node: node.data in ("comparison", "membership", "search", "missing")):
        yield list(test.scan_values(lambda value: isinstance(value, Token)))


def _fault(leaves: list[Token], stored: Stored) -> str | None:
    for leaf in leaves:
        if leaf.startswith(ATTRIBUTE_PREFIX) and is_card_secret(leaf):
            return f"{leaf} is a card's secret, which is dropped as it comes in. Test its result, such as cvv_match."
        if leaf.type in ("NUMBER", "NAME") and stored("category", str(leaf)) != leaf:
            return "A rule can hold a card's number only in quotes, as the value of a field such as card_id."
    return None
