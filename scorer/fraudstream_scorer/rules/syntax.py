"""The language of rules, such as `card_count_1h > 5 and amount < 2`."""

from functools import cache
from typing import Any

from lark import Lark, Tree, UnexpectedInput, UnexpectedToken

from fraudstream_schemas.errors import FraudstreamError
from fraudstream_scorer.rules.hashing import HASH

MAX_CONDITION_LENGTH = 1_000
MAX_DEPTH = 50

_GRAMMAR = r"""
?any_of: all_of (_OR all_of)*
?all_of: test (_AND test)*
?test: _NOT test -> negation
    | sum COMPARE sum -> comparison
    | sum [NOT] _IN "[" literal ("," literal)* "]" -> membership
    | sum _IS [NOT] _MISSING -> missing
    | sum (CONTAINS | STARTS_WITH | ENDS_WITH) STRING -> search
    | sum
?sum: product | sum (PLUS | MINUS) product -> arithmetic
?product: atom | product (TIMES | OVER) atom -> arithmetic
?atom: literal | NAME -> name | "(" any_of ")"
?literal: [MINUS] NUMBER -> number | STRING -> text

_OR.2: /or\b/i
_AND.2: /and\b/i
_NOT.2: /not\b/i
NOT.2: /not\b/i
_IN.2: /in\b/i
_IS.2: /is\b/i
_MISSING.2: /missing\b/i
CONTAINS.2: /contains\b/i
STARTS_WITH.2: /starts\s+with\b/i
ENDS_WITH.2: /ends\s+with\b/i
COMPARE: /[<>=!]=|[<>=]/
PLUS: "+"
MINUS: "-"
TIMES: "*"
OVER: "/"
NAME: /attributes\.(\w+|`[^`]+`)|[^\W\d]\w*/
NUMBER: /[0-9]+(\.[0-9]+)?|\.[0-9]+/
STRING: /"[^"]*"|'[^']*'/
%ignore /\s+/
"""
_EXPECTED = {
    "NAME": "a field",
    "NUMBER": "a number",
    "STRING": "text in quotes",
    "COMPARE": "a comparison such as >",
    "_AND": "`and`",
    "_OR": "`or`",
    "_IN": "`in`",
    "_MISSING": "`missing`",
    "LSQB": "[",
    "COMMA": "a comma",
    "RSQB": "]",
    "RPAR": ")",
}


class BadRule(FraudstreamError):
    @classmethod
    def at(cls, condition: str, position: int, message: str) -> "BadRule":
        """Returns an error whose last two lines show the condition around `position`, with a caret under it."""
        start = max(0, position - 50)
        near = "".join(" " if each.isspace() else each for each in condition[start : position + 30])
        return cls(f"At character {position + 1}: {message}\n{near}\n{' ' * (position - start)}^")


def parse(condition: str) -> Tree[Any]:
    # A hash may be longer than the text that was typed.
    if (length := len(HASH.sub("#", condition))) > MAX_CONDITION_LENGTH:
        raise BadRule(f"The condition has {length:,} characters, and the limit is {MAX_CONDITION_LENGTH:,}")
    try:
        tree = _parser().parse(condition)
    except UnexpectedInput as error:
        ended = isinstance(error, UnexpectedToken) and error.token.type == "$END"
        position = len(condition.rstrip()) if ended else error.pos_in_stream or 0
        accepted = error.interactive_parser.accepts()
        *others, last = [words for name, words in _EXPECTED.items() if name in accepted] or ["the end"]
        message = f"expected {', '.join(others)} or {last}" if others else f"expected {last}"
        if not ended and condition[position] in "\"'" and condition.count(condition[position], position) == 1:
            message = "this quote is never closed"
        raise BadRule.at(condition, position, message) from error
    level = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in node.children if isinstance(child, Tree)]
    if level:
        raise BadRule(f"The condition is nested more than {MAX_DEPTH} deep")
    return tree


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, start="any_of", parser="lalr")
