"""Masks card numbers and security codes in free text, such as logs and dead letters. This needs no key."""

import base64
import re

from fraudstream_core.pan.card_schemes import passes_luhn
from fraudstream_core.pan.card_secrets import may_be_card_secret

STARS = 12 * "*"

_GAP = r"(?: - |[ \t\xa0\u2000-\u2015\u202f._/+-])"
# What follows the number on a magnetic stripe: the holder's name on track 1, then the expiry and the issuer's codes.
_TRACK = r"(?:(?:[=Dd]|\^[^^\n]{0,40}\^)\d{4,})?"
_IN_PROSE = re.compile(rf"(?<!\d)(\d{{12,}}|\d{{4}}(?:{_GAP}\d{{4,6}}){{2}}(?:{_GAP}\d{{1,4}}){{0,2}})(?!\d){_TRACK}")
_IN_ODD_GROUPS = re.compile(
    r"(?<![\d.])(?!\d+\.\d+(?![\d.]))(?:[3-6]|2(?= ?[2-7]))"
    r"(?:(?: - |[\s,|*·._/+\u2010-\u2015-]| {2,3})?\d){14,15}(?!\d)"
)
_AFTER_EXPIRY = re.compile(r"(\*{12}\d{4}[\s,;:|/]{1,3}[01]\d[/|:-]?(?:20)?\d\d[\s,;:|/]{1,3})\d{3,4}(?![.,]?\d)")
_ISSUED = re.compile(r"3[47]\d{13}|(?:2[2-7]|[3-6]\d)\d{14}")
_NAMED_DIGITS = re.compile(r"""((?:\s(?:is|was|of|in))?[\s"':=#()[-]{0,6})(?<!\d)\d{3,6}(?!\d)""")

# Between the digits may be punctuation, or an escape for it. Commas, colons and quotes end a number.
_ESCAPE = r"%[0-9A-Fa-f]{2}|\\u[0-9A-Fa-f]{4}|\\[nrt]"
_IN_A_RECORD = re.compile(rf"\d(?:(?:{_ESCAPE}|[^\w,:\"%\\]|_)*+\d){{11,}}")
_MORE_THAN_A_NUMBER = re.compile(r"\d{20,}.*|\d{15,}\D.*|(?:\d{4}[ -]){4}.*|\d{4}[ -]\d{6}[ -]\d{5}\D.*", re.DOTALL)
_ESCAPED_DIGIT = re.compile(r"(?:\\u003|%3)([0-9])")
_FRACTION = re.compile(r"\d{1,6}\.(\d+)")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{10,}")
_NAME = re.compile(r"""(?<![\w.-])([\w.-]++(?: [\w.-]++){0,3})(?:\\?["'`])?\s*+[:=>]\s*+(?:\\?["'])?""")
_VALUE = re.compile(r"""\{[^{}]*|\[[^\]]*|[^"'\\,&<}\n]+""")
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f]")
_AS_CHARACTERS, _AS_NIBBLES = re.compile(rb"\d(?:[ -]?\d){11}"), re.compile(r"[2-6]\d{14}")


def masked(text: str) -> str:
    """Writes each card number as `************1111`. An id that no card scheme could issue stays readable."""

    def mask_run(match: re.Match[str]) -> str:
        run = match[1]
        start = not match.string.endswith("0.", 0, match.start()) and _ISSUED.match(run.lstrip("0"))
        # A scheme's prefix and length are enough: with a wrong check digit, it is one typo away from a number.
        issued = start and (start[0] == run or passes_luhn(start[0]))
        return match[0] if run.isdecimal() and len(run) < 20 and not (issued or passes_luhn(run)) else starred(run)

    def mask_if_valid(match: re.Match[str]) -> str:
        return starred(match[0]) if passes_luhn(re.sub(r"\D", "", match[0])) else match[0]

    text = _IN_ODD_GROUPS.sub(mask_if_valid, _IN_PROSE.sub(mask_run, text))
    return _NAMED_DIGITS.sub(_mask_if_secret, _AFTER_EXPIRY.sub(r"\1***", text))


def masked_record(record: bytes) -> bytes | None:
    """Masks every run of twelve digits in a record that may be malformed, whatever its check digit.

    Returns None for a record that is not text, since a number can be packed into bytes in any number of ways.
    """
    try:
        text = record.decode()
    except UnicodeDecodeError:
        return None
    if _NOT_TEXT.search(text):
        return None
    text = _IN_A_RECORD.sub(_mask_unless_fraction, _ESCAPED_DIGIT.sub(r"\1", text))
    return _BASE64.sub(_mask_base64, _AFTER_EXPIRY.sub(r"\1***", without_secrets(text))).encode()


def without_secrets(text: str) -> str:
    """Hides the value of each field that is named like a PIN, a security code or a track, and prose like `CVV 737`."""
    kept, at = list[str](), 0
    for name in _NAME.finditer(text):
        if name.start() >= at and may_be_card_secret(name[1]) and (value := _VALUE.match(text, name.end())):
            kept += text[at : name.end()], STARS
            at = value.end()
    return _NAMED_DIGITS.sub(_mask_if_secret, "".join(kept) + text[at:])


def _mask_if_secret(match: re.Match[str]) -> str:
    name = match.string[max(0, match.start() - 40) : match.start()]
    return f"{match[1]}***" if may_be_card_secret(name) else match[0]


def starred(run: str) -> str:
    return STARS + re.sub(rf"{_ESCAPE}|\D", "", run)[-4:]


def _mask_unless_fraction(match: re.Match[str]) -> str:
    fraction = _FRACTION.fullmatch(match[0])
    exponent = match.string[match.end() : match.end() + 1] in ("e", "E")
    if not fraction or exponent or len(fraction[1]) >= 20 or (len(fraction[1]) >= 12 and passes_luhn(fraction[1])):
        # After a number may come its expiry and its security code, which must not be kept as the last four digits.
        return STARS if _MORE_THAN_A_NUMBER.fullmatch(match[0]) else starred(match[0])
    return match[0]


def _mask_base64(match: re.Match[str]) -> str:
    word = match[0]
    decodings = [base64.b64decode(word[start:] + "AAA"[: -len(word[start:]) % 4]) for start in range(4)]
    has_number = any(_AS_CHARACTERS.search(data) or _AS_NIBBLES.search(data.hex()) for data in decodings)
    # Debezium writes a numeric column as a big-endian integer.
    integer = str(int.from_bytes(decodings[0][: 3 * len(word) // 4])) if len(word) <= 12 else ""
    return STARS if has_number or (_ISSUED.fullmatch(integer) and passes_luhn(integer)) else word
