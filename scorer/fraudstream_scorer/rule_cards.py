"""A rule may name a card by its number, and is kept with the token."""

import re
from collections.abc import Callable

from lark import Token

from fraudstream_scorer.rule_syntax import parse


def with_tokens(condition: str, token_of: Callable[[str], str]) -> str:
    """Only what is tested against `card_id` changes: a device's IMEI has a valid check digit too."""
    texts: list[Token] = []
    for test in parse(condition).find_pred(lambda node: node.data in ("comparison", "membership", "search")):
        leaves = list(test.scan_values(lambda value: isinstance(value, Token)))
        if "card_id" in leaves:
            texts += (leaf for leaf in leaves if leaf.type == "STRING")
    for start, end in sorted({(text.start_pos or 0, text.end_pos or 0) for text in texts}, reverse=True):
        condition = condition[: start + 1] + token_of(condition[start + 1 : end - 1]) + condition[end - 1 :]
    return condition


def tests_leading_digits(condition: str) -> bool:
    return bool(re.search(r"""\bcard_id\s+(?i:starts\s+with)\s*["']\d{4}""", condition))
