"""Finds what a search names exactly: a card or another entity, a payment, or a case by its number."""

import re
from typing import NamedTuple
from urllib.parse import urlencode

import pyarrow as pa
from sqlalchemy import Connection, select

from fraudstream.console.cases import queries
from fraudstream.console.context import Console
from fraudstream.console.db.tables import cases
from fraudstream.console.entities.archived_rows import PAYMENT
from fraudstream.console.entities.payments import find_payments
from fraudstream_aggregator.features.entities import CARD, SEPARATOR, Entity, normalised
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX, TEXT_FIELDS


class Match(NamedTuple):
    kind: str
    value: str
    address: str


def entity_address(kind: str, value: str) -> str:
    # The value is in the query, since an id may hold a slash or be "..".
    return f"/entities/{kind}?{urlencode({'id': value})}"


def stored_forms(entity: Entity, typed: str, tokens: CardTokens) -> list[str]:
    """Returns the forms in which a typed value may be stored, the most likely first."""
    if entity == PAYMENT:
        return tokens.stored_ids(typed)
    if len(parts := typed.split(SEPARATOR, len(entity.fields) - 1)) < len(entity.fields):
        return []
    stored = []
    for field, part in zip(entity.fields, parts, strict=True):
        name = field if field in TEXT_FIELDS else ATTRIBUTE_PREFIX + field
        stored.append(normalised(field, tokens.lookup_values(name, pa.array([part])))[0].as_py() or "")
    return [SEPARATOR.join(stored)]


def stored_value(console: Console, connection: Connection, entity: Entity, typed: str) -> str | None:
    """Returns the value as it is stored, or None if no payment has it."""
    for value in stored_forms(entity, typed, console.tokens):
        if len(find_payments(console, connection, entity, value, 1).rows):
            return value
        if entity == CARD and console.card_history.read(value):
            return value
    return None


def exact_matches(console: Console, connection: Connection, typed: str) -> list[Match]:
    """Returns what has this very id. A payment with an alert leads to that alert in its case."""
    matches = []
    for kind, entity in console.lookup.entities().items():
        if value := stored_value(console, connection, entity, typed):
            stored = queries.alerts_by_transaction(connection, [value]).get(value) if entity == PAYMENT else None
            address = f"/cases/{stored.case_id}?alert={stored.id}" if stored else entity_address(kind, value)
            matches.append(Match(kind, value, address))
    if number := re.fullmatch(r"(?i)(?:case\s*|#)?([0-9]{1,15})", typed):
        found = connection.scalars(select(cases.c.id).where(cases.c.id == int(number[1])))
        matches += [Match("case", str(case_id), f"/cases/{case_id}") for case_id in found]
    return matches
