"""An uploaded file's first rows, and what each column is read as."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fraudstream.console.redaction import redacted
from fraudstream.console.uploads.choices import IGNORED
from fraudstream_core.mapping.cells import as_text
from fraudstream_core.mapping.composite import date_columns
from fraudstream_core.mapping.layouts import REQUIRED, Layout, has_columns, is_position, match_columns, name_key
from fraudstream_core.mapping.source import Source
from fraudstream_core.pan.card_secrets import is_card_secret
from fraudstream_core.pan.tokens import CardTokens
from fraudstream_producer.files.config import FileFormat
from fraudstream_schemas.columns import ATTRIBUTE_PREFIX

FIRST_ROWS = 5
_DATE, _CLOCK = r"\d{1,4}[./-]\d{1,2}[./-]\d{1,4}", r"\d{1,2}:\d\d"
# For a file whose names the reader does not know: a field, and a pattern for its column's name and for its values.
_GUESSES = (
    ("event_time", "", f"^{_DATE}"),
    ("time_of_day", "", f"^{_CLOCK}"),
    ("amount", "amount|betrag|umsatz|montant|import[eo]|bedrag|valor|total|sum|cent", r"\d"),
    ("amount", "", r"^\D{0,4}[\d.,' ]*\d[.,]\d\d\D{0,4}$"),
    ("card_id", "(card|kart|cart|tarjeta|kaart)(?!.*(typ|art$|holder|inhaber))", r"\d"),
    ("merchant_id", "h(ä|ae)ndler|empf(ä|ae)nger|comm?er[cç]|payee", ""),
)


@dataclass(frozen=True)
class Column:
    """`values` are its first, without card numbers. `role` is a field, `IGNORED`, or empty for any other column."""

    header: str
    values: list[str]
    role: str
    remark: str


def first_values(source: Source) -> list[list[str]]:
    """Returns each column's first values as they are written."""
    block = next((block for block in source.blocks() if len(block.rows)), None)
    columns = [as_text(column[:FIRST_ROWS]).fill_null("").to_pylist() for column in block.columns] if block else []
    return columns or [[] for _ in source.headers]


def applicable(configured: FileFormat, source: Source) -> FileFormat:
    """Returns the configured format without the mapped columns that this file lacks."""
    keys = set(map(name_key, source.headers))
    columns = {
        field: name
        for field, name in configured.columns.items()
        if not name or is_position(name) or has_columns(name, keys)
    }
    return configured.model_copy(update={"columns": columns})


def guessed_columns(source: Source, values: Sequence[Sequence[str]], config: FileFormat) -> dict[str, str]:
    """Guesses the main fields that have no column, if the reader knows no name for the time or for the amount."""
    by_names = _layout(source, config.model_copy(update={"columns": {}})) if any(source.headers) else None
    if by_names and all(field in by_names.fields for field in REQUIRED):
        return {}
    layout = _layout(source, config)
    found, ignored = dict(layout.fields), set(map(name_key, config.ignore)) - {""}
    for field, name_pattern, value_pattern in _GUESSES:
        has_clock = "event_time" not in found or any(re.search(_CLOCK, each) for each in values[found["event_time"]])
        if field in found or field in config.columns or (field == "time_of_day" and has_clock):
            continue
        for index, header in enumerate(source.headers):
            filled = [each for each in values[index] if each]
            fits = re.search(name_pattern, name_key(header)) and all(re.search(value_pattern, each) for each in filled)
            if fits and filled and index not in {*layout.indices, *found.values()} and name_key(header) not in ignored:
                found[field] = index
                break
    return {field: f"#{index + 1}" for field, index in found.items() if field not in layout.fields}


def describe(
    source: Source, values: Sequence[Sequence[str]], config: FileFormat, guessed: Sequence[str], tokens: CardTokens
) -> list[Column]:
    layout, ignored = _layout(source, config), set(map(name_key, config.ignore)) - {""}
    roles = {index: field for field, first in layout.fields.items() for index in layout.parts.get(field, [first])}
    attributes = {index: name for name, index in (layout.attributes | layout.texts).items()}
    roles |= {at: role for at, name in attributes.items() if config.columns.get(role := ATTRIBUTE_PREFIX + name)}
    columns = []
    for index, header in enumerate(source.headers):
        role = roles.get(index) or (IGNORED if name_key(header) in ignored else "")
        if role:
            remark = "A guess: check it" if role in guessed else ""
        elif index in attributes:
            remark = f"The attribute {attributes[index]}"
        else:
            remark = f"Left out: {layout.left_out.get(header, 'it has no name')}"
        shown = ["hidden" if is_card_secret(header) else redacted(each[:100], tokens, role) for each in values[index]]
        columns.append(Column(tokens.masked(header), shown, role, tokens.masked(remark)))
    return columns


def _layout(source: Source, config: FileFormat) -> Layout:
    columns = date_columns(source, config) | config.columns
    return match_columns(source.name, source.headers, columns, config.ignore, required=())
