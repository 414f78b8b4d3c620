"""Removes card numbers and security codes from the text and alerts that the console stores."""

import re

import msgspec
import pyarrow as pa

from fraudstream_core.pan.card_numbers import holds_number
from fraudstream_core.pan.card_secrets import is_card_secret, may_be_card_secret
from fraudstream_core.pan.masking import starred
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, ATTRIBUTES, TEXT_FIELDS, TRANSACTIONS, batch_with_nulls
from fraudstream_schemas.drift import DriftReport
from fraudstream_schemas.events import Alert, Reason

_GAP = "[ .\N{NO-BREAK SPACE}_/-]"
_GROUPED = f"[2-6][0-9]{{3}}(({_GAP}[0-9]{{4}}){{2}}{_GAP}[0-9]{{3,5}}|{_GAP}[0-9]{{6}}{_GAP}[0-9]{{4,5}})"
_FIRST_DIGITS = "(2[2-7]|[3-6][0-9])"
# As a card's id, a number may also have lost or gained a digit. Elsewhere those lengths are an IMEI's or a merchant's.
_LIKE_A_CARD_ID, _LIKE_A_CARD = (
    f"(^|[^0-9A-Za-z])({run}|{_GROUPED})([^0-9A-Za-z]|[Ff]*$)"
    for run in (f"{_FIRST_DIGITS}[0-9]{{12,15}}", f"{_FIRST_DIGITS}[0-9]{{14}}|3[47][0-9]{{13}}")
)
_LONG_ID = re.compile("[0-9]{12,}")
_MANY_DIGITS = re.compile(r"(?:\d\D{0,3}){12}")
_ATTRIBUTE_REASON = re.compile(r"(.+) is (-?\d+(?:\.\d+)?(?:e[-+]\d+)?)(?: \(approximate\))?")
_TEXT_COLUMNS = ("transaction_id", *TEXT_FIELDS)


def card_pattern(field: str) -> str:
    """Returns a regex for what looks like a card number in a value of this field, whatever its check digit."""
    return _LIKE_A_CARD_ID if field == "card_id" else _LIKE_A_CARD


def looks_like_a_card(text: str, field: str) -> bool:
    return bool(re.search(card_pattern(field), text))


def redacted(text: str, tokens: CardTokens, field: str = "") -> str:
    """Masks card numbers as `tokens.masked` does, but keeps long ids that look nothing like one, such as an IMEI.

    In a value of card_id, or in a text that names that field, any number with a valid check digit is masked.
    """
    if not tokens.enabled:
        return text
    field, kept, start = "card_id" if "card_id" in text else field, "", 0
    for run in _LONG_ID.finditer(text) if field != "card_id" else ():
        if not looks_like_a_card(run[0], field) and not holds_number(pa.array([run[0]]))[0]:
            kept, start = kept + tokens.masked(text[start : run.start()]) + run[0], run.end()
    rest = kept + tokens.masked(text[start:])
    return _LONG_ID.sub(lambda run: starred(run[0]) if looks_like_a_card(run[0], field) else run[0], rest)


def redacted_reason_text(text: str, tokens: CardTokens) -> str:
    if (match := _ATTRIBUTE_REASON.fullmatch(text)) and _is_secret(match[1], float(match[2])):
        return f"{match[1]} is hidden"
    return redacted(text, tokens) if text.startswith("rule ") or _MANY_DIGITS.search(text) else text


def redacted_report(report: DriftReport, tokens: CardTokens) -> DriftReport:
    """Redacts the report's detail, which may name a merchant."""
    return msgspec.structs.replace(report, detail=redacted(report.detail, tokens))


def redacted_alerts(alerts: list[Alert], tokens: CardTokens) -> list[Alert]:
    """Redacts the alerts as a worker would. Those that an older release wrote may hold card data in clear."""
    payments = [alert.transaction for alert in alerts]
    columns = {name: pa.array([getattr(each, name) for each in payments], pa.string()) for name in _TEXT_COLUMNS}
    attributes = pa.array([_map_entries(each.attributes) if each.attributes else None for each in payments], ATTRIBUTES)
    before = batch_with_nulls(TRANSACTIONS, columns | {"attributes": attributes})
    after, safe = tokens.tokenise(before), []
    changes = {name: after[name].to_pylist() for name in _TEXT_COLUMNS if not after[name].equals(before[name])}
    if not after["attributes"].equals(before["attributes"]):
        changes["attributes"] = [dict(each) if each else None for each in after["attributes"].to_pylist()]
    for row, alert in enumerate(alerts):
        changed = {name: values[row] for name, values in changes.items()}
        ids = {name: changed[name] for name in ("transaction_id", "card_id") if name in changed}
        payment = msgspec.structs.replace(alert.transaction, **changed)
        reasons = [_redacted_reason(reason, tokens) for reason in alert.reasons]
        safe.append(msgspec.structs.replace(alert, **ids, transaction=payment, reasons=reasons))
    return safe


def _map_entries(attributes: dict[str, float | bool | None]) -> list[tuple[str, float | None]]:
    return [(name, None if value is None else float(value)) for name, value in attributes.items()]


def _redacted_reason(reason: Reason, tokens: CardTokens) -> Reason:
    if (text := redacted_reason_text(reason.text, tokens)) == reason.text:
        return reason
    value = None if reason.feature.startswith(ATTRIBUTE_PREFIX) else reason.value
    return Reason(redacted(reason.feature, tokens), value, reason.contribution, text)


def _is_secret(name: str, value: float) -> bool:
    return is_card_secret(name) or (may_be_card_secret(name) and abs(value) > 1)
