"""Finds the header among the first rows of a text or a sheet."""

import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fraudstream_core.mapping.layouts import REQUIRED, alias_keys, is_position, known_keys, name_key
from fraudstream_schemas.errors import BadFile

HEADER_SEARCH_ROWS = 50
DATE = r"\d{1,4}[-/.] ?(\d\d?|[A-Za-z]{3})[-/.] ?\d{2,4}|\d\d? [A-Za-z]{3,9} \d{4}|[A-Za-z]{3,9} \d\d?, \d{4}"
_TIME = re.compile(rf"({DATE})([T .,].*)?|1\d{{9}}(\d{{3}})?")
_AMOUNT = re.compile(r"[-+(]?\W?\d[\d.,' ]*[.,]\d+[-)]?")
_NUMBER = re.compile(r"[-+(]?\W?\d+([.,]\d+)*[-)]?")


class Header(NamedTuple):
    """The header's row, from 0, and its count of known names. If `is_data`, there is none and data begins there."""

    known_names: int
    row: int
    is_data: bool


def find_header(rows: Sequence[Sequence[Any]], columns: Mapping[str, str]) -> Header:
    """Picks the row most like a header: by the required fields' names, by other known names, and then by width."""
    known, required = known_keys(columns), [alias_keys(field, columns) for field in REQUIRED]
    names = [{name_key(str(cell)) for cell in row if cell is not None} - {""} for row in rows]
    widest = max(map(len, names), default=0)
    # A line of an export's details, such as "Date: 1 May", can hold a known name too.
    wide = [at for at in range(len(rows)) if 2 * len(names[at]) > widest]
    # Rows of data hold known names too, such as "Debit" and "Card", but not those of both a time and an amount.
    complete = {at for at in wide if all(names[at] & each for each in required)}
    data = [at for at in wide if at not in complete and _holds_values(rows[at], columns)]
    # The details above a header can hold dates too. Words below most of the data are a footer.
    textual = [at for at in wide if at not in data and (names[at] & known or 2 * bisect(data, at) <= len(data))]
    if textual or not data:
        best = max(textual, key=lambda at: (at in complete, len(names[at] & known), min(len(names[at]), 3)), default=0)
        return Header(len(names[best] & known) if textual else 0, best, False)
    narrow = (at for at in range(data[0]) if _position(rows[at], _TIME) and _position(rows[at], _NUMBER))
    return Header(0, next(narrow, data[0]), True)


def header_names(file: str, cells: Sequence[Any], header: Header, columns: Mapping[str, str]) -> list[str]:
    """Returns the columns' names. Without a header they are empty, and the fields must be given by position."""
    if not header.is_data:
        return ["" if cell is None else str(cell).strip() for cell in cells]
    if not all(is_position(columns.get(field, "")) for field in REQUIRED):
        time = _position(cells, _TIME)
        rest = [None if at == (time or 1) else cell for at, cell in enumerate(cells, 1)]
        amount = _position(rest, _AMOUNT) or _position(rest, _NUMBER)
        raise BadFile(
            f"{file} has no header: row {header.row + 1} holds values, and no row above it names them. Give its "
            f"{len(cells)} columns by position, such as "
            f"--column event_time=#{time or 1} --column amount=#{amount or 2}."
        )
    return [""] * len(cells)


def _holds_values(cells: Sequence[Any], columns: Mapping[str, str]) -> bool:
    texts = [str(cell).strip() for cell in cells]
    # A data frame without names numbers its columns.
    if [text for text in texts if text] == list(map(str, range(sum(map(bool, texts))))):
        return False
    numeric = [at for at, text in enumerate(texts, 1) if _NUMBER.fullmatch(text[:100])]
    at_amount = columns.get("amount", "").removeprefix("#") in map(str, numeric)
    return bool(_position(cells, _TIME) or _position(cells, _AMOUNT)) or at_amount or 3 * len(numeric) > len(cells)


def _position(cells: Sequence[Any], pattern: re.Pattern[str]) -> int | None:
    return next((at for at, cell in enumerate(cells, 1) if pattern.fullmatch(str(cell).strip()[:100])), None)
